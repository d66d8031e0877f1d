"""Give every rank the same number of steps when one's batches run out first, as `uneven` says."""

import itertools
from collections.abc import Iterator
from typing import Any

from batchmove._core.errors import BatchMoveError, warn
from batchmove._loaders.engine import END
from batchmove._loaders.ranks import Ranks


def by_asking(mine: Iterator[Any], spare: Iterator[Any] | None, ranks: Ranks) -> Iterator[Any]:
    """Ask the other ranks before each step whether they have a batch. With `spare` batches, pad; without, drop."""
    while True:
        held, is_own, error = _draw(mine, spare)
        having, lacking, failed = ranks.tally(is_own, not held, error is not None)
        if failed:
            # All at the same draw. A rank that stopped alone would meet the others' next tally with its gradients.
            ranks.share_failure(error)
        if not having:
            return
        if lacking and spare is not None:
            raise BatchMoveError(
                f'uneven="pad" has nothing to repeat: {lacking} rank(s) have no batch at all. Use fewer ranks.'
            )
        if lacking:
            warn_of_early_end(lacking, ranks)
            return
        yield held.pop()


def _draw(mine: Iterator[Any], spare: Iterator[Any] | None) -> tuple[list[Any], bool, Exception | None]:
    try:
        if (batch := next(mine, END)) is not END:
            return [batch], True, None
        return list(itertools.islice(spare or (), 1)), False, None
    except Exception as error:
        return [], False, error


def by_reading(everyones: Iterator[Any], spare: Iterator[Any] | None, ranks: Ranks) -> Iterator[Any]:
    """With no way to ask, read each round to its end to see whether every rank gets a batch."""
    while dealt := list(itertools.islice(everyones, ranks.world_size)):
        if len(dealt) < ranks.world_size and spare is None:
            warn_dropped(
                f"the source does not divide among {ranks.world_size} ranks, so its last {len(dealt)} batch(es)"
            )
            return
        yield next(spare) if spare is not None and ranks.rank >= len(dealt) else dealt[ranks.rank]


def warn_of_early_end(lacking: int, ranks: Ranks) -> None:
    warn_dropped(f"{lacking} of {ranks.world_size} ranks run out of batches first, so the others' remaining batches")


def warn_dropped(what: str) -> None:
    warn(f'{what} are dropped from this epoch. Pass uneven="pad" to repeat batches instead, or "allow" for evaluation.')
