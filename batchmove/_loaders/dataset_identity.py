"""Tell a dataset from another of the same size, without loading a sample.

An unseeded `random_split` gives each rank, and each restart of a script, other rows under the same length. Sharding or
resuming would then repeat samples, and train on held-out ones. So the ranks and the states compare two digests: of the
rows that were selected, and of a few samples where those lie in memory. No code of the user's runs for either.
"""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from batchmove._core import object_state
from batchmove._core.integration import library_of
from batchmove._handlers.tensors import is_dense
from batchmove._loaders.sources import length_of

_INDICES, _SAMPLES, _MEMBERS, _DEPTH = 4096, 32, 16, 3


def selection(dataset: Any) -> Any:
    """Plain data that says which rows torch's wrappers have selected."""
    if isinstance(dataset, Subset):
        indices = dataset.indices
        chosen = _some_of(indices, step=1 + len(indices) // _INDICES)
        return [chosen, selection(dataset.dataset)]
    return list(map(selection, dataset.datasets)) if isinstance(dataset, ConcatDataset) else None


def _some_of(indices: Any, step: int) -> list[Any]:
    if isinstance(indices, torch.Tensor | np.ndarray):
        return indices[::step].tolist()
    chosen = list(indices[::step]) if isinstance(indices, list | tuple | range) else []
    return chosen if set(map(type, chosen)) == {int} else list(map(_labels, chosen))


def some_samples(dataset: Any) -> Any:
    """Plain data with the integers and the text of a few samples. Floats may differ from one machine to the next."""
    if isinstance(dataset, Subset):
        return some_samples(dataset.dataset)
    if isinstance(dataset, ConcatDataset | TensorDataset):
        return list(map(some_samples, dataset.datasets if isinstance(dataset, ConcatDataset) else dataset.tensors))
    if type(dataset) is torch.Tensor and is_dense(dataset):
        return _labels_of_rows(dataset[:: 1 + len(dataset) // _SAMPLES])
    if type(dataset) in (list, tuple, range, np.ndarray, torch.Tensor):
        return [_labels(dataset[row]) for row in _spread(len(dataset), _SAMPLES)]
    if library_of(type(dataset)) == "pandas" and hasattr(dataset, "iloc"):
        return list(map(_labels, dataset.iloc[_spread(len(dataset), _SAMPLES)].to_numpy(object).tolist()))
    if library_of(type(dataset)) == "datasets" and hasattr(dataset, "with_format") and len(dataset):
        return list(map(_labels, dataset.with_format("arrow")[_spread(len(dataset), _SAMPLES)].to_pylist()))
    return None


def tables_in(dataset: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """For a dataset of the user's own class: each attribute with one entry for each row, and plain data about it.

    That finds the `Subset` inside a wrapper, a list of files, and a DataFrame. It leaves out what looks like a cache,
    and all of a dataset with `set_epoch`, which may draw its rows anew.
    """
    if isinstance(dataset, Subset):
        yield from tables_in(dataset.dataset, depth)
    if library_of(type(dataset)) in ("torch", "datasets", "builtins") or isinstance(dataset, Subset):
        return
    if not depth or not object_state.has_attributes(type(dataset)) or hasattr(type(dataset), "set_epoch"):
        return
    for name, value in object_state.attributes(dataset).items():
        is_table = isinstance(value, Dataset | list | tuple | np.ndarray | torch.Tensor) or _is_foreign_table(value)
        if not is_table or length_of(value) != len(dataset):
            continue
        if isinstance(value, Subset) or _is_filled(samples := some_samples(value)):
            yield name, [selection(value), some_samples(value)] if isinstance(value, Subset) else samples
        if isinstance(value, Dataset):
            yield from ((f"{name}.{inner}", rows) for inner, rows in tables_in(value, depth - 1))


def _is_foreign_table(value: Any) -> bool:
    return library_of(type(value)) in ("pandas", "datasets")


def _is_filled(samples: Any) -> bool:
    return bool(samples) and None not in samples and any(sample != samples[0] for sample in samples)


def _spread(size: int, most: int) -> list[int]:
    return list(range(0, size, 1 + size // most))


def _labels_of_rows(rows: torch.Tensor) -> list[Any]:
    if rows.is_floating_point() or rows.is_complex() or rows.is_meta:
        return [None] * len(rows)
    return rows.unsqueeze(-1).flatten(1)[:, :_MEMBERS].tolist()


def _labels(value: Any, depth: int = _DEPTH) -> Any:
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, str | PurePath):
        return str(value).rpartition("/")[2][:256]  # the same files may lie in another folder
    if type(value) is torch.Tensor:
        return _labels_of_rows(value[None])[0] if is_dense(value) else None
    if type(value) is np.ndarray:
        return value.flat[:_MEMBERS].tolist() if value.dtype.kind in "biu" else None
    if depth and type(value) in (dict, list, tuple):
        members = [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value
        return [_labels(member, depth - 1) for member in members[:_MEMBERS]]
    return None
