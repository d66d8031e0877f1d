"""`RowEpochs`: deal each epoch's batches of dataset rows out to the ranks, also after the world size has changed.

A state does not list the rows that were used. It says only how many steps were taken at each world size, and each such
run of steps is a *stretch*. So the epoch is dealt again as it was for each stretch, and what is left goes to the
present ranks. A subclass says which rows form the batches.
"""

import abc
import math
from typing import Any

from batchmove._epochs import plan
from batchmove._epochs.plan import Rows
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks

DEALING = 17
"""The random stream for dealing. A subclass may use those below it. It is part of the stored state's format."""


def list_rows(rows: Any, most: int = 256) -> str:
    rows = list(rows)
    more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    return f"row{'s' * (len(rows) != 1)} {', '.join(map(str, rows[:most]))}{more}"


class RowEpochs(abc.ABC):
    def __init__(self, *, shuffles: bool, drop_last: bool, has_budget: bool) -> None:
        self._shuffles, self._drop_last, self._has_budget = shuffles, drop_last, has_budget
        self._last_share: tuple[Any, list[Rows], int] = (None, [], 0)

    @abc.abstractmethod
    def steps(self, world_size: int) -> int:
        """The steps in a whole epoch."""

    @abc.abstractmethod
    def _epoch(self, seed: int, epoch: int, world_size: int) -> list[Rows]:
        """All ranks' batches. Unless some may be dropped, there are at most `steps * world_size`."""

    @property
    @abc.abstractmethod
    def _lengths(self) -> Rows | None:
        """The length of each row."""

    def _steps_in(self, seed: int, epoch: int, world_size: int) -> int:
        """For a subclass whose epochs differ in length."""
        return self.steps(world_size)

    def _steps(self, batches: int, world_size: int) -> int:
        return batches // world_size if self._drop_last else math.ceil(batches / world_size)

    def _deal(self, seed: int, cursor: Cursor, world_size: int) -> plan.Deal:
        """Replay each earlier stretch of the epoch, and deal out what they left."""
        stretches, lengths = [*cursor.earlier, (world_size, 0)], self._lengths
        batches = self._epoch(seed, cursor.epoch, stretches[0][0])
        for index, (size, done) in enumerate(stretches):
            steps = self._steps(len(batches), size) if index else self._steps_in(seed, cursor.epoch, size)
            if done > steps:
                raise ValueError(f"it is {done} steps into a stretch of {steps}")
            if len(batches) > steps * size and self._has_budget and lengths is not None:
                batches = plan.keep_fullest(batches, steps * size, lengths)
            rng = plan.generator(seed, cursor.epoch, DEALING, index) if self._shuffles else None
            deal = plan.deal(batches[: steps * size], size, steps, lengths, rng)
            if done:
                batches = deal.rest(done)
        return deal

    def steps_in_stretch(self, seed: int, cursor: Cursor) -> int:
        """The steps that the epoch has at the cursor's world size, after its earlier stretches."""
        size = cursor.world_size
        if cursor.earlier:
            return len(self._deal(seed, cursor, size).share(0))
        return self._steps_in(seed, cursor.epoch, size)

    def share(self, seed: int, cursor: Cursor, rank: int) -> list[Rows]:
        """The rows of each of this rank's steps."""
        key = seed, cursor.epoch, tuple(cursor.earlier), cursor.world_size, rank
        if key != self._last_share[0]:
            deal = self._deal(seed, cursor, cursor.world_size)
            self._last_share = key, deal.share(rank), deal.repeats
        return self._last_share[1]

    def open(self, seed: int, cursor: Cursor, ranks: Ranks) -> list[Rows]:
        """As `share`, for a pass that is about to read them."""
        share, repeats = self.share(seed, cursor, ranks.rank), self._last_share[2]
        own_batches = len(share) * ranks.world_size - repeats
        cursor.own_steps = len(range(ranks.rank, own_batches, ranks.world_size))
        cursor.steps = len(share)
        return share

    def samples_before(self, seed: int, cursor: Cursor, rank: int) -> int | None:
        share, step = self.share(seed, cursor, rank), cursor.step - 1
        return len(cursor.loaded.get(step, share[step])) if 0 <= step < len(share) else None

    def rows(self, seed: int, cursor: Cursor, rank: int, step: int) -> list[int]:
        """Those that a step's batch holds, or will hold, in its order."""
        if step in cursor.loaded:
            return list(cursor.loaded[step])
        return self.in_batch_order(self.share(seed, cursor, rank)[step]).tolist()  # type: ignore[no-any-return]

    def in_batch_order(self, rows: Rows) -> Rows:
        return rows

    def describe(self, seed: int, cursor: Cursor, rank: int) -> str:
        return f"dataset {list_rows(self.rows(seed, cursor, rank, cursor.step - 1))}"
