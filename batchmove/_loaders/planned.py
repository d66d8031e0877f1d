"""`PlannedLoader`: for loaders that know all their data, and so can plan each epoch from a seed.

Every rank makes the whole plan and takes its share, so no batch is sent between them and a state needs only a seed and
a step. That is right only if all of them have the same data and settings, which is compared here: between the ranks
when they first meet, and with a state when it is loaded.
"""

import dataclasses
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from batchmove._core.errors import BatchMoveError, UsageError, require_int
from batchmove._epochs.fingerprint import differences, digest, is_digest
from batchmove._epochs.in_step import InStep
from batchmove._epochs.positions import Cursor, Next
from batchmove._epochs.ranks import Ranks
from batchmove._epochs.row_epochs import RowEpochs
from batchmove._epochs.tracker import Tracker
from batchmove._epochs.trainer_epochs import AnnouncedEpochs
from batchmove._loaders.base import Loader
from batchmove._pickles import lasting

PLANNED_PARTS = ("_compared_with", "_last_ranks", "_in_step")
"""For a subclass's `_NOT_PICKLED`."""


@lasting("OtherSplit")
class OtherSplit(BatchMoveError):
    """A state is from data of the same size but other content, as when an unseeded split has been made again."""


class Plan(Protocol):
    def steps(self, world_size: int) -> int: ...

    def steps_in_stretch(self, seed: int, cursor: Cursor) -> int: ...

    def samples_before(self, seed: int, cursor: Cursor, rank: int) -> int | None:
        """How many the last batch before the cursor holds, if there is one."""

    def describe(self, seed: int, cursor: Cursor, rank: int) -> str: ...


class PlannedLoader(Loader):
    _tracker: Tracker
    _shard: bool
    _drop_last: bool

    def _set_up(self, tracker: Tracker) -> None:
        self._tracker, tracker.works_alone = tracker, not self._shard
        self._compared_with: Ranks | None = None
        self._last_ranks: Ranks | None = None
        self._in_step: InStep | None = None

    @abstractmethod
    def _plan(self, refresh: bool = False) -> Plan:
        """With `refresh`, data that may change between epochs is read again."""

    @abstractmethod
    def _data(self, for_ranks: bool = False) -> dict[str, Any]:
        """Sizes and digests that tell this data from other data: that of a saved state, or of another rank."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Whatever else decides which rows form a batch."""

    def _epoch_digest(self, cursor: Cursor) -> str:
        """For a loader whose batches depend on more than `data` and the seed: a digest that the ranks compare."""
        return ""

    def _check_in_step(self, cursor: Cursor) -> None:
        position = self._tracker.epochs.position
        if self._in_step is not None and self._last_ranks == self._compared_with and cursor is position.cursor:
            contents = digest([self._tracker.chosen_seed, self._data(), self._epoch_digest(cursor)])
            # Without shuffling, every epoch has the same batches.
            place = cursor if self._settings()["shuffle"] else dataclasses.replace(cursor, epoch=0)
            self._in_step.check(cursor, position.choices, place.describe_start(), contents)

    def _meet(self) -> Ranks:
        self._last_ranks = ranks = self._tracker.find_ranks(quiet=False)
        if ranks.connected and ranks != self._compared_with:
            self._compare(ranks)
        else:
            self._plan(refresh=True)
        return ranks

    def _compare(self, ranks: Ranks) -> None:
        """Stop every rank, and not just some, if they would not plan the same epoch."""

        def summary() -> tuple[int, str, dict[str, Any]]:
            self._plan(refresh=True)
            seed = self._tracker.chosen_seed
            given_seed = {"seed": seed} if self._tracker.seed.is_given else {}
            return seed, uuid.uuid4().hex, self._data(for_ranks=True) | self._settings() | given_seed

        seeds, names, summaries = zip(*ranks.together(summary), strict=True)
        for rank, theirs in enumerate(summaries):
            if found := differences(summaries[0], theirs):
                raise BatchMoveError(
                    f"rank {rank} (there) differs from rank 0 (here) in {', '.join(found)}.\nEvery rank must build "
                    "the same dataset: seed any random split, or build it before the processes start. "
                    "If each rank has data of its own, use IterableLoader."
                )
        self._tracker.seed.value, self._compared_with = seeds[0], ranks  # ranks often seed everything else apart
        self._in_step = InStep(ranks, names[0])

    def _current(self) -> tuple[Cursor, Ranks]:
        """The pass that is running or ran last, with its ranks. If one has been chosen since, then that one."""
        position = self._tracker.epochs.position
        cursor = position.cursor
        if position.next is Next.NEXT_EPOCH and self._last_ranks and self._last_ranks.world_size == cursor.world_size:
            return cursor, self._last_ranks  # a trainer that placed the loader may be gone by now
        if position.next is Next.THE_REST_OR_NEXT_EPOCH and cursor.finished:
            cursor = Cursor(cursor.epoch + 1)
        ranks = self._tracker.find_ranks()
        return cursor.begun(ranks.world_size), ranks

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        return self._plan(refresh=True).steps(self._tracker.find_ranks().world_size)

    def rows(self) -> list[list[int]]:
        """Say which samples this rank's batches hold.

        Returns:
            For each of this rank's steps in the current epoch, its dataset rows. Skipped samples are left out.

        Raises:
            BatchMoveError: If the batches are windows on one text, as a `BPTTIterator`'s are.
        """
        cursor, ranks = self._current()
        epochs = self._plan(refresh=cursor is not self._tracker.cursor)
        if not isinstance(epochs, RowEpochs):
            raise UsageError("this loader's batches are windows on one long text, so they have no dataset rows.")
        seed = self._tracker.chosen_seed
        steps = len(epochs.share(seed, cursor, ranks.rank))
        return [epochs.rows(seed, cursor, ranks.rank, step) for step in range(steps)]

    def _count_rows(self) -> int:
        return sum(map(len, self.rows()))

    def _describe(self, cursor: Cursor) -> str:
        return self._plan().describe(self._tracker.chosen_seed, cursor, self._current()[1].rank)

    def _steps_left(self, cursor: Cursor) -> int:
        cursor = cursor.begun(self._tracker.find_ranks().world_size)
        return 0 if cursor.finished else self._plan().steps_in_stretch(self._tracker.chosen_seed, cursor) - cursor.step

    def _identity(self, cursor: Cursor) -> dict[str, Any]:
        return {"seed": self._tracker.chosen_seed, "data": dict(self._data()), "settings": self._settings()}

    def _adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        in_mid_epoch = cursor.is_in_mid_epoch
        found = differences(self._data(), dict(state["data"]))
        found += differences(self._settings(), dict(state["settings"])) if in_mid_epoch else []
        if found:
            is_other_split = all(is_digest(self._data().get(name)) for name in found)
            raise (OtherSplit if is_other_split else BatchMoveError)(
                f"cannot load this state: the loader that saved it (there) differs in {', '.join(found)}.\n"
                "Build the loader as it was, with any random split seeded, or load only the model's weights."
            )
        seed = require_int("seed", state["seed"], -(2**63))
        if in_mid_epoch and cursor.step > (steps := self._plan().steps_in_stretch(seed, cursor)):
            raise ValueError(f"it is {cursor.step} steps into an epoch of {steps}")
        self._tracker.seed.value = seed


