"""Which rows of a map-style dataset form each batch of an epoch."""

import functools
import itertools

import numpy as np

from batchmove._epochs import plan
from batchmove._epochs.plan import Rows
from batchmove._epochs.row_epochs import RowEpochs
from batchmove._loaders.dataset import bucketing
from batchmove._loaders.dataset.bucketing import MOST_PADDING, Buckets, Cuts, Limits

# These are part of the stored state's format, since they decide the order.
_MIXING, _LESS_MIXING = 1.03, (1.01, 1.001)
"""A shuffled epoch mixes the rows whose lengths are within this factor, which costs at most 3% of padding."""
_FEW_BATCHES = 10
"""With fewer, more steps would cost more than the padding that they save."""


class DatasetEpochs(RowEpochs):
    """With lengths, the rows are sorted with the longest first and then cut, and it is the batches that are shuffled.

    The cuts depend on the lengths and the world size alone, so every epoch has the same number of batches.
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
        self._limits = Limits(batch_size or max(1, size), max_tokens)
        self._layouts: dict[int, tuple[Buckets, Cuts]] = {}

    @property
    def _lengths(self) -> Rows | None:
        return self._row_lengths

    @functools.cached_property
    def _buckets(self) -> Buckets:
        assert self._row_lengths is not None
        return Buckets(self._row_lengths, _MIXING if self._shuffles else None)

    @functools.cached_property
    def _full_cuts(self) -> Cuts:
        return bucketing.full(self._buckets.widths(), self._limits)

    @functools.cached_property
    def _cuts(self) -> Cuts:
        """Those that decide the number of steps. Only under a token budget is a step added to save padding."""
        cuts = self._full_cuts
        if self._has_budget and len(cuts) > _FEW_BATCHES and self._buckets.padding(cuts) >= MOST_PADDING:
            return bucketing.shortened(self._buckets.widths(), self._limits)
        return cuts

    @property
    def fewest_batches(self) -> int:
        """With fewer than these, a batch would be over a limit."""
        return len(self._full_cuts) - 1 if self._has_budget else self._steps(self.size, self._limits.rows)

    def _layout(self, count: int) -> tuple[Buckets, Cuts]:
        """Rows are mixed less than usual only if that brings the padding within bounds."""
        assert self._row_lengths is not None
        usual = self._cuts_into(count, self._buckets)
        if self._shuffles and 0 <= self._buckets.padding(usual) - MOST_PADDING < _MIXING - 1:
            for buckets in (Buckets(self._row_lengths, factor) for factor in _LESS_MIXING):
                if buckets.padding(cuts := self._cuts_into(count, buckets)) < MOST_PADDING:
                    return buckets, cuts
        return self._buckets, usual

    def _cuts_into(self, count: int, buckets: Buckets) -> Cuts:
        """The batches are of even size, unless that pads too much."""
        if self._drop_last:
            return self._cuts if self._has_budget else [*range(0, self.size, self._limits.rows), self.size]
        cuts = self._cuts if len(self._cuts) - 1 <= count else self._full_cuts
        even = bucketing.split_evenly(widths := buckets.widths(), cuts, count)
        if buckets.padding(even) < MOST_PADDING:
            return even
        return min(even, bucketing.split_tightly(widths, cuts, count, self._limits), key=buckets.padding)

    def steps(self, world_size: int) -> int:
        batches = len(self._cuts) - 1 if self._has_budget else self._steps(self.size, self._limits.rows)
        return self._steps(batches, world_size)

    def _epoch(self, seed: int, epoch: int, world_size: int) -> list[Rows]:
        return self.batches(plan.generator(seed, epoch, 0), self.steps(world_size) * world_size)

    def rows_in(self, seed: int, epoch: int) -> Rows:
        """Each row that the epoch may hold, once."""
        return np.arange(self.size)

    def batches(self, rng: np.random.Generator, count: int) -> list[Rows]:
        """All ranks' batches, for an epoch that has room for `count`."""
        rows = rng.permutation(self.size) if self._shuffles else np.arange(self.size)
        if self._drop_last and not self._has_budget:
            # Before sorting, or it would always be the longest rows that are dropped.
            rows = rows[: count * self._limits.rows]
        if self._row_lengths is None:
            return plan.make_batches(rows, self._limits.rows, None, None)
        if count not in self._layouts:
            self._layouts[count] = self._layout(count)
        buckets, cuts = self._layouts[count]
        rows = buckets.sort(rows)
        batches = [rows[start:stop] for start, stop in itertools.pairwise(cuts) if start < len(rows)]
        return [batches[index] for index in rng.permutation(len(batches)).tolist()] if self._shuffles else batches
