"""Fit a loader's position to a trainer's way of counting epochs and drawing batches.

A trainer has its own number for each epoch, the *label*. That is the loader's epoch too, until a resume makes the
trainer skip a number. From then on the two differ by the *lag*.

`AnnouncedEpochs` serves a plain loop, and a trainer that tells us nothing but labels. `FollowedEpochs` serves the
Lightning mixin, which tells us everything. Labels alone do not always say where a fit stopped, and then a resume is
refused.
"""

import contextlib
import enum
import sys
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from batchmove._core.errors import BatchMoveError
from batchmove._epochs.positions import Cursor, Next, Position


class Phase(enum.Enum):
    """What a trainer has shown of itself, by the order of its calls."""

    SILENT = enum.auto()
    """It has announced no label since the loader was made, or was given a state."""
    DREW_FIRST = enum.auto()
    """It drew a batch before its first label. It may yet drop that iteration and begin another."""
    SKIPPED = enum.auto()
    """It resumed under a later label than the saved one. The first draw will show if the saved epoch has a rest."""
    ROLLED_OVER = enum.auto()
    """The saved epoch had no rest, so the new label's epoch was begun."""
    IN_STEP = enum.auto()
    """Each label starts its epoch."""


class Progress(NamedTuple):
    """A followed trainer's own counts after the last batch that the weights have learnt from."""

    steps: int
    """In this epoch."""
    total_steps: int
    is_epoch_over: bool
    loaded_in: int
    """The label of the epoch in which the trainer last asked for its loaders."""


class Signs(NamedTuple):
    """What can be seen of a trainer that only announces labels."""

    epoch_steps: int | None = None
    """After how many steps it ended the last epoch, if that was before the loader's end."""
    in_exception: bool = False
    """Whether the state was saved while an exception was handled. The last batch may not have been trained then."""


