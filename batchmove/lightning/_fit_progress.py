"""Say how far a fit has got, and set Lightning's counters to a place from which it resumes rightly.

Lightning counts each epoch and each batch four times: as ready, started, processed and completed. It goes on rightly
from the middle of an epoch and from between two, but not from every place at which a checkpoint can be saved.
`find_place` reads from a checkpoint's counters where the fit stopped, and `go_to` sets them anew.

A checkpoint holds no gradients. With `accumulate_grad_batches=4` and six batches done, its weights know only four, so a
resume must go on with the fifth. No counter of Lightning's says that, so `LearntSteps` counts those steps.

The counters are private, and `_compat.RESUMING` lists those that are used here.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from batchmove._epochs.trainer_epochs import Progress
from batchmove.lightning import _compat


class Stop(enum.Enum):
    """Where in its epoch a fit stopped."""

    BETWEEN_EPOCHS = enum.auto()
    IN_EPOCH = enum.auto()
    CUT_SHORT = enum.auto()
    """In an epoch that Lightning has counted as done, because of `max_steps`, `max_time` or `should_stop`."""
    AFTER_LAST_STEP = enum.auto()
    """Every step is trained, but validation or the hooks at the epoch's end are still to come."""


class Stopped(NamedTuple):
    stop: Stop
    epoch: int
    """Lightning's number for the epoch to go on with."""


def count_only_trained(fit_loop: Any, progress: Progress) -> None:
    """Set the counts of batches to those that the saved weights have learnt from.

    Lightning's own may be ahead, by batches whose gradients were only accumulated. They may be behind, by a step that
    the optimizer has just taken. And as an epoch begins, they are still those of the one before.
    """
    batches = fit_loop.epoch_loop.batch_progress
    is_in_batch_end = batches.total.completed < progress.total_steps
    for steps, count in ((batches.current, progress.steps), (batches.total, progress.total_steps)):
        steps.ready = steps.started = steps.processed = count
        steps.completed = count - is_in_batch_end
    batches.is_last_batch = progress.is_epoch_over


def give_back_untrained_batch(fit_loop: Any, position: dict[str, Any]) -> None:
    """Without the mixin, a loader counts a batch as used once it is drawn. Lightning knows whether it was trained."""
    is_same_epoch = position["label"] == fit_loop.epoch_progress.current.processed and not position["earlier"]
    batches = fit_loop.epoch_loop.batch_progress
    if is_same_epoch and position["step"] == batches.current.processed + 1:
        position |= {"step": position["step"] - 1, "finished": False}
        batches.is_last_batch = False


def find_place(fit_loop: Any, positions: Sequence[Mapping[str, Any]]) -> Stopped:
    """`positions` are those of our loaders. They know the epoch even where an earlier resume upset the counters."""
    epochs, batches = fit_loop.epoch_progress.current, fit_loop.epoch_loop.batch_progress
    epoch, steps = positions[0]["label"], batches.current
    if not any(position["step"] or position["earlier"] or position["finished"] for position in positions):
        return Stopped(Stop.BETWEEN_EPOCHS, epoch)
    trained_last = batches.is_last_batch and steps.ready == steps.processed
    if epochs.processed > epoch:
        is_over = trained_last or all(position["finished"] for position in positions)
        return Stopped(Stop.BETWEEN_EPOCHS, epochs.processed) if is_over else Stopped(Stop.CUT_SHORT, epoch)
    if trained_last and steps.completed < steps.processed:
        # Saved in `on_train_batch_end`. Lightning skips the end of this epoch, whose outputs and metrics are gone.
        return Stopped(Stop.BETWEEN_EPOCHS, epoch + 1)
    return Stopped(Stop.AFTER_LAST_STEP if trained_last else Stop.IN_EPOCH, epoch)


def go_to(fit_loop: Any, place: Stopped) -> None:
    batches = fit_loop.epoch_loop.batch_progress
    is_between = place.stop is Stop.BETWEEN_EPOCHS
    for epochs in (fit_loop.epoch_progress.current, fit_loop.epoch_progress.total):
        epochs.ready = epochs.started = place.epoch + (not is_between)
        epochs.processed = epochs.completed = place.epoch
    in_batch_end = not is_between and batches.current.completed < batches.current.processed
    for steps in (batches.current, batches.total):
        steps.ready = steps.started = steps.processed  # a step that did not finish is taken again
        steps.completed = steps.processed - in_batch_end
    batches.is_last_batch = place.stop is Stop.AFTER_LAST_STEP
    if is_between:
        batches.reset_on_run()
    # An interrupted validation starts over, and Lightning would stop it early by the batches that it had counted.
    fit_loop.epoch_loop.val_loop.batch_progress.reset_on_run()
    fit_loop.restarting = True  # Lightning works it out again from the counters


def set_steps_done(fit_loop: Any, done: int) -> None:
    steps = fit_loop.epoch_loop.batch_progress.current
    shift = done - steps.processed
    for count in _compat.COUNTS:
        setattr(steps, count, getattr(steps, count) + shift)


class StepStart(NamedTuple):
    """Lightning's counts before the running step."""

    steps: int
    fetched: int
    optimizer_steps: int


class LearntSteps:
    """Counts the steps that the weights have learnt from. A signal may ask for a checkpoint between any two lines."""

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
