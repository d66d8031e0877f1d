"""`profile`: whether a training step's time goes to loading, moving or the step itself."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from batchmove._core.errors import UsageError, quoted, require_int
from batchmove._core.paths import type_name
from batchmove._diagnostics.profile.advice import advise
from batchmove._diagnostics.profile.measure import measure
from batchmove._diagnostics.profile.report import Profile
from batchmove._loaders.prefetch import Prefetcher, innermost, settings_of
from batchmove._loaders.sources import is_iterable
from batchmove._move import devices
from batchmove._move.devices import DeviceLike
from batchmove._mover import Mover, checked_mover, with_options
from batchmove._pickles import public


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
    """
    if not is_iterable(loader):
        raise UsageError(f"profile takes an iterable of batches, such as a DataLoader, not a {type_name(loader)}.")
    if step is not None and not callable(step):
        raise UsageError(f"step must be a function of the batch, not {quoted(step)}.")
    count = require_int("batches", batches, 1)
    if isinstance(loader, Prefetcher):
        its_device, its_mover = settings_of(loader)
        device, mover = its_device if device is None else device, its_mover if mover is None else mover
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    own_mover = with_options(checked_mover("mover", mover))  # the caller's must not use up its warnings here
    run = measure(innermost(loader), devices.target(device), own_mover, step, count)
    advice, first = advise(run, isinstance(loader, Prefetcher)), run.rows[0]
    return Profile(run.seconds, advice, len(run.timed), first.load + first.move + first.step, str(run.device))
