"""One rank's steps over a source, evened out with those of the other ranks.

A rank whose batches run out first would leave the others waiting in their next collective. So it takes *fillers*:
its own batches again, from the start. With `uneven="drop"`, all ranks stop there instead.
"""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol, Self

from batchmove._core.errors import warn
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._loaders.base import END
from batchmove._loaders.stream.one_pass import Failure
from batchmove._spawn import pickled

_TALK_EVERY = 16
"""And at each of the first so many steps. It costs several times what asking does."""


class RanksBatches(Protocol):
    """The source as one rank sees it."""

    def draw(self) -> Any:
        """This rank's next batch, or a `Failure`, or `END`."""

    def fillers(self) -> Iterator[Any]:
        """It has no end, unless the rank has no batch at all."""

    def batches_in_step(self) -> int:
        """Of a source that is dealt out: how many ranks have a batch in this step. It reads the later ranks' too."""


class Steps:
    """Each rank ends when its own batches do. It can be asked for more after an error."""

    def __init__(self, share: RanksBatches, cursor: Cursor, ranks: Ranks, pads: bool) -> None:
        self._share, self._cursor, self._ranks, self._pads = share, cursor, ranks, pads
        self._fillers = share.fillers()
        self._has_lost_a_step = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = self._step()
        if batch is END:
            raise StopIteration
        return batch

    def go_on(self) -> None:
        """The loop has caught an error."""
        if self._has_lost_a_step:
            self._cursor.skip()
        self._has_lost_a_step = False

    def _step(self) -> Any:
        drawn = self._share.draw()
        if isinstance(drawn, Failure):
            self._raise(drawn)
        return drawn

    def _raise(self, failure: Failure) -> NoReturn:
        self._has_lost_a_step = failure.used_a_batch
        raise failure.take_error()

    def _note_end(self) -> None:
        if self._cursor.own_steps is None:
            self._cursor.own_steps = self._cursor.step


class CountedSteps(Steps):
    """For a source that is dealt out and has a length, from which every rank knows the number of steps."""

    def _step(self) -> Any:
        if self._cursor.finished:
            return END
        if (batch := super()._step()) is not END:
            return batch
        self._note_end()
        return next(self._fillers, END)


class ReadSteps(Steps):
    """For a source that is dealt out among ranks that cannot talk. Each sees for itself who gets a batch."""

    def _step(self) -> Any:
        batch = super()._step()
        if self._pads and batch is not END:
            return batch
        having = self._share.batches_in_step()
        if having in (0, self._ranks.world_size):
            return batch
        if not self._pads:
            warn_of_early_end(self._ranks.world_size - having, self._ranks)
            return END
        self._note_end()
        return next(self._fillers, END)


class AskedSteps(Steps):
    """The ranks ask each other before each step whether they have a batch.

    Args:
        talk: All ranks call it with the number of steps so far: when a source has ended, and every few steps.
    """

    def __init__(
        self, share: RanksBatches, cursor: Cursor, ranks: Ranks, pads: bool, talk: Callable[[int], None]
    ) -> None:
        super().__init__(share, cursor, ranks, pads)
        self._talk, self._having = talk, ranks.world_size
        self._held: list[Any] = []  # a batch whose step another rank's error may put off
        self._borrowed: bytes | None = None
        self._fills_in = False  # for a batch of its own that raised

    def go_on(self) -> None:
        """The others still have their batches for this step, so this rank takes a filler in place of its own."""
        self._fills_in, self._has_lost_a_step = self._fills_in or self._has_lost_a_step, False

    def _step(self) -> Any:
        if not self._held:
            self._held = [_or_failure(self._next_filler if self._fills_in else self._share.draw)]
        having = self._count_batches(self._held[0])
        batch, self._fills_in = self._held.pop(), False
        steps = self._cursor.step + bool(having)
        is_due = steps < _TALK_EVERY or steps % _TALK_EVERY == 0 or steps == self._cursor.steps
        if is_due or having != self._having:
            self._having = having
            self._talk(steps)
        if having in (0, self._ranks.world_size):
            return batch
        if not self._pads:
            warn_of_early_end(self._ranks.world_size - having, self._ranks)
            return END
        self._held = [batch]
        if batch is END:
            self._note_end()
            batch = _or_failure(self._next_filler)
        having, self._held = self._count_batches(batch), []
        return batch if having == self._ranks.world_size else self._lend_or_borrow(batch)

    def _count_batches(self, mine: Any) -> int:
        """How many ranks have a batch. If one has failed, all raise: alone, it would leave the others waiting."""
        has_failed = isinstance(mine, Failure)
        having, failed = self._ranks.tally(mine is not END, has_failed)
        if has_failed:
            self._held, self._has_lost_a_step, mine.was_raised = [], mine.used_a_batch, True
        if failed:
            self._ranks.share_failure(mine.error if has_failed else None)
        return having

    def _next_filler(self) -> Any:
        return next(self._fillers, END) if self._borrowed is None else pickle.loads(self._borrowed)

    def _lend_or_borrow(self, batch: Any) -> Any:
        """A rank with no batch at all has nothing to repeat, so the first rank that has one sends it a copy."""
        lender = self._ranks.exchange(batch is not END).index(True)
        what = "a batch for a rank that has none"
        parcel = self._ranks.together(lambda: pickled(batch, what) if self._ranks.rank == lender else b"")[lender]
        if batch is not END:
            return batch
        self._borrowed = parcel
        return pickle.loads(parcel)


def _or_failure(draw: Callable[[], Any]) -> Any:
    try:
        return draw()
    except Exception as error:
        return Failure(error, used_a_batch=False)


def warn_of_early_end(lacking: int, ranks: Ranks) -> None:
    warn(
        f'{lacking} of {ranks.world_size} ranks run out of batches first, so as uneven="drop" asks, the others\' '
        "remaining batches are dropped from this epoch. Leave uneven out to use them all."
    )
