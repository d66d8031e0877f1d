"""Look into a user's sampler, for what must be told the epoch, seeded or kept from sharding.

A sampler is only an iterable, so it cannot be asked. But in `BatchSampler(DistributedSampler(...))` it is the inner one
that has `set_epoch` and a rank, and another may hold a generator for each class. A *part* is the sampler itself, or one
that it wraps.
"""

import collections
import contextlib
import copy
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, Sampler

from batchmove._core import object_state
from batchmove._core.integration import library_of
from batchmove._epochs import seeding
from batchmove._loaders.base import Loader
from batchmove._loaders.dataset.views import loader_behind
from batchmove._loaders.sources import has_set_epoch, length_of, own_share

_DEPTH = 3
"""How many samplers deep one may wrap another."""
_RANK_COUNTS = ("num_replicas", "world_size", "num_processes")
_EPOCHS = ("epoch", "current_epoch")


def parts_of(sampler: Any) -> list[Any]:
    found = level = [sampler] if object_state.has_attributes(type(sampler)) else []
    for _ in range(_DEPTH):
        level = [part for owner in level for part in _held_by(owner, _is_sampler)]
        found = [*found, *level]
    return _each_once(found)


def generators_of(parts: list[Any]) -> list[Any]:
    held = (_held_by(part, lambda name, value: seeding.is_own_generator(value)) for part in parts)
    return _each_once(itertools.chain.from_iterable(held))


def _held_by(owner: Any, is_wanted: Callable[[str, Any], bool]) -> Iterator[Any]:
    """Those in its attributes, and in its lists and dicts of them. A list of rows is not read through."""
    for name, value in object_state.attributes(owner).items():
        if is_wanted(name, value):
            yield value
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            if any(is_wanted(name, item) for item in itertools.islice(items, 4)):
                yield from (item for item in items if is_wanted(name, item))


def _is_sampler(name: str, value: Any) -> bool:
    """Many are of no class of torch's. Unlike a dataset, they cannot be indexed."""
    if not object_state.has_attributes(type(value)) or not isinstance(value, Iterable):
        return False
    if isinstance(value, Sampler) or name.endswith("sampler"):
        return True
    has_rows = object_state.definer(type(value), "__getitem__") is not None
    return not has_rows and not isinstance(value, Iterator | DataLoader | Loader)


def _each_once(objects: Iterable[Any]) -> list[Any]:
    return list({id(obj): obj for obj in objects}.values())


def _numbers_in(part: Any) -> dict[str, int]:
    """Its attributes that are integers, by their names without a leading underscore."""
    attributes = object_state.attributes(part).items()
    return {name.lstrip("_"): int(value) for name, value in attributes if isinstance(value, numbers.Integral)}


def epoch_of(part: Any) -> int | None:
    """What its `set_epoch` was last given, if it keeps that under a usual name."""
    found = _numbers_in(part) if has_set_epoch(part) else {}
    return next((found[name] for name in _EPOCHS if name in found), None)


def ranks_that_share(part: Any) -> int:
    """Among how many ranks it divides the rows. One that knows their number, but no rank, only sizes groups by it."""
    if (loader := loader_behind(part)) is not None:
        return (own_share(loader) or (0, 1))[1]
    found = _numbers_in(part)
    has_rank = any("rank" in name or name == "process_index" for name in found)
    return max(found.get(name, 1) for name in _RANK_COUNTS) if has_rank else 1


def is_torchs_distributed(part: Any) -> bool:
    """torchdata's subclass only adds a state. Any other `__iter__` may make the share in a way of its own."""
    if not isinstance(part, DistributedSampler):
        return False
    return library_of(object_state.definer(type(part), "__iter__") or object) in ("torch", "torchdata")


@contextlib.contextmanager
def unsharded(parts: list[Any]) -> Iterator[None]:
    """Each `DistributedSampler` then gives the same order, with every row once."""
    with contextlib.ExitStack() as undo:
        for sampler in filter(is_torchs_distributed, parts):
            size = length_of(sampler.dataset)
            whole = {"num_replicas": 1, "rank": 0, "num_samples": size, "total_size": size}
            undo.callback(vars(sampler).update, {name: vars(sampler)[name] for name in whole})
            vars(sampler).update(whole)
        yield


@contextlib.contextmanager
def put_back(part: Any) -> Iterator[None]:
    """Afterwards its counters are as they were, and so are the lists and iterators that it takes rows from."""
    before = object_state.attributes(part)
    copies = {name: copy.copy(value) for name, value in before.items() if _may_hold_rows(value)}
    for name, value in before.items():
        if isinstance(value, Iterator) and not object_state.has_attributes(type(value)):  # such as a generator
            before[name], copies[name] = itertools.tee(value)
    object_state.assign(part, copies)
    try:
        yield
    finally:
        for name in object_state.attributes(part).keys() - before.keys():
            object.__delattr__(part, name)
        object_state.assign(part, before)


def _may_hold_rows(value: Any) -> bool:
    """A wider or a memory-mapped array is the data, which may be too large to copy."""
    is_flat_array = type(value) is np.ndarray and value.ndim == 1
    return is_flat_array or isinstance(value, list | dict | set | collections.deque)
