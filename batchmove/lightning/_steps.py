"""Keep `run.step` up to date: the batch in hand, from before the first hook of its step until after the last."""

from collections.abc import Callable
from typing import Any

from batchmove.lightning import _compat
from batchmove.lightning._run import Run, Step, overrides

_STAGES = ("train", "validation", "test", "predict")
_ENDS = [f"on_{stage}_batch_end" for stage in _STAGES]


def attach(run: Run) -> None:
    def transfer(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if run.in_step() or batch is None:  # a step may transfer something of its own
            return original(batch, *args, **kwargs)
        run.step = step = Step(batch, None, kwargs.get("dataloader_idx", 0))
        step.batch = original(batch, *args, **kwargs)
        return step.batch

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

    # Otherwise no code of the user's runs between the transfer and the start, and each step is spared the cost.
    if run.has_transfer_hooks():
        run.wrap(run.trainer.strategy, "batch_to_device", transfer)
    # Lightning calls a module's hook after all the callbacks'. If the module has one, the step ends with that.
    modules_own = [hook for hook in _ENDS if overrides(run.module, hook)]
    for hook in modules_own:
        run.wrap(run.module, hook, end_after)
    # A step that `on_train_batch_start` cancels has no end of its own, and is the last of its epoch.
    hooks: dict[str, Callable[..., None]] = {
        hook: end for hook in (*_ENDS, "on_train_epoch_end") if hook not in modules_own
    }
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
