"""Refuse the arguments of a `DatasetLoader` that cannot work, as it is made and not in the first epoch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from batchmove._core import object_state
from batchmove._core.errors import UsageError
from batchmove._core.paths import type_name
from batchmove._epochs.ranks import Placement, world
from batchmove._loaders.dataset.sampling import UsersSampler
from batchmove._loaders.dataset.tables import refuse_frames
from batchmove._loaders.sources import length_of

_OURS = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
OPTIONS = object_state.parameters_of(DataLoader).keys() - _OURS
"""Those that torch's DataLoader gets."""
_MOST_ROWS = 2**32
_FOR_WORKERS = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")


def check_dataset(dataset: Any) -> None:
    has_rows = any(object_state.definer(type(dataset), getter) for getter in ("__getitem__", "__getitems__"))
    if isinstance(dataset, IterableDataset) or not has_rows or length_of(dataset) is None:
        raise UsageError(
            f"DatasetLoader needs len(dataset) and dataset[row], which a {type_name(dataset)} does not give. "
            "For a stream or a DataLoader, use IterableLoader."
        )
    refuse_frames(dataset)
    has_keys = isinstance(dataset, Mapping) and not hasattr(dataset, "__getitems__")  # a TensorDict has rows too
    if has_keys and len(dataset) and 0 not in dataset:
        raise UsageError(
            f"this {type_name(dataset)} has keys of type {type_name(next(iter(dataset)))}, not rows. "
            "If they name splits, pass one split."
        )


def check_size(rows: int) -> None:
    if rows > _MOST_ROWS:
        raise UsageError(
            f"the dataset has {rows:,} rows, and the limit is {_MOST_ROWS:,}, since an epoch's order is held in "
            "memory. Give a sampler that draws fewer, or for an endless dataset use IterableLoader."
        )


def check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in OPTIONS:
            raise UsageError(f"there is no option {name!r}. Those for the DataLoader are {', '.join(sorted(OPTIONS))}.")
    if not isinstance(options.get("generator"), torch.Generator | None):
        raise UsageError(f"generator must be a torch.Generator, not a {type_name(options['generator'])}.")
    for name in ("collate_fn", "worker_init_fn"):
        if options.get(name) is not None and not callable(options[name]):
            raise UsageError(f"{name} must be a function, not a {type_name(options[name])}.")
    if not options.get("in_order", True):
        raise UsageError("with in_order=False, a loader cannot tell which samples have been used. Leave it out.")


def in_effect(options: dict[str, Any]) -> dict[str, Any]:
    """Scripts set `num_workers = 0` to debug. torch would refuse the workers' other options beside that."""
    return {name: value for name, value in options.items() if options.get("num_workers") or name not in _FOR_WORKERS}


def check_batching(batch_size: Any, max_tokens: Any, lengths: Any, batch_sampler: Any) -> None:
    if batch_sampler is not None:
        if batch_size not in (None, 1) or max_tokens is not None or lengths is not None:  # 1 is a DataLoader's default
            raise UsageError(
                "a batch_sampler makes the batches itself, so it goes with no batch_size, max_tokens or lengths. "
                "To have the loader make them, pass a sampler of single rows."
            )
    elif batch_size is None and max_tokens is None:
        raise UsageError(
            "DatasetLoader needs a batch_size, or max_tokens and lengths, or a batch_sampler. A DataLoader's default "
            "is batch_size=1. For a dataset of ready batches, add collate_fn=lambda batches: batches[0] to that."
        )
    if max_tokens is not None and lengths is None:
        raise UsageError("max_tokens needs lengths: one for each row, or a function of a sample, such as len.")


def users_sampler(shuffle: Any, sampler: Any, batch_sampler: Any) -> UsersSampler | None:
    given = {"shuffle": shuffle or None, "sampler": sampler, "batch_sampler": batch_sampler}
    names = [name for name, value in given.items() if value is not None]
    if len(names) > 1:
        raise UsageError(f"{' and '.join(names)} each decide the order of the rows. Give one of them.")
    return None if shuffle or not names else UsersSampler(given[names[0]], names[0])


def placement(rank: int | None, world_size: int | None, group: Any, sampler: UsersSampler | None) -> Placement:
    """A `DistributedSampler` may say which rank this is, as it does where only some ranks share the data."""
    given = Placement(rank, world_size, group)
    samplers = None if sampler is None else sampler.own_ranks()
    if samplers is None:
        return given
    if given.is_default:
        return given if samplers == world()[:2] else Placement(*samplers, None)
    if samplers != (loaders := given.find()[:2]):
        raise UsageError(
            f"the DistributedSampler is for rank {samplers[0]} of {samplers[1]}, but the loader for rank {loaders[0]} "
            f"of {loaders[1]}. The loader shards by itself, so pass shuffle in place of that sampler."
        )
    return given
