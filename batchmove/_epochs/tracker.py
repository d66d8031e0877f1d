"""`Tracker`: under which seed, among which ranks and at which step of which epoch a loader is.

That is the same question for every kind of loader, and it is all that a trainer or a Prefetcher may change. A trainer
*places* the loader among its data ranks and has it *follow* its epochs. Whoever reads ahead takes a *bookmark* at each
batch, so that a state can be saved for the batch that was used and not for the one that was read.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import require_int
from batchmove._epochs.positions import Cursor, Next, Position
from batchmove._epochs.ranks import ALONE, Placement, Ranks, connected, world
from batchmove._epochs.seeding import LoaderSeed
from batchmove._epochs.trainer_epochs import AnnouncedEpochs, FollowedEpochs, Progress, Signs, Trainer


class Bookmark(NamedTuple):
    """A place in one pass."""

    cursor: Cursor
    step: int


class Tracker:
    """One for each loader. The place is in `epochs`, which is a `FollowedEpochs` only while the mixin runs a fit."""

    def __init__(self, placement: Placement, seed: LoaderSeed) -> None:
        self.placement, self.seed = placement, seed
        self.epochs: AnnouncedEpochs | FollowedEpochs = AnnouncedEpochs(Position())
        self.works_alone = False
        """Whether the loader gives all its data to whichever rank iterates it."""
        self.equal_steps = True
        """Whether every rank takes the same number of steps."""
        self.builds_on_host = False
        """Whether someone else will move the batches, so that a torchtext iterator's `device` is to be ignored."""
        self.is_being_scored = False
        """Whether a trainer validates or tests with it now. Such a pass is often cut short, as in a sanity check."""
        self.last_epoch_begun: int | None = None
        self._trainers_ranks: Ranks | None = None
        self._is_aside = False

    @property
    def cursor(self) -> Cursor:
        """That of the latest pass, or of the one that has been chosen since."""
        return self.epochs.position.cursor

    # Ranks, and their seed.

    def find_ranks(self, quiet: bool = True) -> Ranks:
        """Unless `quiet`, it raises where the process is one of several that have no process group."""
        if self.works_alone:
            return ALONE
        if self._trainers_ranks is not None and self.placement.is_default:
            return self._trainers_ranks
        return self.placement.find(quiet)

    @contextlib.contextmanager
    def placed(
        self, rank: int, world_size: int, group: Any = None, device: torch.device | None = None
    ) -> Iterator[None]:
        """Use a trainer's data rank, unless the user gave the loader one. `device` is for collectives."""
        before = self._trainers_ranks
        self._trainers_ranks = Ranks(rank, world_size, connected(rank, world_size, group), group, device)
        try:
            yield
        finally:
            self._trainers_ranks = before

    def ranks_can_agree(self) -> bool:
        """Whether all processes will take rank 0's seed. If not, each one's own would give them different orders."""
        ranks = self.find_ranks()
        can_talk = ranks.world_size == 1 or (ranks.connected and self.equal_steps)
        return can_talk and ranks.world_size == world().world_size

    @property
    def chosen_seed(self) -> int:
        if self.seed.value is None:
            return self.seed.choose(own=self.ranks_can_agree())
        return self.seed.value

    # Passes.

    def begin(self, world_size: int) -> tuple[Cursor, bool]:
        """The cursor of a new iteration, and whether the next epoch follows if it gives no batch."""
        if self._is_aside:
            return Cursor(self.cursor.epoch).begun(world_size), False
        cursor, may_roll_over = self.epochs.begin(world_size)
        self.last_epoch_begun = cursor.epoch
        return cursor, may_roll_over

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Iterations that begin inside read the current epoch from its start, and leave the position alone."""
        before, self._is_aside = self._is_aside, True
        try:
            yield
        finally:
            self._is_aside = before

    def follow(self, trainer: Trainer, repeats_first_epoch: bool) -> FollowedEpochs:
        self.epochs = FollowedEpochs(self.release(), trainer, repeats_first_epoch)
        return self.epochs

    def release(self) -> AnnouncedEpochs:
        """Stop following a trainer."""
        if isinstance(self.epochs, FollowedEpochs):
            self.epochs = self.epochs.released()
        return self.epochs

    def mark(self) -> Bookmark:
        """The place after the last batch that was drawn."""
        return Bookmark(self.cursor, self.cursor.step)

    def mark_at_start(self) -> Bookmark:
        """The place at which the latest pass began."""
        return Bookmark(self.cursor, self.cursor.first_step)

    def used(self, mark: Bookmark | None = None) -> Cursor:
        """The place after the last batch that was used. A bookmark of an earlier pass is ignored."""
        if isinstance(mark, Bookmark) and mark.cursor is self.cursor:
            return self.epochs.used(mark.step)
        return self.epochs.used()

    # Storing.

    def position_state(self, cursor: Cursor) -> dict[str, Any]:
        """What `read_position` reads."""
        trainers = {"trainer": self.epochs.progress(), "signs": self.epochs.signs()}
        known = {name: facts._asdict() for name, facts in trainers.items() if facts is not None}
        return cursor.state() | {"label": self.epochs.label, "lag": self.epochs.lag} | known

    def pickled(self) -> dict[str, Any]:
        """Entries for the loader's pickle. Unlike a state, they say whether the next iteration goes on or begins."""
        progress = self.position_state(self.used()) | {"next": self.epochs.position.next.value}
        return self.seed.pickled() | {"_placement": self.placement, "_progress": progress}

    @classmethod
    def unpickled(cls, entries: dict[str, Any]) -> "Tracker":
        """It takes its own entries out."""
        tracker, progress = cls(entries.pop("_placement"), LoaderSeed.unpickled(entries)), entries.pop("_progress")
        tracker.epochs.load(*read_position(progress))
        tracker.epochs.position.next = Next(progress["next"])
        return tracker


def read_position(saved: Mapping[str, Any]) -> tuple[Cursor, int, int, Signs | None]:
    """The cursor, the trainer's label and lag, and the signs that were seen of it.

    Raises:
        KeyError, TypeError, ValueError: If it is damaged.
    """
    label, lag = (require_int(name, saved[name], -(2**63)) for name in ("label", "lag"))
    if "trainer" in saved:
        for name, count in Progress(**saved["trainer"])._asdict().items():
            require_int(name, int(count), 0)
    signs = Signs(**saved["signs"]) if "signs" in saved else None
    return Cursor.from_state(saved), label, lag, signs
