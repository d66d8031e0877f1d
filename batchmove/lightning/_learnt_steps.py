"""Count the steps that a fit's weights have learnt from.

A checkpoint holds no gradients. With `accumulate_grad_batches=4` and six batches done, its weights know only four, so a
resume must go on with the fifth. No counter of Lightning's says that, and a signal may ask between any two lines.
"""

from typing import Any, NamedTuple

from batchmove.lightning import _compat


class StepStart(NamedTuple):
    """Lightning's counts before the running step."""

    steps: int
    fetched: int
    optimizer_steps: int


class LearntSteps:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._batches = trainer, trainer.fit_loop.epoch_loop.batch_progress
        self.step_draws = False
        """Whether the step takes `dataloader_iter`. Batches are counted then, since a step may draw several."""
        self.running: StepStart | None = None
        self._noted = (-1, 0, 0, False)  # an epoch's label, and what `in_epoch` gives for it

    def in_epoch(self, label: int) -> tuple[int, int, bool]:
        """The steps in this epoch, those in the whole fit, and whether the epoch has no more."""
        self.note_running_step()
        noted_label, steps, total, is_over = self._noted
        return (steps, total, is_over) if noted_label == label else (0, total, False)

    @property
    def has_gradients_waiting(self) -> bool:
        self.note_running_step()
        return not self.step_draws and self._noted[2] != self._batches.total.ready

    def begin_at(self, label: int, steps: int) -> None:
        self._noted = label, steps, self._batches.total.ready, False

    def note_all(self, is_epoch_over: bool) -> None:
        """Every step that has begun so far has been learnt from."""
        steps = self._batches.current.ready
        if self.step_draws and self.running is not None:
            steps = _compat.train_fetcher(self._trainer).fetched
        label = self._trainer.fit_loop.epoch_progress.current.processed
        self._noted = label, steps, self._batches.total.ready, bool(is_epoch_over)

    def note_running_step(self) -> bool:
        """Note it if the weights have learnt from it, and say whether they have."""
        trainer, steps, start = self._trainer, self._batches.current, self.running
        if start is None or steps.ready == start.steps:
            return False
        is_last = self._batches.is_last_batch or steps.ready == trainer.num_training_batches
        is_automatic = trainer.lightning_module.automatic_optimization
        waits_for_more = is_automatic and trainer.accumulate_grad_batches > 1 and not is_last
        has_finished = steps.processed > start.steps and not waits_for_more
        is_learnt = has_finished or (is_automatic and trainer.global_step != start.optimizer_steps)
        if is_learnt:
            self.note_all(is_last)
        return bool(is_learnt)
