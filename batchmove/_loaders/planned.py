"""`PlannedEngine`: for loaders that know all their data, and so can plan each epoch from a seed."""

import abc
import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any, Protocol

from batchmove._core.errors import BatchMoveError, UsageError, require_int
from batchmove._epochs.fingerprint import differences, digest, is_digest
from batchmove._epochs.in_step import InStep
from batchmove._epochs.positions import Cursor, Next
from batchmove._epochs.ranks import ALONE, Ranks
from batchmove._epochs.row_epochs import RowEpochs
from batchmove._loaders.engine import LoaderEngine
from batchmove._pickles import lasting


@lasting("OtherSplit")
class OtherSplit(BatchMoveError):
    """A state is from data of the same size but other content, as when an unseeded split has been made again."""


class Plan(Protocol):
    def steps(self, world_size: int) -> int: ...

    def steps_in_stretch(self, seed: int, cursor: Cursor) -> int: ...

    def describe(self, seed: int, cursor: Cursor, rank: int) -> str: ...


@dataclasses.dataclass(eq=False, repr=False)
class PlannedEngine(LoaderEngine):
    shard: bool
    drop_last: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._compared_with: Ranks | None = None
        self._last_ranks: Ranks | None = None
        self._in_step: InStep | None = None

    @abc.abstractmethod
    def plan(self, refresh: bool = False) -> Plan:
        """With `refresh`, data that may change between epochs is read again."""

    @abc.abstractmethod
    def data(self, for_ranks: bool = False) -> dict[str, Any]:
        """Sizes and digests that tell this data from other data: that of a saved state, or of another rank."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Whatever else decides which rows form a batch."""

    def epoch_digest(self, cursor: Cursor) -> str:
        """For a loader whose batches depend on more than `data` and the seed: a digest that the ranks compare."""
        return ""

    def check_in_step(self, cursor: Cursor) -> None:
        position = self.epochs.position
        if self._in_step is not None and self._last_ranks == self._compared_with and cursor is position.cursor:
            contents = digest([self.chosen_seed, self.data(), self.epoch_digest(cursor)])
            # Without shuffling, every epoch has the same batches.
            place = cursor if self.settings()["shuffle"] else dataclasses.replace(cursor, epoch=0)
            self._in_step.check(cursor, position.choices, place.describe_start(), contents)

    def find_ranks(self, quiet: bool = True) -> Ranks:
        return super().find_ranks(quiet) if self.shard else ALONE

    def length(self) -> int:
        return self.plan(refresh=True).steps(self.find_ranks().world_size)

    def meet(self) -> Ranks:
        self._last_ranks = ranks = self.find_ranks(quiet=False)
        if ranks.connected and ranks != self._compared_with:
            self._compare(ranks)
        else:
            self.plan(refresh=True)
        return ranks

    def _compare(self, ranks: Ranks) -> None:
        """Stop every rank, and not just some, if they would not plan the same epoch."""

        def summary() -> tuple[int, str, dict[str, Any]]:
            self.plan(refresh=True)
            given_seed = {"seed": self.chosen_seed} if self.seed_is_given else {}
            return self.chosen_seed, uuid.uuid4().hex, self.data(for_ranks=True) | self.settings() | given_seed

        seeds, names, summaries = zip(*ranks.together(summary), strict=True)
        for rank, theirs in enumerate(summaries):
            if found := differences(summaries[0], theirs):
                raise BatchMoveError(
                    f"rank {rank} (there) differs from rank 0 (here) in {', '.join(found)}.\nEvery rank must build "
                    "the same dataset: seed any random split, or build it before the processes start. "
                    "If each rank has data of its own, use IterableLoader."
                )
        self.seed, self._compared_with = seeds[0], ranks  # ranks often seed everything else apart
        self._in_step = InStep(ranks, names[0])

    def current(self) -> tuple[Cursor, Ranks]:
        """The pass that is running or ran last, with its ranks. If one has been chosen since, then that one."""
        position = self.epochs.position
        cursor = position.cursor
        if position.next is Next.NEXT_EPOCH and self._last_ranks and self._last_ranks.world_size == cursor.world_size:
            return cursor, self._last_ranks  # a trainer that placed the loader may be gone by now
        if position.next is Next.THE_REST_OR_NEXT_EPOCH and cursor.finished:
            cursor = Cursor(cursor.epoch + 1)
        ranks = self.find_ranks()
        return cursor.begun(ranks.world_size), ranks

    @property
    def has_rows(self) -> bool:
        return isinstance(self.plan(), RowEpochs)

    def rows(self) -> list[list[int]]:
        cursor, ranks = self.current()
        epochs = self.plan(refresh=cursor is not self.epochs.position.cursor)
        if not isinstance(epochs, RowEpochs):
            raise UsageError("this loader's batches are windows on one long text, so they have no dataset rows.")
        return [epochs.in_batch_order(rows).tolist() for rows in epochs.share(self.chosen_seed, cursor, ranks.rank)]

    def describe(self, cursor: Cursor) -> str:
        return self.plan().describe(self.chosen_seed, cursor, self.current()[1].rank)

    def steps_left(self, cursor: Cursor) -> int:
        cursor = cursor.begun(self.find_ranks().world_size)
        return 0 if cursor.finished else self.plan().steps_in_stretch(self.chosen_seed, cursor) - cursor.step

    def identity(self, cursor: Cursor) -> dict[str, Any]:
        return {"seed": self.chosen_seed, "data": dict(self.data()), "settings": self.settings()}

    def adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        in_mid_epoch = not cursor.finished and (cursor.step or cursor.earlier)
        found = differences(self.data(), dict(state["data"]))
        found += differences(self.settings(), dict(state["settings"])) if in_mid_epoch else []
        if found:
            is_other_split = all(is_digest(self.data().get(name)) for name in found)
            raise (OtherSplit if is_other_split else BatchMoveError)(
                f"cannot load this state: the loader that saved it (there) differs in {', '.join(found)}.\n"
                "Build the loader as it was, with any random split seeded, or load only the model's weights."
            )
        seed = require_int("seed", state["seed"], -(2**63))
        if in_mid_epoch and cursor.step > (steps := self.plan().steps_in_stretch(seed, cursor)):
            raise ValueError(f"it is {cursor.step} steps into an epoch of {steps}")
        self.seed = seed
