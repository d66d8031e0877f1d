"""Run a loader for a few batches, and time the loading, the move and the step of each.

Plain means would mislead. The first batch pays for starting the workers and the device. While its step runs, the
workers fill their queues, so the next few batches seem to cost nothing. `Measurement` leaves all those out.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import Place, places_in
from batchmove._diagnostics import with_progress
from batchmove._loaders.base import END, Loader, tracker_of
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import length_of, on_host
from batchmove._loaders.stream.loader import IterableLoader
from batchmove._move.devices import Target
from batchmove._move.warnings import without_waste_warnings
from batchmove._mover import Mover, move_rules

_TRIALS = 3
_PREFETCH_FACTOR = 2
"""DataLoader's default."""
_LEAST_SHARE = 0.1
"""The share of the whole that a change must stand to save."""
_LEAST_GAIN = 2e-4
"""Seconds a batch, below which no change is worth making."""


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


class Clock:
    """All that `profile` knows of time, in seconds."""

    def now(self) -> float:
        return time.perf_counter()

    def busy(self) -> float:
        """The time for which this thread has computed, as opposed to waiting."""
        return time.thread_time()

    def when_idle(self, device: torch.device) -> float:
        """The time at which the device has done all that was queued."""
        if device.type not in ("cpu", "meta") and torch.accelerator.is_available():
            torch.accelerator.synchronize(device)
        return self.now()


class _Timing(NamedTuple):
    """The seconds that one batch took."""

    load: float
    move: float
    step: float
    receiving: float
    """The part of `load` in which the loop's own thread was busy."""


@dataclass(frozen=True)
class Measurement:
    """The timings of a few batches, with what is needed to try other settings on them."""

    loader: Any
    """The one that has the settings, inside any of our wrappers."""
    target: Target
    mover: Mover
    clock: Clock
    timings: list[_Timing]
    last_two: list[Any]
    """The last batches as they were loaded, to try other settings on."""
    epoch_length: int | None
    second_wait: float | None = None
    """The wait for the first batch of another pass. It is timed only if starting the workers seems to matter."""

    @property
    def workers(self) -> int:
        workers = getattr(self.loader, "num_workers", 0)
        return workers if isinstance(workers, int) else 0

    @property
    def head_start(self) -> int:
        """The first batch, and those that workers can make during its step, which is often very slow."""
        if not self.workers:
            return 1
        return 1 + self.workers * (getattr(self.loader, "prefetch_factor", None) or _PREFETCH_FACTOR)

    @property
    def warm(self) -> list[_Timing]:
        """All batches but the first, unless that is the only one."""
        return self.timings[1:] or self.timings

    @property
    def steady(self) -> list[_Timing]:
        """The batches that show the pace of loading. Workers deliver in bursts, so each counts equally often."""
        timings = self.timings[self.head_start :]
        return timings[len(timings) % (self.workers or 1) :]

    @functools.cached_property
    def seconds(self) -> dict[str, float]:
        return {
            "load": statistics.fmean(timing.load for timing in self.steady or self.warm),
            # One pause of the garbage collector would swamp the mean of a move.
            "move": statistics.median_low(timing.move for timing in self.warm),
            "step": statistics.fmean(timing.step for timing in self.warm),
        }

    @property
    def receiving(self) -> float:
        return statistics.fmean(timing.receiving for timing in self.steady or self.warm)

    @property
    def device(self) -> torch.device:
        return self.target.device

    def share(self, seconds: float) -> float:
        """As a fraction of the whole time for one batch."""
        return seconds / (sum(self.seconds.values()) or 1.0)

    def is_worth(self, seconds: float) -> bool:
        """Whether saving so much on each batch is worth a change."""
        return seconds >= _LEAST_GAIN and self.share(seconds) >= _LEAST_SHARE

    def saved_by_persistent_workers(self, first_wait: float) -> float:
        """Seconds an epoch, of a wait for its first batch; or 0 if that is not worth a change.

        Persistent workers too must make that batch. At the pace of the later ones, that takes at most one round.
        """
        can_persist = self.workers and getattr(self.loader, "persistent_workers", None) is False
        if not (can_persist and self.steady and self.epoch_length):
            return 0
        saved = first_wait - self.workers * sum(self.seconds.values())
        return saved if self.is_worth(saved / self.epoch_length) else 0

    def moved_parts(self, batch: Any) -> list[Place]:
        """The parts that no `keep` rule covers."""
        rules = move_rules(self.mover)
        places = places_in(batch, rules.routes, rules.rule, enter=lambda place: not place.kept)
        return [place for place in places if not place.kept]

    def saved_by(self, mover: Mover, batch: Any) -> float:
        """The seconds that `mover` saves on `batch`, against our own on the last batch.

        They take turns, of two moves each, since an allocator can make every other move slow.
        """
        ours: list[float] = []
        theirs: list[float] = []
        for _ in range(_TRIALS):
            ours += [self._time(self.mover, self.last_two[-1]) for _ in range(2)]
            theirs += [self._time(mover, batch) for _ in range(2)]
        return min(ours) - min(theirs)

    def _time(self, mover: Mover, batch: Any) -> float:
        with without_waste_warnings():
            start = self.clock.when_idle(self.device)
            mover(batch, self.device)
            return self.clock.when_idle(self.device) - start


def _unwrapped(loader: Any) -> Any:
    loader = innermost(loader)
    return _unwrapped(loader.source) if isinstance(loader, IterableLoader) else loader


def measure(
    loader: Any, target: Target, mover: Mover, step: Callable[[Any], object] | None, count: int, clock: Clock
) -> Measurement:
    """Time up to `count` batches. A loader of ours is left at the position that it had."""
    timings, last_two = _one_pass(loader, target, mover, step, with_progress(range(count), "profile", "batch"), clock)
    if not timings:
        raise BatchMoveError("cannot profile this loader: it gave no batch. If it is an iterator, make a new one.")
    epoch_length = len(timings) if len(timings) < count else length_of(loader)
    measured = Measurement(_unwrapped(loader), target, mover, clock, timings, last_two, epoch_length)
    if not measured.saved_by_persistent_workers(timings[0].load):
        return measured
    # The first wait also held what is done only once, such as measuring lengths.
    again, _ = _one_pass(loader, target, mover, None, range(1), clock)
    return replace(measured, second_wait=again[0].load if again else None)


def _one_pass(
    loader: Any, target: Target, mover: Mover, step: Callable[[Any], object] | None, turns: Iterable[int], clock: Clock
) -> tuple[list[_Timing], list[Any]]:
    timings: list[_Timing] = []
    last_two: list[Any] = []
    with contextlib.ExitStack() as stack:
        if isinstance(loader, Loader):
            stack.enter_context(tracker_of(loader).aside())
        stack.enter_context(on_host(loader))
        stack.enter_context(without_waste_warnings())
        source = None
        for _ in turns:
            start, busy_before = clock.when_idle(target.device), clock.busy()
            if source is None:  # starting the workers is part of the first batch's time
                source = iter(loader)
                if source is not loader and hasattr(source, "close"):
                    stack.callback(source.close)
            if (batch := next(source, END)) is END:
                break
            receiving, loaded = clock.busy() - busy_before, clock.when_idle(target.device)
            moved = mover(batch, target.device)
            arrived = done = clock.when_idle(target.device)
            if step is not None:
                step(moved)
                done = clock.when_idle(target.device)
            timings.append(_Timing(loaded - start, arrived - loaded, done - arrived, receiving))
            last_two = [*last_two[-1:], batch]
            del moved  # so that the device never holds two batches
    return timings, last_two
