"""The device should not stand idle while a batch is copied to it, so a `Prefetcher` copies the next ones early.

There is no thread. Each `next()` draws one more batch from the source and queues its copy (`copy_queue.py`), before the
step's own kernels are queued. Then it hands over the oldest batch.

The source is then ahead of the loop, which must not be able to tell. So its state, its errors and what it has told
accelerate are noted with each batch, in a `Turn`, and take effect when that batch is handed over
(`backlog.py`).
"""

import contextlib
import copy
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self, cast

import torch
from torch.utils.data import DataLoader

from batchmove._core import object_state
from batchmove._core.errors import UsageError, require_int, warn
from batchmove._core.integration import library_of
from batchmove._core.paths import Path, type_name
from batchmove._core.routes import SharedState
from batchmove._epochs import ranks
from batchmove._loaders import accelerate_loaders
from batchmove._loaders.base import END, Loader, makes_new_batches, state_at, tracker_of
from batchmove._loaders.prefetch.backlog import (
    Backlog,
    Turn,
    Unqueued,
    backlog_of,
    forget,
    outlive,
    place_of,
    stream_behind,
)
from batchmove._loaders.prefetch.copy_queue import CopyQueue
from batchmove._loaders.sources import forward_epoch, is_iterable, is_unsharded_dataloader, on_host
from batchmove._move import devices
from batchmove._move.devices import DeviceLike, Target
from batchmove._move.refills import RefillGuard
from batchmove._mover import PLAIN, Mover, checked_mover, move_rules, options_of
from batchmove._pickles import lasting, public
from batchmove._spawn import Portable
from batchmove._torch_compat import hidden_from_dynamo

