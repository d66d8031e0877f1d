"""`infer_dims`: ask a collate function how its batches are laid out.

No batch says that `(7, 32)` is 32 samples of 7 steps, but the function that made it shows so at once: give it one
sample more. This module picks the samples, also from a loader, and checks the answer. `_split/infer.py` finds it.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from batchmove._core.errors import UsageError
from batchmove._core.paths import type_name
from batchmove._loaders.dataset import DatasetLoader
from batchmove._loaders.dataset.fetching import loads_together
from batchmove._loaders.dataset.in_worker import in_a_worker
from batchmove._loaders.dataset.loader import skips_bad_samples
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import is_iterable
from batchmove._loaders.stream.loader import IterableLoader
from batchmove._mover import PLAIN, Mover, routes_of
from batchmove._pickles import public
from batchmove._split.infer import Dims, Inference
from batchmove._split.probes import GROUP, Prober, seeded
from batchmove._workers.collate import without_packing

Groups = list[list[Any]]
"""Samples, or their rows, that can be collated together."""

_MOST = 64
"""The most samples that are looked at."""


@public
def infer_dims(collate_fn: Any, samples: Iterable[Any] | None = None) -> Dims:
    """The `dims` rules for a collate function's batches, found by collating copies of some samples in several ways.

    The samples, the global generators and a loader's position stay as they were.

    Args:
        collate_fn: The function. Or, without `samples`, a `DataLoader` or a `DatasetLoader`, which may be wrapped.
        samples: A list, a dataset or an iterable, of which up to 64 are used. They should differ as the data does.

    Returns:
        A dict for `dims`. It pickles, and prints as Python that needs only `Ragged` to be imported.

    Raises:
        BatchMoveError: With the paths, if no rule describes a part, or if the samples are too alike to tell which does.

    >>> import torch
    >>> infer_dims(lambda rows: {"steps": torch.stack(rows, 1), "twice": torch.stack(rows * 2)}, torch.rand(8, 5))
    {'steps': 1, 'twice': Ragged(blocks=2)}
    """
    if samples is None:
        loader = _with_collate_fn(collate_fn)
        return in_a_worker(loader, functools.partial(_inferred, loader.collate_fn, _reader_for(loader)))
    if not callable(collate_fn) or isinstance(samples, str):
        raise UsageError("infer_dims takes a collate function and a list of samples, or a loader alone.")
    return _inferred(collate_fn, _groups_of, samples)


def _inferred(collate_fn: Any, read_groups: Callable[[Any], Groups], dataset: Any) -> Dims:
    with seeded(0):  # a dataset may draw
        groups = read_groups(dataset)
    prober = Prober(without_packing(collate_fn), groups, routes_of(PLAIN))
    dims = Inference(prober).run()
    mover = Mover(dims=dims)
    for probe in prober.probes:  # a type may refuse to be cut, whatever the rules
        mover.split(probe.batch, [1] * probe.size)
    return dims


def _with_collate_fn(given: Any) -> DatasetLoader | DataLoader[Any]:
    loader = innermost(given)
    if isinstance(loader, IterableLoader):
        return _with_collate_fn(loader.source)
    if not isinstance(loader, DatasetLoader | DataLoader) or loader.batch_sampler is None:
        raise UsageError(
            f"infer_dims cannot find a collate function and samples in this {type_name(loader)}. Pass a DataLoader "
            "that has a batch size, a DatasetLoader, or both things, as in infer_dims(collate_fn, samples)."
        )
    return loader


def _reader_for(loader: DatasetLoader | DataLoader[Any]) -> Callable[[Any], Groups]:
    """A function that takes samples from the loader's dataset, or from a worker's copy of it."""
    if isinstance(loader.dataset, IterableDataset):
        return _groups_in_stream
    with seeded(0):  # a sampler may draw
        return functools.partial(_groups_at, _chosen_rows(loader), skips_bad_samples(loader))


def _chosen_rows(loader: DatasetLoader | DataLoader[Any]) -> Groups:
    """From the loader's own batches, since a sampler may bring together only samples that can be collated."""
    if isinstance(loader, DatasetLoader):
        batches = loader.rows()
    else:
        sampler = _copy_to_draw_from(loader.batch_sampler, loader.dataset)
        batches = [list(rows) for rows in itertools.islice(sampler, 4096)]
    if max(map(len, batches), default=0) < 2:
        batches = _spread([row for rows in batches for row in rows])
    return [batches[n][:GROUP] for n in evenly(len(batches), _MOST // min(GROUP, len(batches[0])))]


def _groups_in_stream(dataset: Any) -> Groups:
    return _groups_of(_copy_to_draw_from(dataset))


def _groups_at(chosen: Groups, skips: bool, dataset: Any) -> Groups:
    if not skips:
        return [fetch(dataset, rows) for rows in chosen]
    groups = [good_samples(dataset, rows) for rows in chosen]
    can_be_probed = [samples for samples in groups if len(samples) > 1]
    return can_be_probed or _spread([sample for samples in groups for sample in samples])


def good_samples(dataset: Any, rows: list[int]) -> list[Any]:
    samples = []
    for row in rows:
        try:
            samples += fetch(dataset, [row])
        except UsageError:  # from `fetch`, about the whole dataset
            raise
        except Exception:
            continue
    return samples


def _copy_to_draw_from(source: Any, dataset: Any = None) -> Any:
    """A sampler or a stream may have a generator or a position of its own."""
    try:
        return copy.deepcopy(source, {id(dataset): dataset})
    except Exception as error:
        raise UsageError(
            f"infer_dims cannot copy this {type_name(source)} ({error}), and drawing from it would move the loader "
            "on. Pass some samples, as in infer_dims(loader.collate_fn, samples)."
        ) from error


def fetch(dataset: Any, rows: list[Any]) -> list[Any]:
    samples = dataset.__getitems__(rows) if loads_together(dataset) else [dataset[row] for row in rows]
    if not isinstance(samples, list) or len(samples) != len(rows):
        raise UsageError(
            "this dataset's __getitems__ makes whole batches, so give infer_dims a function of the rows, as in "
            "infer_dims(lambda rows: collate_fn(dataset.__getitems__(rows)), range(len(dataset)))."
        )
    return samples


def _groups_of(samples: Any) -> Groups:
    is_keyed_by_name = type(samples) is dict and 0 not in samples  # a batch, or the columns of a table
    if not is_iterable(samples) or is_keyed_by_name:
        raise UsageError(f"samples must be a list, a dataset or an iterable, not a {type_name(samples)}.")
    if isinstance(samples, IterableDataset) or not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
        return _spread(list(itertools.islice(samples, _MOST)))
    return _spread([samples[row] for row in evenly(len(samples), _MOST)])  # neighbours are often alike


def _spread(samples: Sequence[Any]) -> Groups:
    """Groups of about equal size, each with samples from all over."""
    if len(samples) < 2:
        raise UsageError(f"infer_dims needs at least two samples, and got {len(samples)}. A dozen or more are better.")
    count = -(-len(samples) // GROUP)
    return [list(samples[start::count]) for start in range(count)]


def evenly(length: int, most: int) -> list[int]:
    return np.linspace(0, length - 1, min(length, most)).round().astype(int).tolist()  # type: ignore[no-any-return]
