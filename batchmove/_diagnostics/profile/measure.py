"""Run a loader for a few batches, with a clock on each part of the step."""

import contextlib
import functools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import BatchMoveError
from batchmove._loaders.base import END, loader_engine
from batchmove._loaders.iterable import IterableLoader
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import on_host
from batchmove._move.devices import Target
from batchmove._mover import Mover

_TRIALS = 3


class _Row(NamedTuple):
    """The seconds that one batch took."""

    load: float
    move: float
    step: float
    receiving: float


@dataclass(frozen=True)
class Run:
    loader: Any
    """The one that has the settings, inside any of our wrappers."""
    target: Target
    mover: Mover
    rows: list[_Row]
    last_two: list[Any]
    """The last batches as they were loaded, to try other settings on."""

    @property
    def workers(self) -> int:
        workers = getattr(self.loader, "num_workers", 0)
        return workers if isinstance(workers, int) else 0

    @property
    def head_start(self) -> int:
        """The first batch, and those that workers can make during its step, which is often very slow."""
        return 1 + self.workers * ((self.workers and getattr(self.loader, "prefetch_factor", None)) or 2)

    @property
    def timed(self) -> list[_Row]:
        return self.rows[1:] or self.rows

    @property
    def steady(self) -> list[_Row]:
        """The batches that show the pace of loading. Workers deliver in bursts, so each counts equally often."""
        rows = self.rows[self.head_start :]
        return rows[len(rows) % (self.workers or 1) :]

    @functools.cached_property
    def seconds(self) -> dict[str, float]:
        return {
            "load": statistics.fmean(row.load for row in self.steady or self.timed),
            # One pause of the garbage collector would swamp the mean of a move.
            "move": statistics.median_low(row.move for row in self.timed),
            "step": statistics.fmean(row.step for row in self.timed),
        }

    @property
    def receiving(self) -> float:
        """Of the seconds to load, those in which the loop's own thread was busy."""
        return statistics.fmean(row.receiving for row in self.steady or self.timed)

    @property
    def device(self) -> torch.device:
        return self.target.device

    def share(self, seconds: float) -> float:
        return seconds / (sum(self.seconds.values()) or 1.0)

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
        with _without_waste_warnings():
            start = _clock(self.device)
            mover(batch, self.device)
            return _clock(self.device) - start


def _clock(device: torch.device) -> float:
    """The time at which the device has done all that was queued."""
    if device.type not in ("cpu", "meta") and torch.accelerator.is_available():
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@contextlib.contextmanager
def _without_waste_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "every move")  # the advice says the same, with figures
        yield


class _Progress:
    """One line that is redrawn on a terminal, and a line every few seconds in a log."""

    def __init__(self, total: int) -> None:
        self._total, self._shown = total, float("-inf")
        self._redraws = sys.stderr.isatty()

    def show(self, number: int) -> None:
        if self._redraws or time.monotonic() - self._shown > 2:
            self._shown = time.monotonic()
            text = f"batchmove.profile: batch {number} of {self._total}"
            print(text, end="\r" if self._redraws else "\n", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._redraws:
            print(" " * 60, end="\r", file=sys.stderr, flush=True)


def _unwrapped(loader: Any) -> Any:
    loader = innermost(loader)
    return _unwrapped(loader.source) if isinstance(loader, IterableLoader) else loader


def measure(loader: Any, target: Target, mover: Mover, step: Callable[[Any], object] | None, count: int) -> Run:
    rows: list[_Row] = []
    last_two: list[Any] = []
    with contextlib.ExitStack() as stack:
        if (engine := loader_engine(loader)) is not None:
            stack.enter_context(engine.aside())
        stack.enter_context(on_host(loader))
        stack.enter_context(_without_waste_warnings())
        progress = stack.enter_context(contextlib.closing(_Progress(count)))
        progress.show(1)
        start, cpu_start = _clock(target.device), time.thread_time()
        source = iter(loader)
        if source is not loader and hasattr(source, "close"):
            stack.callback(source.close)
        while len(rows) < count and (batch := next(source, END)) is not END:
            busy, loaded = time.thread_time() - cpu_start, _clock(target.device)
            moved = mover(batch, target.device)
            arrived = done = _clock(target.device)
            if step is not None:
                step(moved)
                done = _clock(target.device)
            rows.append(_Row(loaded - start, arrived - loaded, done - arrived, busy))
            last_two = [*last_two[-1:], batch]
            del moved
            progress.show(min(len(rows) + 1, count))
            start, cpu_start = time.perf_counter(), time.thread_time()
    if not rows:
        raise BatchMoveError("cannot profile this loader: it gave no batch. If it is an iterator, make a new one.")
    return Run(_unwrapped(loader), target, mover, rows, last_two)
