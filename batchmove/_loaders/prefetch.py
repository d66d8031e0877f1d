"""`Prefetcher`: copy the next batches on a side stream while this one is in use.

There is no thread. Each `next()` draws one more batch from the source and queues its copy, before the step's
own kernels are queued; then it makes the caller's stream wait for the oldest copy, and hands that batch over.
"""

import collections
import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, cast

import torch
from torch.utils.data import DataLoader

from batchmove._core.errors import UsageError, require_int, warn
from batchmove._core.paths import Path, type_name
from batchmove._core.routes import SharedState
from batchmove._loaders import ranks
from batchmove._loaders.base import END, Loader
from batchmove._loaders.iterable import forward_epoch, is_iterable
from batchmove._loaders.torchtext import TorchtextLoader
from batchmove._move import devices
from batchmove._move.devices import DeviceLike, Target
from batchmove._move.read_ahead import CopyQueue
from batchmove._mover import Mover, checked_mover, engine_of
from batchmove._pickles import lasting, public
from batchmove._spawn import Portable

_FORWARDED = frozenset({"dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "num_workers"})


class _Iteration:
    def __init__(self, owner: "Prefetcher", target: Target) -> None:
        loader = owner.loader
        # A list holds all its batches at once, and these loaders make each batch anew.
        may_refill = not (
            isinstance(loader, list | tuple | TorchtextLoader)
            or (isinstance(loader, DataLoader) and loader.num_workers > 0)
        )
        self._queue = CopyQueue(engine_of(owner._mover).moving, target, owner._side_stream(target.device), may_refill)
        self._states: collections.deque[Any] = collections.deque()
        self._owner = owner
        self._source: Iterator[Any] | None = iter(loader)
        self._error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        owner = self._owner
        try:
            if not self._queue and self._source is not None:
                owner._consumed = owner._snapshot()
            while self._source is not None and len(self._queue) <= owner._depth:
                self._draw()
        except BaseException:
            self.close()
            raise
        if not self._queue:
            owner._unconsumed = 0
            if self._error is None:
                owner._consumed = None
                raise StopIteration
            try:
                raise self._error
            finally:
                self._error = None
        batch, returned = self._queue.get()
        owner._consumed, owner._unconsumed = self._states.popleft(), len(self._queue)
        owner._handing_over(returned)
        return batch

    def _draw(self) -> None:
        assert self._source is not None
        self._queue.release_source()
        try:
            batch = next(self._source, END)
            if batch is END:
                self._source = None
            else:
                state = self._owner._snapshot()
                self._queue.put(batch, self._owner._prefix())
                self._states.append(state)
        except Exception as error:
            self._source, self._error = None, error  # raised in its turn, after the batches before it

    def close(self) -> None:
        self._queue.close()
        self._source = self._error = None

    __del__ = close


@public
class Prefetcher(Portable, SharedState):
    """Wraps a loader, and copies the next batches to the device while this one is in use.

    It has `state_dict` and `load_state_dict` if the loader does; they count the batches that were handed
    over, not those read ahead.

    Args:
        loader: Any iterable of batches.
        device: By default the current accelerator. With none, batches pass through.
        depth: How many batches are on their way besides the one in use.
        mover: The rules for moving.
    """

    def __new__(cls, loader: Any = None, *args: Any, **kwargs: Any) -> Self:
        # Lightning saves the state of whatever has these methods, so we must have them only if the loader does.
        chosen: Any = ResumablePrefetcher if cls is Prefetcher and is_resumable(loader) else cls
        return cast(Self, super().__new__(chosen))

    def __init__(
        self, loader: Iterable[Any], device: DeviceLike | None = None, *, depth: int = 2, mover: Mover | None = None
    ) -> None:
        if not is_iterable(loader):
            raise UsageError(
                f"Prefetcher wraps an iterable of batches, such as a DataLoader, not a {type_name(loader)}."
            )
        self.loader = loader
        self._device = None if device is None else devices.target(device).device
        self._depth = require_int("depth", depth, 1)
        self._mover, self._has_rules = checked_mover("mover", mover), mover is not None
        self._consumed: Any = None
        self._unconsumed = 0
        self._streams: dict[int, torch.Stream] = {}
        self._iterations: weakref.WeakSet[_Iteration] = weakref.WeakSet()

    def __iter__(self) -> Iterator[Any]:
        self._check_sharding()
        device = self._device or devices.streaming_accelerator()
        if device is None and not self._has_rules and not torch.accelerator.is_available():
            return iter(self.loader)
        target = devices.target(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if not target.streams:
            return (self._mover.move(batch, target.device) for batch in self.loader)
        if target.device.index is None:
            target = devices.target(torch.device(target.device.type, torch.accelerator.current_device_index()))
        self._iterations.add(iteration := _Iteration(self, target))
        return iteration

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the loader, or to its sampler."""
        self._consumed = None
        forward_epoch(self.loader, epoch)

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(f"a Prefetcher has no attribute {name!r}; the wrapped loader is its .loader")
        return getattr(self.loader, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_streams", "_iterations")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _streams={}, _iterations=weakref.WeakSet())

    def _check_sharding(self) -> None:
        if gives_all_to_all(self.loader):
            warn(
                "this Prefetcher wraps a DataLoader with no DistributedSampler, so every rank gets all the data. "
                "Give it one; or, under Lightning, return the plain DataLoader and set the mixin's prefetch_depth."
            )

    def _side_stream(self, device: torch.device) -> torch.Stream:
        if device.index not in self._streams:  # the allocator keeps a pool per stream, so epochs share one
            self._streams[device.index] = torch.Stream(device)
        return self._streams[device.index]

    def _snapshot(self) -> Any:
        return None

    def _prefix(self) -> Path:
        """Where this loader's batches lie in the batch that the patterns start at."""
        return ()

    def _handing_over(self, returned: list[Any]) -> None:
        pass


@lasting("ResumablePrefetcher")
class ResumablePrefetcher(Prefetcher):
    loader: Any

    def _snapshot(self) -> Any:
        state = self.loader.state_dict()
        return state if isinstance(self.loader, Loader) else copy.deepcopy(state)

    def state_dict(self) -> Any:
        return self._snapshot() if self._consumed is None else copy.deepcopy(self._consumed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._consumed = None


def innermost(loader: Any) -> Any:
    """The loader inside any number of Prefetchers."""
    while isinstance(loader, Prefetcher):
        loader = loader.loader
    return loader


def batches_ahead(loader: object) -> int:
    """How many batches have been drawn from the innermost loader, and not yet handed over."""
    return loader._unconsumed + batches_ahead(loader.loader) if isinstance(loader, Prefetcher) else 0


def settings_of(prefetcher: Prefetcher) -> tuple[torch.device | None, Mover]:
    """Its device, if it was given one, and its rules."""
    return prefetcher._device, prefetcher._mover


def stop(prefetcher: Prefetcher) -> None:
    """End its iterations, and free the batches that they have read ahead."""
    for iteration in list(prefetcher._iterations):
        iteration.close()


def is_resumable(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def gives_all_to_all(loader: object) -> bool:
    return ranks.gives_everyone_everything(loader) and ranks.world().world_size > 1
