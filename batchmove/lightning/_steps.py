"""Which step is running, and which of which loader's batches it has.

Counting, fillers and the notes on an error all ask about the batch in hand. So `run.step` holds it, from before the
first hook of its step until after the last.

Lightning tells a step only its `batch_idx` and `dataloader_idx`. With combined loaders, the batch has a part from each:
in `{"images": a, "texts": b}`, the part at `"texts"` is one of `b`'s batches, from its second pass if `b` is cycled.
`origins_of` works that out.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core.paths import Path
from batchmove._loaders.base import Loader, is_filler
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import length_of
from batchmove.lightning import _compat
from batchmove.lightning._run import Run, Step, overrides

_STAGES = ("train", "validation", "test", "predict")
_ENDS = [f"on_{stage}_batch_end" for stage in _STAGES]
_WRAPPED_BY_STRATEGY = WeakIdKeyDictionary()
"""The user's loader, by what the strategy has put in its place. XLA's does that."""


def attach(run: Run) -> None:
    def end(*arguments: Any) -> None:
        for action in run.at_step_end:
            action()
        run.step = None

    def end_after(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        end()

    def end_if_stopped(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A step that draws from a used-up `dataloader_iter` ends the loop, with no hook."""
        try:
            return original(*args, **kwargs)
        except StopIteration:
            end()
            raise

    # Lightning calls a module's hook after all the callbacks'. If the module has one, the step ends with that.
    modules_own = [hook for hook in _ENDS if overrides(run.module, hook)]
    for hook in modules_own:
        run.wrap(run.module, hook, end_after)
    # A step that `on_train_batch_start` cancels has no end of its own, and is the last of its epoch.
    hooks: dict[str, Any] = {hook: end for hook in (*_ENDS, "on_train_epoch_end") if hook not in modules_own}
    for stage in _STAGES:
        draws_itself = run.hands_over_iterator(stage) and run.can(_compat.STEP_ORIGINS)
        hooks[f"on_{stage}_batch_start"] = _Start(run, stage, draws_itself).in_our_callback
        if draws_itself:
            run.wrap(run.trainer.strategy, "training_step" if stage == "train" else f"{stage}_step", end_if_stopped)
    run.add_callback(hooks)


class _Start:
    """Starts one stage's steps: in our callback, or before the hook of another callback that comes earlier."""

    def __init__(self, run: Run, stage: str, draws_itself: bool) -> None:
        self._run, self._stage, self._draws_itself = run, stage, draws_itself
        self._has_started = False
        hook = f"on_{stage}_batch_start"
        first = next((each for each in run.trainer.callbacks if overrides(each, hook) and getattr(each, hook)), None)
        if first is not None:
            run.wrap(first, hook, self._before_anothers_hook)

    def _before_anothers_hook(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._has_started = False
        self.in_our_callback(*args, **kwargs)
        self._has_started = True
        original(*args, **kwargs)

    def in_our_callback(self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self._has_started and self._run.step is not None:
            self._has_started = False
            return
        self._run.step = step = Step(batch, batch_idx, dataloader_idx, self._stage)
        if self._draws_itself:  # the arguments are those of the step before
            step.drawn, step.batches = _compat.last_drawn(trainer).total, 0
        for action in self._run.at_step_start:
            action(step)


def current(run: Run) -> Step | None:
    """The running step, if it has begun.

    One that takes `dataloader_iter` is taken to work on the batches that it has drawn since this was last called.
    """
    step = run.step
    if step is None or step.batch_idx is None:
        return None
    if step.drawn is not None and (last := _compat.last_drawn(run.trainer)).total > step.drawn:
        batches = last.total - step.drawn
        run.step = step = Step(last.batch, last.batch_idx, last.dataloader_idx, step.stage)
        step.drawn, step.batches = last.total, batches
    return step


class Origin(NamedTuple):
    loader: Any
    """Without the Prefetchers or the strategy's wrapper around it."""
    path: Path
    """Where its part lies in the step's batch."""
    batch_idx: int | None
    """For our loaders, the number of the step; for others, that within the pass. `None` if not known."""
    is_outlasted: bool = False
    """Whether a longer loader makes its part `None` in this step, or has it cycled. Its fillers then do not matter."""

    def is_filler(self) -> bool:
        return isinstance(self.loader, Loader) and self.batch_idx is not None and is_filler(self.loader, self.batch_idx)


def note_strategys_wrapper(processed: Any, loader: Any) -> None:
    if processed is not loader:
        with contextlib.suppress(TypeError):  # it takes no weak reference
            _WRAPPED_BY_STRATEGY[processed] = loader


def unwrapped(loader: Any) -> Any:
    loader = innermost(loader)
    if _WRAPPED_BY_STRATEGY and loader in _WRAPPED_BY_STRATEGY:
        return innermost(_WRAPPED_BY_STRATEGY[loader])
    return loader


def origins_of(trainer: Any, stage: str | None, dataloader_idx: int, batch_idx: int) -> list[Origin]:
    """One for each loader that has a part in the running stage's batch with these numbers."""
    combined = _compat.loaders_of(trainer, stage)
    if _compat.mode_of(combined) == "sequential":
        loader = unwrapped(combined.flattened[dataloader_idx])
        return [Origin(loader, (), batch_idx)]
    parts = _compat.parts_of(combined)
    return [_origin(trainer, stage == "train", combined, path, loader, batch_idx) for path, loader in parts]


def _origin(trainer: Any, is_training: bool, combined: Any, path: Path, wrapped: Any, batch_idx: int) -> Origin:
    loader = unwrapped(wrapped)
    if is_training and isinstance(loader, Loader):  # it follows the fit, through its cycles and resumes
        return Origin(loader, path, batch_idx)
    if is_training:
        batch_idx = _compat.training_batches_handed_over(trainer) - 1
    if len(combined.flattened) == 1:
        return Origin(loader, path, batch_idx)
    length, cycles = length_of(loader), _compat.mode_of(combined) == "max_size_cycle"
    if not length:
        has_run_out = _compat.has_run_out(combined, wrapped)
        return Origin(loader, path, None if has_run_out else batch_idx, is_outlasted=has_run_out)
    if cycles:
        longest = max(length_of(other) or 0 for other in combined.flattened)
        return Origin(loader, path, batch_idx % length, is_outlasted=length < longest or batch_idx >= length)
    return Origin(loader, path, batch_idx if batch_idx < length else None, is_outlasted=batch_idx >= length)
