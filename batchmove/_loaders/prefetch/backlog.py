"""A loop that stops early leaves batches that were read ahead. From one long stream, they must not be lost.

    for epoch in range(epochs):
        for batch in itertools.islice(Prefetcher(stream), steps):

Most loaders begin anew at each iteration, and their `Backlog` ends with it. A stream goes on, so its backlog lives as
long as the stream does, and its next iteration hands that over first.
"""

import atexit
import collections
import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core import object_state
from batchmove._core.errors import UsageError
from batchmove._core.paths import Path, type_name
from batchmove._loaders import accelerate_loaders
from batchmove._loaders.base import Loader
from batchmove._loaders.prefetch.copy_queue import CopyQueue
from batchmove._mover import Mover
from batchmove._torch_compat import iterator_of_dataset


class Turn(NamedTuple):
    """The loader as it was just after giving a batch."""

    state: Any
    accelerate_status: accelerate_loaders.Status
    error: Exception | None = None
    """Why the batch could not be made or copied. It is raised in the batch's turn."""
    is_from_loader: bool = False


class Unqueued:
    """In place of a `CopyQueue`, for a device with no streams. It moves each batch in its turn."""

    def __init__(self, mover: Mover, device: torch.device) -> None:
        self._move = functools.partial(mover.move, device=device)
        self._moved: list[Any] = []

    def put(self, batch: Any, prefix: Path) -> None:
        self._moved.append(self._move(batch))

    def get(self) -> tuple[Any, list[Any]]:
        return self._moved.pop(), []


@dataclasses.dataclass
class Backlog:
    """What has been drawn from a source, and not yet handed over."""

    queue: CopyQueue | Unqueued
    settings: object = None
    """All that decides what becomes of a batch."""
    turns: collections.deque[Turn] = dataclasses.field(default_factory=collections.deque)
    unsent: list[tuple[Any, Turn]] = dataclasses.field(default_factory=list)
    """A batch whose copy was interrupted."""
    has_ended: bool = False
    """Whether the source's end comes after these turns."""
    prepared: accelerate_loaders.PreparedLoaders = dataclasses.field(default_factory=accelerate_loaders.PreparedLoaders)
    stream_as_left: list[int] = dataclasses.field(default_factory=list)
    """The `place_of` a stream after the last draw."""

    def let_go_of_stream(self) -> None:
        """The frames of a waiting error hold the stream, which would then hold this backlog for ever."""
        for turn in self.turns:
            if turn.error is not None:
                traceback.clear_frames(turn.error.__traceback__)


_BACKLOGS = WeakIdKeyDictionary()
"""By their stream, or by the source that holds it. A `cycle` or a `map` cannot be referred to weakly, so its backlog
goes by the Prefetcher that read it last."""
_ORPHANS: dict[int, tuple[object, Backlog]] = {}
"""Where such a stream has outlived that Prefetcher, it is held here, by its id, until nobody else holds it."""
for backlogs in (_BACKLOGS, _ORPHANS):
    atexit.register(backlogs.clear)  # later on, torch is no longer there to free their batches


def stream_behind(loader: object, iterator: Iterator[Any]) -> object | None:
    """What a later iteration of `loader` may go on with, given the iterator of this one."""
    if isinstance(loader, Loader):
        return None
    stream = iterator_of_dataset(iterator) if isinstance(loader, DataLoader) else iterator
    if stream is None or _may_rewind_itself(stream):
        return None
    source = _source_of(loader)
    is_kept_by_source = any(part is stream for part in (source, *object_state.attributes(source).values()))
    return stream if _is_weakly_held(stream) or is_kept_by_source else None


def _source_of(loader: object) -> object:
    return loader.dataset if isinstance(loader, DataLoader) else loader


def _may_rewind_itself(stream: Any) -> bool:
    """Whether its `__iter__` does more than `return self`."""
    method = getattr(type(stream), "__iter__", None)
    return inspect.isfunction(method) and bool(method.__code__.co_names)


def _is_weakly_held(stream: object) -> bool:
    return bool(type(stream).__weakrefoffset__)


def place_of(stream: object) -> list[int]:
    """It changes if someone rewinds the stream, as a `reset()` does with `self.position = 0`."""
    return [id(stream), *map(id, object_state.attributes(stream).values())]


def _holder_of(stream: object, prefetcher: Any) -> object:
    return next(filter(_is_weakly_held, (stream, _source_of(prefetcher.loader), prefetcher)))


def _take(stream: object, prefetcher: Any) -> Backlog | None:
    holder = _holder_of(stream, prefetcher)
    if holder is prefetcher:
        holder = next((key for key in list(_BACKLOGS) if object_state.attributes(key).get("loader") is stream), holder)
    _, orphan = _ORPHANS.pop(id(stream), (None, None))
    return _BACKLOGS.pop(holder, orphan)  # type: ignore[no-any-return]


def backlog_of(stream: object, prefetcher: Any, new: Backlog) -> Backlog:
    """The one that an earlier iteration over `stream` has left, or else `new`."""
    _drop_abandoned()
    holder, new.stream_as_left = _holder_of(stream, prefetcher), place_of(stream)
    left = _BACKLOGS[holder] = _take(stream, prefetcher) or new
    goes_on = left.stream_as_left == new.stream_as_left
    if goes_on and left.settings == new.settings:
        return left
    if goes_on and left.turns:
        raise UsageError(
            f"an earlier Prefetcher has read {len(left.turns)} batches ahead in this {type_name(stream)}, for another "
            "device, mover or batch size, so they would be lost.\nGo on with the same settings, or make a new stream."
        )
    _BACKLOGS[holder] = new
    return new


def forget(stream: object, prefetcher: Any) -> None:
    """Drop the backlog of this stream."""
    _take(stream, prefetcher)


def outlive(prefetcher: Any) -> None:
    """A Prefetcher is ending. If it holds the backlog of its stream, that is kept for the next."""
    backlog = _BACKLOGS.pop(prefetcher, None)
    if backlog is not None and backlog.turns:
        _ORPHANS[id(prefetcher.loader)] = prefetcher.loader, backlog
        del prefetcher.loader
    _drop_abandoned()


def _drop_abandoned() -> None:
    """Free the orphans that nobody can go on with."""
    nobodys = object(), None
    for ident, entry in _ORPHANS.copy().items():
        if sys.getrefcount(entry[0]) == sys.getrefcount(nobodys[0]):
            _ORPHANS.pop(ident, None)