_DATA_RANKS: list[Callable[[], int]] = [lambda: ranks.world().world_size]  # the last one knows best
_FORWARDED = frozenset({"dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "num_workers"})

MOST_DEPTH = 1024
"""The limit of `depth`. That many batches are read and held on the device before the first is handed over."""


_ITERATIONS: "weakref.WeakValueDictionary[int, weakref.WeakSet[_ReadingAhead]]" = weakref.WeakValueDictionary()
"""Those that are running, by the id of their loader."""


def _attempt(action: Callable[..., Any], *arguments: Any) -> Iterator[tuple[Any, Exception | None]]:
    """Yields the action's result, or its error.

    An error's frames point at their callers, and so at whoever keeps the error for later. That cycle would hold batches
    on the device. A generator's frame forgets its caller.
    """
    try:
        yield action(*arguments), None
    except Exception as error:
        yield None, error


def _draw_from(source: Iterator[Any], owner: "Prefetcher") -> tuple[Any, Any]:
    """The next batch or `END`, and the loader's state after it."""
    with on_host(owner.loader):
        batch = next(source, END)
    return batch, None if batch is END else owner._snapshot()


def _may_refill(loader: object) -> bool:
    """Whether the loader may overwrite a batch when it makes the next. A list or a worker process cannot."""
    iterated_by = object_state.definer(type(loader), "__iter__")  # a subclass's own may do anything
    if isinstance(loader, Loader) and library_of(iterated_by) == "batchmove":
        return not makes_new_batches(loader)
    iterates_as_torchs = iterated_by is DataLoader or accelerate_loaders.is_prepared(loader)
    if isinstance(loader, DataLoader) and iterates_as_torchs:
        return not loader.num_workers
    return iterated_by not in (list, tuple)


class _ReadingAhead:
    """One iteration. An error is raised in the turn of its batch. A loop that catches it, or Ctrl-C, can go on."""

    def __init__(self, owner: "Prefetcher", target: Target) -> None:
        loader = owner.loader
        self._owner, self._depth = owner, owner._depth if target.streams else 0
        may_refill = target.streams and _may_refill(loader)
        self._guard = RefillGuard(loader, self._depth) if may_refill else None
        self._of_same_loader = _ITERATIONS.setdefault(id(loader), weakref.WeakSet())
        with self._shielding_waiting_batches():
            self._source: Iterator[Any] | None = iter(loader)
        self._stream = stream_behind(loader, self._source) if target.streams else None
        self._backlog = self._find_backlog(target, may_refill)
        self._wanted = owner._batches_wanted() - len(self._backlog.turns)  # how many more may be drawn ahead
        self._has_begun = False
        self._of_same_loader.add(self)

    def _find_backlog(self, target: Target, may_refill: bool) -> Backlog:
        owner = self._owner
        if not target.streams:
            return Backlog(Unqueued(owner._mover, target.device))
        batch_size = owner.loader.batch_size if isinstance(owner.loader, DataLoader) else None
        settings = target.device, options_of(owner._mover), owner._prefix, batch_size
        new = Backlog(CopyQueue(move_rules(owner._mover), target, may_refill), settings)
        return new if self._stream is None else backlog_of(self._stream, owner, new)

    def __iter__(self) -> Self:
        return self

    @hidden_from_dynamo
    def __next__(self) -> Any:
        owner, turns = self._owner, self._backlog.turns
        self._fill()
        if not turns:
            if self._stream is not None:
                forget(self._stream, owner)
            self.close()
            owner._consumed, owner._unconsumed = None, 0
            raise StopIteration
        if turns[0].error is not None:
            self._raise()
        turn, (batch, returned) = turns.popleft(), self._backlog.queue.get()
        is_ahead = bool(turns) or self._backlog.has_ended
        owner._consumed, owner._unconsumed = turn.state if is_ahead else None, len(turns)
        accelerate_loaders.restore(turn.accelerate_status)
        owner._handing_over(returned)
        return batch

    def _raise(self) -> NoReturn:
        error, self._owner._unconsumed = self._backlog.turns.popleft().error, len(self._backlog.turns)
        assert error is not None
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    def _fill(self) -> None:
        if self._backlog.unsent:
            self._send()
        if not self._backlog.turns and not self._backlog.has_ended:
            self._draw_in_turn()
        while self._may_draw_ahead():
            self._draw()

    def _may_draw_ahead(self) -> bool:
        has_more = not self._backlog.has_ended and self._wanted > 0
        if not has_more or len(self._backlog.turns) > self._depth:
            return False
        latest = self._backlog.turns[-1]
        # Asking a loader again after its error would skip the batch, and only the loop may decide that.
        return not (latest.is_from_loader or accelerate_loaders.is_last(latest.accelerate_status))

    def _draw_in_turn(self) -> None:
        """Until this batch is handed over, the state is that from before it."""
        owner = self._owner
        owner._consumed = owner._snapshot()
        if self._has_begun or not isinstance(owner.loader, Loader):
            self._draw()
            return
        tracker = tracker_of(owner.loader)
        before = tracker.cursor
        try:
            self._draw()
        finally:  # our loaders choose their epoch at the first draw
            self._has_begun = tracker.cursor is not before
            if self._has_begun:
                owner._consumed = tracker.mark_at_start()

    def _draw(self) -> None:
        backlog, running = self._backlog, accelerate_loaders.running()
        with self._shielding_waiting_batches():
            drawn, error = next(_attempt(_draw_from, self._source, self._owner))
        if self._stream is not None:
            backlog.stream_as_left = place_of(self._stream)
        if error is not None:
            backlog.turns.append(Turn(None, [], error, is_from_loader=True))
        elif drawn[0] is END:
            backlog.has_ended = True
        else:
            backlog.unsent.append((drawn[0], Turn(drawn[1], backlog.prepared.status(running))))
            self._wanted -= 1
            self._send()

    @contextlib.contextmanager
    def _shielding_waiting_batches(self) -> Iterator[None]:
        """From what the loader does in the block. Another iteration over the same loader may have some too."""
        if self._guard is None:
            yield
            return
        with contextlib.ExitStack() as stack:
            for queue, guard in {each._backlog.queue: each._guard for each in self._of_same_loader}.items():
                if isinstance(queue, CopyQueue) and guard is not None:
                    stack.enter_context(queue.around_draw(guard))
            yield

    def _send(self) -> None:
        backlog = self._backlog
        batch, turn = backlog.unsent[0]
        _, error = next(_attempt(backlog.queue.put, batch, self._owner._prefix))
        # Drawing goes on after an error: a loader may talk to the other ranks for each batch, and they would wait.
        backlog.turns.append(turn._replace(error=error))
        backlog.unsent.clear()

    @hidden_from_dynamo
    def close(self) -> None:
        """Let go of the source and the backlog. That frees the batches, unless they wait for a stream's next use."""
        backlog = vars(self).get("_backlog")  # `__init__` may have failed
        if backlog is None:
            return
        if isinstance(backlog.queue, CopyQueue):
            backlog.queue.pause(backlog, self._source)
        if self._stream is not None:
            backlog.let_go_of_stream()
        self._source = self._stream = None
        self._backlog = Backlog(Unqueued(PLAIN, torch.device("cpu")), has_ended=True)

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

    Raises:
        BatchMoveError: For a bad argument. An error in loading or copying a batch is raised in that batch's turn.
    """

    _prefix: Path = ()
    """Where this loader's batches lie in the batch that the patterns start at."""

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
        self._depth = require_int("depth", depth, 1, MOST_DEPTH)
        self._mover, self._has_rules = checked_mover("mover", mover), mover is not None
        self._consumed: Any = None  # the `_snapshot` of the last batch handed over, while the loader is further on
        self._unconsumed = 0  # how many batches further

    @hidden_from_dynamo
    def __iter__(self) -> Iterator[Any]:
        self._check_sharding()
        device = self._device or devices.streaming_accelerator()
        has_nowhere_to_go = device is None and not torch.accelerator.is_available()
        if has_nowhere_to_go and not self._has_rules:
            return iter(self.loader)
        target = devices.target(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if target.streams and target.device.index is None:
            target = devices.target(torch.device(target.device.type, torch.accelerator.current_device_index()))
        return _ReadingAhead(self, target)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:  # by then the globals are gone
        if not is_exiting():
            outlive(self)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the loader, or to its sampler and its dataset.

        Args:
            epoch: That of the next iteration.
        """
        self._consumed = None
        forward_epoch(self.loader, epoch)

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(f"a Prefetcher has no attribute {name!r}; the wrapped loader is its .loader")
        return getattr(self.loader, name)

    def _check_sharding(self) -> None:
        if is_unsharded(self.loader, _DATA_RANKS[-1]()):
            warn(
                "this Prefetcher wraps a DataLoader with no DistributedSampler, so every rank gets all the data. "
                "Give it one; or, under Lightning, return the plain DataLoader and set the mixin's prefetch_depth."
            )

    def _snapshot(self) -> Any:
        """The loader's state, if it has one."""

    def _batches_wanted(self) -> float:
        """After how many batches the consumer will stop, if that is known. No more than that are read ahead."""
        return math.inf

    def _handing_over(self, returned: list[Any]) -> None:
        """Hear which parts of the next batch were made by users' functions and `.to` methods."""


@lasting("ResumablePrefetcher")
class ResumablePrefetcher(Prefetcher):
    """What `Prefetcher(loader)` gives for a loader that has a state."""

    loader: Any

    def _snapshot(self) -> Any:
        if isinstance(self.loader, Loader):
            return tracker_of(self.loader).mark()
        return copy.deepcopy(self.loader.state_dict())

    def __getstate__(self) -> dict[str, Any]:
        # A mark points into one running pass of our loader, which a copy does not have.
        return vars(self) | ({"_consumed": None} if isinstance(self.loader, Loader) else {})

    def state_dict(self) -> Any:
        if isinstance(self.loader, Loader):
            return state_at(self.loader, self._consumed)
        return self._snapshot() if self._consumed is None else copy.deepcopy(self._consumed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        forget(self.loader, self)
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


@contextlib.contextmanager
def data_ranks_from(count: Callable[[], int]) -> Iterator[None]:
    """Let a trainer say how many ranks share the data, for the warning about a missing DistributedSampler."""
    _DATA_RANKS.append(count)
    try:
        yield
    finally:
        _DATA_RANKS.remove(count)


def stop(prefetcher: Prefetcher) -> None:
    """End its iterations, and free the batches that they have read ahead."""
    for iteration in list(_ITERATIONS.get(id(prefetcher.loader), ())):
        if iteration._owner is prefetcher:
            iteration.close()


def is_resumable(loader: object) -> bool:
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and not accelerate_loaders.only_seems_resumable(loader)


def is_unsharded(loader: object, data_ranks: int) -> bool:
    """Whether it is a DataLoader that gives each of several ranks all the data."""
    if accelerate_loaders.is_prepared(loader):  # it shares out the batches, though not always by a sampler
        return False
    return data_ranks > 1 and is_unsharded_dataloader(loader)
