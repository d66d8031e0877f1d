"""Which epoch a loader is in, and how far. The one state machine behind `set_epoch` and resuming."""

from dataclasses import dataclass, field
from typing import Any

from batchmove._core.errors import require_int


@dataclass
class Cursor:
    """One pass over one epoch."""

    epoch: int
    step: int = 0
    """Batches that this rank has been given at the current world size."""
    world_size: int = 1
    earlier: list[tuple[int, int]] = field(default_factory=list)
    """The world size and the steps of each earlier stretch of this epoch."""
    steps: int | None = None
    """The last step, where that is known beforehand."""
    resumed: bool = False
    used: bool = False
    drawn: int = 0
    running: bool = False
    exhausted: bool = False
    follows: "Cursor | None" = None
    """The epoch before, if this one was begun under the mixin without having been announced."""

    def rewound(self) -> "Cursor":
        """As it was before any batch was drawn."""
        return Cursor(self.epoch, self.step - self.drawn, self.world_size, self.earlier, resumed=self.resumed)


class Position:
    """Hands a cursor to each iteration.

    A trainer calls `announce` with its own count of epochs, the label. That is the loader's epoch too, until
    a resume makes the trainer skip a number; from then on they differ by `_lag`.
    """

    def __init__(self) -> None:
        self.cursor = Cursor(0)
        self.reads_ahead = False
        """Whether the consumer draws each batch one step before it uses it."""
        self._label = self._lag = 0
        self._asked: int | None = None  # the label announced since the state was loaded
        self._expecting = True  # no label has been announced for this run yet
        self._prepared: int | None = None  # the label that the mixin has said will be announced
        self._begin_again = False
        self._drop_rest = False
        self._has_mixin = False
        self._repeats = False  # every epoch is the first, for `overfit_batches`
        self._rolled_over = False  # the loaded epoch was over, and the trainer has asked for the next

    @property
    def is_waiting_to_resume(self) -> bool:
        return self.cursor.resumed and not self.cursor.used

    def set_epoch(self, epoch: int) -> None:
        epoch = require_int("epoch", epoch, 0)
        if not (self.is_waiting_to_resume and epoch == self.cursor.epoch):
            self.cursor = Cursor(epoch)
        self._label = self._asked = epoch + self._lag

    def prepare(self, label: int, *, continues: bool, reads_ahead: bool, repeats: bool) -> None:
        """Hear from the mixin what Lightning is about to do, which `announce` alone leaves us to guess."""
        self._repeats = repeats
        if not self.is_waiting_to_resume:
            self._go_to(label)
        self._expecting, self._drop_rest, self.reads_ahead = True, not continues, reads_ahead
        self._asked = self._prepared = label
        self._has_mixin = True

    def release(self) -> None:
        """The mixin's run is over."""
        self._has_mixin = self._repeats = False

    def _go_to(self, label: int) -> None:
        self.cursor, self._label = Cursor(0 if self._repeats else max(0, label - self._lag)), label

    def announce(self, label: int) -> None:
        label, cursor = require_int("epoch", label, 0), self.cursor
        # Lightning draws the first batch of a loader without a length before it announces the first epoch.
        self._begin_again = self._expecting and cursor.drawn > 0 and (cursor.running or self.reads_ahead)
        known, rolled_over = label == self._prepared, self._rolled_over
        self._expecting, self._prepared, self._rolled_over = False, None, False
        if self._begin_again:
            self.reads_ahead, self._label = True, label
            if cursor.resumed:
                self._lag = label - cursor.epoch
        elif self.is_waiting_to_resume:
            self._asked = label
        elif rolled_over and cursor.drawn == 1 and not self._has_mixin:
            # Resumed with max_steps at an epoch's end, Lightning ends the next epoch after one step.
            self.cursor, self._asked = Cursor(cursor.epoch, 1, cursor.world_size, resumed=True), label
        elif not known:
            self._go_to(label)
        elif cursor.drawn:  # a hook has looked through the loader before training
            self.cursor = cursor.rewound()

    def begin(self, world_size: int) -> Cursor:
        cursor = self.cursor
        if self._has_mixin and cursor.drawn and not cursor.exhausted:
            # A hook's peek at the loader, or the epoch after one. It must not cost the epoch its place.
            if cursor.running:
                return Cursor(cursor.epoch, world_size=world_size, used=True, running=True)
            cursor, self._begin_again = cursor.rewound(), False
        elif cursor.used:
            cursor.follows = None
            cursor = Cursor(cursor.epoch + (not self._begin_again), follows=cursor if self._has_mixin else None)
            self._begin_again = False
        elif cursor.resumed:
            cursor.exhausted |= self._drop_rest and cursor.step > 0
        self._drop_rest = False
        if cursor.step and cursor.world_size != world_size:
            cursor.earlier.append((cursor.world_size, cursor.step))
            cursor.step = 0
        cursor.world_size, cursor.used, cursor.running = world_size, True, True
        self.cursor = cursor
        return cursor

    def abandon(self, cursor: Cursor) -> None:
        cursor.running = False
        if cursor is self.cursor and cursor.follows is not None and not cursor.exhausted:
            self.cursor = cursor.follows  # it was only a peek, in the last step

    def settle(self, world_size: int, found_more: bool) -> Cursor | None:
        """After a resumed cursor's first draw. If its epoch is over and was not asked for, the next one."""
        asked, self._asked = self._asked, None
        if asked == self._label:
            return None
        if asked is not None:
            self._lag += asked - self._label - (not found_more)
            self._label = asked
        if found_more:
            return None
        self.cursor = Cursor(self.cursor.epoch + 1 if asked is None else asked - self._lag, resumed=True)
        self._rolled_over = asked is not None
        return self.begin(world_size)

    @property
    def consumed(self) -> int:
        cursor = self.cursor
        return cursor.step - (self.reads_ahead and cursor.drawn > 0 and not cursor.exhausted)

    def state(self) -> dict[str, Any]:
        cursor = self.cursor
        return {
            "epoch": cursor.epoch,
            "step": self.consumed,
            "finished": cursor.exhausted or self.consumed == cursor.steps,
            "world_size": cursor.world_size,
            "earlier": [list(stretch) for stretch in cursor.earlier],
            "label": self._label,
            "lag": self._lag,
        }

    def load(self, state: dict[str, Any]) -> None:
        cursor = Cursor(
            epoch=require_int("epoch", state["epoch"], 0),
            step=require_int("step", state["step"], 0),
            world_size=require_int("world_size", state["world_size"], 1),
            earlier=[(int(size), int(steps)) for size, steps in state["earlier"]],
            resumed=True,
            exhausted=bool(state["finished"]),
        )
        self._label, self._lag = int(state["label"]), int(state["lag"])
        self.cursor, self._asked, self._expecting, self._begin_again = cursor, self._prepared, True, False