def ranks_of(loader: PlannedLoader) -> Ranks:
    """Those of the pass that `rows` is about."""
    return loader._current()[1]


def cursor_of(loader: PlannedLoader) -> Cursor:
    """That of the pass that `rows` is about."""
    return loader._current()[0]


def rows_in_step(loader: PlannedLoader, step: int) -> list[int]:
    """One item of `rows`."""
    (cursor, ranks), epochs = loader._current(), loader._plan()
    assert isinstance(epochs, RowEpochs)
    return epochs.rows(loader._tracker.chosen_seed, cursor, ranks.rank, step)


def count_rows(loader: PlannedLoader) -> int:
    """Those of `rows`. Unlike that, it leaves a sampler's epoch to be drawn later."""
    return loader._count_rows()


def has_left_its_order(loader: PlannedLoader) -> bool:
    """Whether an epoch has been chosen since the last pass, in which the rows come in another order."""
    is_other_epoch = loader._tracker.last_epoch_begun not in (None, cursor_of(loader).epoch)
    return is_other_epoch and bool(loader._settings()["shuffle"])


def has_rows(loader: PlannedLoader) -> bool:
    return isinstance(loader._plan(), RowEpochs)


def samples_before(loader: PlannedLoader, cursor: Cursor) -> int | None:
    """How many samples the last batch before the cursor holds, if there is one."""
    return loader._plan().samples_before(loader._tracker.chosen_seed, cursor, ranks_of(loader).rank)


def samples_in_step(loader: PlannedLoader, step: int) -> int | None:
    """As `samples_before`, for a step of the pass that `rows` is about."""
    return samples_before(loader, loader._current()[0].at(step + 1))


def settled_length(loader: PlannedLoader) -> int:
    """The steps of the epoch that is about to begin. All ranks must ask, since it may depend on their common seed."""
    epochs, last = loader._tracker.epochs, loader._tracker.cursor
    if isinstance(epochs, AnnouncedEpochs) and epochs.position.next is Next.NEXT_EPOCH and not last.running:
        epochs.position.start(last.epoch + 1)  # nobody has chosen the epoch, so the next iteration would begin this one
    ranks, cursor = loader._meet(), Cursor(loader._current()[0].epoch)
    return loader._plan(refresh=True).steps_in_stretch(loader._tracker.chosen_seed, cursor.begun(ranks.world_size))
