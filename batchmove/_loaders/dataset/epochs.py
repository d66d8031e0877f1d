"""Which rows of a map-style dataset form each batch of an epoch."""

import bisect
import functools
import itertools
import math

import numpy as np

from batchmove._core.errors import warn
from batchmove._loaders import plan
from batchmove._loaders.plan import Rows
from batchmove._loaders.row_epochs import RowEpochs, list_rows

# These are part of the stored state's format, since they decide the order.
_BUCKET = 1.03
"""A shuffled epoch mixes the rows whose lengths are within this factor, which costs at most 3% of padding."""
_MOST_PADDING = 0.1
_MOST_PADDING_IN_A_SHORTENED_BATCH = 0.06
_FEW_BATCHES = 10
"""With fewer, more steps would cost more than the padding that they save."""


class DatasetEpochs(RowEpochs):
    """With lengths, the rows are sorted with the longest first and then cut, and it is the batches that are shuffled.

    The cuts depend on the lengths alone, so every epoch has the same number of batches.
    """

    def __init__(
        self,
        size: int,
        lengths: Rows | None,
        *,
        batch_size: int | None,
        max_tokens: int | None,
        shuffle: bool,
        drop_last: bool,
    ) -> None:
        super().__init__(shuffles=shuffle, drop_last=drop_last, has_budget=max_tokens is not None)
        self.size, self._row_lengths = size, lengths
        self._most_rows, self._max_tokens = batch_size or max(1, size), max_tokens

    @property
    def _lengths(self) -> Rows | None:
        return self._row_lengths

    @functools.cached_property
    def _buckets(self) -> tuple[Rows, Rows]:
        """Each row's bucket, where 0 holds the longest rows; and the longest length in each bucket."""
        assert self._row_lengths is not None
        distinct, index = np.unique(-self._row_lengths, return_inverse=True)
        distinct = -distinct
        grades = np.floor(np.log(distinct + 0.5) / math.log(_BUCKET)) if self._shuffles else distinct
        _, firsts, bucket_of = np.unique(-grades, return_index=True, return_inverse=True)
        # NumPy sorts 16-bit keys in linear time.
        return bucket_of.astype(np.min_scalar_type(len(firsts)))[index], distinct[firsts]

    @functools.cached_property
    def _cuts(self) -> list[int]:
        """Where the sorted rows are cut to fit `max_tokens`."""
        assert self._row_lengths is not None and self._max_tokens is not None
        buckets, longest = self._buckets
        widths = np.repeat(longest, np.bincount(buckets))
        self._warn_of_long_rows(self._row_lengths, self._max_tokens)
        cuts = self._cut(widths, self._max_tokens, None)
        padded = np.diff(cuts) @ widths[cuts[:-1]]
        if len(cuts) > _FEW_BATCHES and self._row_lengths.sum() <= (1 - _MOST_PADDING) * padded:
            return self._cut(widths, self._max_tokens, np.concatenate([[0], np.cumsum(widths)]))
        return cuts

    def _cut(self, widths: Rows, max_tokens: int, tokens_before: Rows | None) -> list[int]:
        """Fill each batch. With `tokens_before` (each row), stop short where the next rows are much shorter."""
        cuts = [0]
        while (start := cuts[-1]) < self.size:
            width = int(widths[start])
            rows = max(1, min(max_tokens // max(1, width), self._most_rows, self.size - start))
            if tokens_before is not None:
                too_padded = functools.partial(_is_too_padded, tokens_before[start:], width)
                rows = bisect.bisect_left(range(1, rows + 1), True, key=too_padded)
            cuts.append(start + rows)
        return cuts

    @staticmethod
    def _warn_of_long_rows(lengths: Rows, max_tokens: int) -> None:
        if len(rows := np.flatnonzero(lengths > max_tokens)):
            warn(
                f"max_tokens is {max_tokens}, but the length is up to {lengths.max()} in the dataset's "
                f"{list_rows(rows.tolist(), 20)}. Each such row gets a batch of its own, which is over the budget. "
                "Truncate or remove them, or raise max_tokens."
            )

    def steps(self, world_size: int) -> int:
        batches = len(self._cuts) - 1 if self._has_budget else self._steps(self.size, self._most_rows)
        return self._steps(batches, world_size)

    def _epoch(self, seed: int, epoch: int, world_size: int) -> list[Rows]:
        rng = plan.generator(seed, epoch, 0)
        rows = rng.permutation(self.size) if self._shuffles else np.arange(self.size)
        if self._drop_last and not self._has_budget:
            # Before sorting, or it would always be the longest rows that are dropped.
            rows = rows[: self.steps(world_size) * world_size * self._most_rows]
        if self._row_lengths is None:
            return plan.make_batches(rows, self._most_rows, None, None)
        rows = rows[np.argsort(self._buckets[0][rows], kind="stable")]
        # The short batch takes the longest rows, whose lengths differ most.
        cuts = self._cuts if self._has_budget else [0, *reversed(range(len(rows), 0, -self._most_rows))]
        batches = [rows[start:stop] for start, stop in itertools.pairwise(cuts)]
        return [batches[index] for index in rng.permutation(len(batches)).tolist()] if self._shuffles else batches


def _is_too_padded(tokens_before: Rows, width: int, rows: int) -> bool:
    return bool(tokens_before[rows] - tokens_before[0] < (1 - _MOST_PADDING_IN_A_SHORTENED_BATCH) * rows * width)
