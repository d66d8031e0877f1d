"""`profile`: whether a training step's time goes to loading, moving or the step itself.

A slow loop does not show which of the three is at fault: workers load in the background, and a device runs behind the
host. `measure.py` runs them one after another with a clock on each, and `advice.py` turns the times into settings.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from batchmove._core.errors import UsageError, quoted, require_int
from batchmove._core.paths import type_name
from batchmove._diagnostics.profile.advice import advise
from batchmove._diagnostics.profile.measure import Clock, duration, measure
from batchmove._loaders.prefetch import Prefetcher, innermost, settings_of
from batchmove._loaders.sources import is_iterable
from batchmove._move import devices
from batchmove._move.devices import DeviceLike
from batchmove._mover import Mover, checked_mover, with_options
from batchmove._pickles import lasting, public

CLOCK = Clock()
"""Where `profile` reads the time. Tests put in one that they advance themselves."""


@lasting("Profile")
@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` found. It prints as a table, followed by the advice."""

    seconds: dict[str, float]
    """For one batch: the mean of "load", the median of "move", and the mean of "step", or 0 if there was none."""
    advice: list[str]
    batches: int
    """How many batches the figures cover."""
    first: float
    """Seconds for the first batch, which include starting the workers and the device."""
    device: str

    def __repr__(self) -> str:
        title = f"For one batch, from {self.batches} on {self.device}. The first batch took {duration(self.first)}."
        return "\n".join([title, "", *map(self._row, self.seconds), "", *(f"- {line}" for line in self.advice)])

    def _row(self, name: str) -> str:
        seconds = self.seconds[name]
        if name == "step" and not seconds:
            return "step   not given"
        share = seconds / (sum(self.seconds.values()) or 1.0)
        return f"{name:5}{duration(seconds):>11} {share:5.0%}  {'#' * round(30 * share)}".rstrip()


@public
def profile(
    loader: Iterable[Any],
    device: DeviceLike | None = None,
    *,
    step: Callable[[Any], object] | None = None,
    batches: int = 20,
    mover: Mover | None = None,
) -> Profile:
    """Time loading, moving and `step` on the first few batches. Print the report for a table and advice.

    The three run one after another, with a wait for the device after each. batchmove's loaders keep their position.

    Args:
        loader: Any iterable of batches. Of a `Prefetcher`, the loader inside is timed, with its device and rules.
        device: By default the current accelerator, or else the CPU.
        step: Called with each moved batch. It really runs, so it trains the model if it takes an optimizer step.
        batches: The most to draw. The first only warms up.
        mover: The rules for moving.

    Returns:
        A report. `seconds` has the time of "load", "move" and "step" for one batch, and `advice` a list of sentences.

    Raises:
        BatchMoveError: If an argument is of the wrong kind, the loader gives no batch, or a batch cannot be moved.
            What the loader or `step` raises passes through.
    """
    if not is_iterable(loader):
        raise UsageError(f"profile takes an iterable of batches, such as a DataLoader, not a {type_name(loader)}.")
    if step is not None and not callable(step):
        raise UsageError(f"step must be a function of the batch, not {quoted(step)}.")
    count = require_int("batches", batches, 1)
    if isinstance(loader, Prefetcher):
        its_device, its_mover = settings_of(loader)
        device = its_device if device is None else device
        mover = its_mover if mover is None else mover
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    # A Mover gives each warning once, and they are silenced here. So a copy moves, and the caller's still has them.
    own_mover = with_options(checked_mover("mover", mover))
    measured = measure(innermost(loader), devices.target(device), own_mover, step, count, CLOCK)
    advice = advise(measured, is_prefetched=isinstance(loader, Prefetcher))
    first = measured.timings[0]
    return Profile(
        measured.seconds, advice, len(measured.warm), first.load + first.move + first.step, str(measured.device)
    )