class AnnouncedEpochs:
    """The position is that after the last batch that was drawn. A trainer only announces each epoch's label."""

    def __init__(self, position: Position, label: int = 0, lag: int = 0, progress: Progress | None = None) -> None:
        self.position, self.label, self.lag = position, label, lag
        self._progress = progress, position.cursor
        self.phase = Phase.SILENT
        self._reads_ahead = False
        self._signs: Signs | None = None
        self._exception: int | None = None  # the id of one that was already being handled at the last label

    def load(self, cursor: Cursor, label: int, lag: int, signs: Signs | None) -> None:
        self.position.load(cursor)
        self.label, self.lag, self.phase, self._signs = label, lag, Phase.SILENT, signs

    def signs(self) -> Signs | None:
        if self._signs is None or self._exception is None or self.position.is_waiting_to_resume:
            return self._signs
        error = sys.exception()
        # Lightning raises SystemExit for SIGTERM, and only between two steps.
        return self._signs._replace(
            in_exception=not isinstance(error, SystemExit | None) and id(error) != self._exception
        )

    def progress(self) -> Progress | None:
        """That of a trainer that was followed, for as long as the loader stays where that left it."""
        progress, cursor = self._progress
        return progress if cursor is self.position.cursor else None

    def set_epoch(self, epoch: int) -> None:
        self.position.set_epoch(epoch)
        self.label, self.phase = epoch + self.lag, Phase.IN_STEP

    def announce(self, label: int) -> None:
        position, cursor = self.position, self.position.cursor
        self._read_signs(label)
        has_drawn_ahead = cursor.drawn and (cursor.running or self._reads_ahead)
        if self.phase is Phase.SILENT and has_drawn_ahead:
            # Lightning keeps one batch ahead of a loader without a length, and draws it before the first label.
            self._reads_ahead, self.phase = True, Phase.DREW_FIRST
            if cursor.first_step:
                self.lag = label - cursor.epoch
        elif self.phase is Phase.ROLLED_OVER and cursor.drawn == 1:
            # Resumed with max_steps at an epoch's end, Lightning ends the next epoch after one step.
            position.load(cursor.at(1))
            self._resume_as(label)
        elif position.is_waiting_to_resume:
            self._resume_as(label)
        else:
            position.start(max(0, label - self.lag))
            self.phase = Phase.IN_STEP
        self.label = label

    def _read_signs(self, label: int) -> None:
        signs, self._exception = self._signs or Signs(), id(sys.exception())
        self._signs, used = signs, self.used()
        if signs.in_exception:
            raise _needs_the_mixin("was saved on an exception, so its last batch may or may not have been trained")
        if label <= self.label or used.finished or not used.step:
            return
        is_resuming = self.phase is Phase.SILENT and bool(used.first_step)
        if self.phase is Phase.IN_STEP:
            self._signs = Signs(epoch_steps=used.step)
        elif is_resuming and used.step == signs.epoch_steps and self.position.is_waiting_to_resume:
            self.position.start(used.epoch)  # that is where each epoch ends, so there is no rest
        elif is_resuming:
            raise _needs_the_mixin(
                f"stopped after {used.step} batches of an epoch, which max_steps and limit_train_batches both do. "
                "After the one the rest of that epoch is due, and after the other it is not"
            )

    def _resume_as(self, label: int) -> None:
        if label != self.label:
            self.lag, self.phase = self.lag + label - self.label, Phase.SKIPPED
        elif self.phase is not Phase.SKIPPED:
            self.position.set_epoch(self.position.cursor.epoch)
            self.phase = Phase.IN_STEP

    def begin(self, world_size: int) -> tuple[Cursor, bool]:
        """The cursor of a new iteration, and whether to `roll_over` if it gives no batch."""
        if self.phase is Phase.DREW_FIRST and not self.position.cursor.exhausted:
            self.position.start(max(0, self.label - self.lag))
            self.phase = Phase.IN_STEP
        may_roll_over = self.position.next is Next.THE_REST_OR_NEXT_EPOCH
        return self.position.begin(world_size), may_roll_over

    def roll_over(self, world_size: int) -> Cursor:
        if self.phase is Phase.SKIPPED:
            self.lag, self.phase = self.lag - 1, Phase.ROLLED_OVER
            self.position.start(max(0, self.label - self.lag))
        return self.position.begin(world_size)

    def used(self, step: int | None = None) -> Cursor:
        """The position after the last batch that was used, if batches were handed over up to `step`."""
        cursor = self.position.cursor
        handed = cursor.at(cursor.step if step is None else step)
        is_one_ahead = self._reads_ahead and handed.step > cursor.first_step and not handed.exhausted
        return cursor.at(handed.step - 1) if is_one_ahead else handed

    def in_hand(self, batch_idx: int | None, ahead: int) -> Cursor:
        """The position after the batch of the running step."""
        cursor = self.position.cursor
        if batch_idx is None:
            return self.used(cursor.step - ahead)
        return cursor.at(min(cursor.first_step + batch_idx + 1, cursor.step))


def _needs_the_mixin(cause: str) -> BatchMoveError:
    return BatchMoveError(
        f"cannot resume exactly: the checkpoint {cause}. Add batchmove.lightning.BatchMoveMixin to the "
        "LightningModule, and resume from the same checkpoint."
    )


class Trainer(Protocol):
    def progress(self, label: int) -> Progress:
        """In the epoch with this label. Batches whose gradients have yet to be applied do not count."""

    def steps_finished(self) -> int:
        """In the current epoch, whether or not their gradients have been applied."""

    def is_evaluating(self) -> bool: ...

    def is_drawing(self) -> bool:
        """Whether the trainer itself is drawing a batch, and not one of the user's hooks."""


