"""Which epoch a loader is in, and how far, so that it can stop at any batch and go on from there.

A `Cursor` is the place in one epoch, and is what a state saves under "position". A `Position` holds the current cursor,
and says what the next iteration reads. Neither knows of trainers: see `trainer_epochs.py` for those.
"""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from batchmove._core.errors import require_int

MOST_RANKS = 1 << 20
"""The limit of `world_size`, in an argument or a state. Every rank plans the steps of all, which takes memory."""


@dataclasses.dataclass(eq=False)
class Cursor:
    """One pass over one epoch."""

    epoch: int
    step: int = 0
    """The batches that this rank has been given at the current world size."""
    world_size: int = 1
    earlier: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """The world size and the steps of each earlier *stretch*: a part of this epoch that ran at one world size."""
    steps: int | None = None
    """The last step, where that is known beforehand."""
    own_steps: int | None = None
    """The steps that hold this rank's own samples, if there are others: *fillers*, which keep the ranks in step."""
    loaded: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    """The rows of each step that holds others than were planned, because bad samples were skipped."""
    fillers: set[int] = dataclasses.field(default_factory=set)
    """Those of these steps that had no good sample, and took a filler."""
    exhausted: bool = False
    first_step: int = 0
    """Where this pass began. After a resume, that is not at 0."""
    running: bool = False
    notes: Any = None
    """What the loader keeps about this pass."""

    @property
    def drawn(self) -> int:
        """The batches that this pass has given."""
        return self.step - self.first_step

    @property
    def finished(self) -> bool:
        return self.exhausted or self.step == self.steps

    @property
    def is_in_mid_epoch(self) -> bool:
        return not self.finished and bool(self.step or self.earlier)

    def is_filler(self, step: int) -> bool:
        return step in self.fillers or (self.own_steps is not None and step >= self.own_steps)

    def skip(self) -> None:
        """Count a batch that raised as used."""
        self.step += 1

    def describe_start(self) -> str:
        start = self.first_step + sum(steps for _, steps in self.earlier)
        return f"epoch {self.epoch} from step {start}" if start else f"epoch {self.epoch}"

    def at(self, step: int) -> "Cursor":
        """As it was after an earlier step."""
        return dataclasses.replace(self, step=step, exhausted=self.exhausted and step == self.step, running=False)

    def begun(self, world_size: int) -> "Cursor":
        """A new pass that goes on from here."""
        step, earlier = self.step, list(self.earlier)
        if step and world_size != self.world_size:
            step, earlier = 0, [*earlier, (self.world_size, step)]
        place = Cursor(self.epoch, step, world_size, earlier, first_step=step)
        return dataclasses.replace(place, exhausted=self.finished, running=True, notes=self.notes)

    def state(self) -> dict[str, Any]:
        where = {"epoch": self.epoch, "step": self.step, "finished": self.finished, "world_size": self.world_size}
        return where | {"earlier": [list(stretch) for stretch in self.earlier]}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Cursor":
        if not isinstance(state["finished"], bool):
            raise ValueError(f"finished must be True or False, not {state['finished']!r}.")
        return cls(
            epoch=require_int("epoch", state["epoch"], 0),
            step=require_int("step", state["step"], 0),
            first_step=state["step"],
            world_size=require_int("world_size", state["world_size"], 1, MOST_RANKS),
            earlier=[
                (require_int("world_size", ranks, 1, MOST_RANKS), require_int("step", done, 1))
                for ranks, done in state["earlier"]
            ],
            exhausted=state["finished"],
        )


class Next(enum.Enum):
    """What the next iteration reads."""

    THIS_EPOCH = "this epoch"
    THE_REST = "the rest"
    THE_REST_OR_NEXT_EPOCH = "the rest, or the next epoch if there is none"
    NEXT_EPOCH = "next epoch"


class Position:
    """Hands a cursor to each iteration."""

    def __init__(self) -> None:
        self.cursor, self.next = Cursor(0), Next.THIS_EPOCH
        self.choices = 0
        """How often an epoch has been chosen, and not just come next."""

    @property
    def is_waiting_to_resume(self) -> bool:
        return self.next in (Next.THE_REST, Next.THE_REST_OR_NEXT_EPOCH)

    def load(self, cursor: Cursor) -> None:
        self.cursor, self.next = cursor, Next.THE_REST_OR_NEXT_EPOCH

    def set_epoch(self, epoch: int) -> None:
        if self.is_waiting_to_resume and epoch == self.cursor.epoch:
            self.next, self.choices = Next.THE_REST, self.choices + 1
        else:
            self.start(epoch)

    def start(self, epoch: int) -> None:
        self.cursor, self.next, self.choices = Cursor(epoch), Next.THIS_EPOCH, self.choices + 1

    def begin(self, world_size: int) -> Cursor:
        start = Cursor(self.cursor.epoch + 1) if self.next is Next.NEXT_EPOCH else self.cursor
        self.cursor, self.next = start.begun(world_size), Next.NEXT_EPOCH
        return self.cursor
