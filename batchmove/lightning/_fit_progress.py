"""Read from a checkpoint's counters where the fit stopped, and set them to a form that Lightning resumes rightly.

Lightning counts each epoch and each batch four times: as ready, started, processed and completed. It goes on rightly
from the middle of an epoch and from between two, but not from every place at which a checkpoint can be saved.
The counters are private, and `_compat.RESUMING` lists those that are used here.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from batchmove._epochs.trainer_epochs import Progress
from batchmove.lightning import _compat


class Stop(enum.Enum):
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