class FollowedEpochs:
    """The position is that after the last batch that was trained, whoever has read ahead or peeked meanwhile."""

    def __init__(self, announced: AnnouncedEpochs, trainer: Trainer, repeats_first_epoch: bool) -> None:
        self.position, self.label, self.lag = announced.position, announced.label, announced.lag
        self._trainer, self._repeats_first_epoch = trainer, repeats_first_epoch
        self.start = self.position.cursor
        self._passes: list[Cursor] = []  # several, when the loader is cycled beside a longer one
        self._first_batch: int | None = None  # the trainer's number for the first batch of the first pass
        self._is_starting = False
        self._peek: Cursor | None = None

    def enter(self, label: int) -> None:
        """Go to the start of the epoch with this label."""
        self.position.start(0 if self._repeats_first_epoch else max(0, label - self.lag))
        self.label, self.start, self._passes, self._first_batch = label, self.position.cursor, [], None

    def enter_as_loaded(self, label: int) -> None:
        """The user has loaded a state that the trainer knows nothing of. It counts from there."""
        cursor = self.position.cursor
        self.label, self.lag = label, label - cursor.epoch - cursor.finished
        self.start, self._passes = cursor, []
        if cursor.finished:
            self.enter(label)

    def signs(self) -> None:
        """None are needed."""

    def load(self, cursor: Cursor, label: int, lag: int, signs: Signs | None) -> None:
        self.position.load(cursor)
        self.enter_as_loaded(self.label)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.start.epoch:
            self.start = Cursor(epoch)
            if not self._passes:
                self.position.start(epoch)

    def announce(self, label: int) -> None:
        if label != self.label:
            self.enter(label)

    @property
    def has_cycled(self) -> bool:
        """Whether the loader had run out and begun again in this epoch, when its state was saved."""
        return self.start.epoch > (0 if self._repeats_first_epoch else self.label - self.lag)

    @contextlib.contextmanager
    def starting(self, first_batch: int) -> Iterator[None]:
        """The trainer starts its steps. If it begins an iteration now, it has dropped whatever it drew before."""
        self._first_batch, self._is_starting = first_batch, True
        self.position.next = Next.NEXT_EPOCH  # for whoever iterates after the run
        try:
            yield
        finally:
            self._is_starting = False

    def begin(self, world_size: int) -> tuple[Cursor, bool]:
        if self._is_starting:
            self._passes, self._is_starting = [], False
        elif not self._trainer.is_drawing() or (self._passes and not self._passes[-1].exhausted):
            self._peek = Cursor(self.start.epoch).begun(world_size)
            return self._peek, False
        self._forget_trained_passes()
        self.position.cursor = Cursor(self._passes[-1].epoch + 1) if self._passes else self.start
        self.position.next = Next.THIS_EPOCH
        self._passes.append(self.position.begin(world_size))
        return self._passes[-1], False

    def _forget_trained_passes(self) -> None:
        while self._first_batch is not None and len(self._passes) > 1:
            if self._first_batch + self._passes[0].drawn >= self.progress().steps:
                return
            self._first_batch += self._passes.pop(0).drawn

    def progress(self) -> Progress:
        return self._trainer.progress(self.label)

    def used(self, step: int | None = None) -> Cursor:
        return self._after(self.progress().steps)

    def in_hand(self, batch_idx: int | None, ahead: int) -> Cursor:
        if self._peek is not None and self._trainer.is_evaluating():  # the training loader is the validation loader too
            return self._peek.at(self._peek.step - ahead if batch_idx is None else batch_idx + 1)
        return self._after((self._trainer.steps_finished() if batch_idx is None else batch_idx) + 1)

    def _after(self, batches: int) -> Cursor:
        if self._first_batch is None or not self._passes:
            return self.start
        left = max(0, batches - self._first_batch)
        for cursor in self._passes:
            if left <= cursor.drawn:
                return cursor.at(cursor.first_step + left)
            left -= cursor.drawn
        return cursor

    def released(self) -> AnnouncedEpochs:
        """The run is over. A checkpoint may still be saved, so the position stays after the last trained batch."""
        self.position.cursor = self.used()
        return AnnouncedEpochs(self.position, self.label, self.lag, self.progress())
