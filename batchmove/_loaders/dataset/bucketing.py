"""Sort rows into buckets by length, and cut them into batches with little padding.

Everything here depends on the lengths alone, and is part of the stored state's format, since it decides the order.
"""

import bisect
import itertools
import math
from typing import NamedTuple

import numpy as np

from batchmove._epochs import plan
from batchmove._epochs.plan import Rows

Cuts = list[int]
"""Where each batch starts among the sorted rows, and where the last one ends."""

MOST_PADDING = 0.1
_MOST_PADDING_IN_A_SHORTENED_BATCH = 0.06
_HEAD = 500
"""Only so many of the first batches are cut again. All later ones add at most 1/500 to the padding."""


class Limits(NamedTuple):
    rows: int
    tokens: int | None


class Buckets:
    """Bucket 0 holds the longest rows. Lengths in one bucket are within `factor`, or equal if that is `None`."""

    def __init__(self, lengths: Rows, factor: float | None) -> None:
        distinct, index = np.unique(-lengths, return_inverse=True)
        distinct = -distinct
        grades = distinct if factor is None else np.floor(np.log(distinct + 0.5) / math.log(factor))
        _, firsts, bucket_of = np.unique(-grades, return_index=True, return_inverse=True)
        # NumPy sorts 16-bit keys in linear time.
        self._of_row = bucket_of.astype(np.min_scalar_type(len(firsts)))[index]
        self._longest, self._sizes = distinct[firsts], np.bincount(self._of_row)
        self._tokens = lengths.sum(dtype=np.float64)

    def sort(self, rows: Rows) -> Rows:
        return rows[np.argsort(self._of_row[rows], kind="stable")]

    def widths(self) -> Rows:
        """For each place among the sorted rows, the longest row that may be there."""
        return np.repeat(self._longest, self._sizes)

    def padding(self, cuts: Cuts) -> float:
        """The most that an epoch can have, as a share of its padded size."""
        padded = np.diff(cuts).astype(np.float64) @ self.widths()[cuts[:-1]]
        return float(1 - self._tokens / padded) if padded else 0.0


def full(widths: Rows, limits: Limits) -> Cuts:
    if limits.tokens is None:
        # The short batch takes the longest rows, whose lengths differ most.
        return [0, *reversed(range(len(widths), 0, -limits.rows))]
    cuts = [0]
    while (start := cuts[-1]) < len(widths):
        cuts.append(start + _room(widths, start, limits))
    return cuts


def shortened(widths: Rows, limits: Limits, share: float = _MOST_PADDING_IN_A_SHORTENED_BATCH, waste: int = 0) -> Cuts:
    """A batch ends before its padding is more than `share` of it, plus `waste` tokens."""
    cuts, tokens_before = [0], np.concatenate([[0], np.cumsum(widths)])

    def is_too_padded(stop: int) -> bool:
        start = cuts[-1]
        padded = (stop - start) * widths.item(start)
        return bool(padded - tokens_before.item(stop) + tokens_before.item(start) > share * padded + waste)

    while (start := cuts[-1]) < len(widths):
        stops = range(start + 1, start + _room(widths, start, limits) + 1)
        cuts.append(start + bisect.bisect_left(stops, True, key=is_too_padded))
    return cuts


def _room(widths: Rows, start: int, limits: Limits) -> int:
    within_budget = limits.rows if limits.tokens is None else limits.tokens // max(1, widths.item(start))
    return max(1, min(within_budget, limits.rows, len(widths) - start))


def split_evenly(widths: Rows, cuts: Cuts, count: int) -> Cuts:
    """Make `count` batches by splitting the largest."""
    batches = plan.split_largest([widths[start:stop] for start, stop in itertools.pairwise(cuts)], count)
    return [0, *itertools.accumulate(map(len, batches))]


def split_tightly(widths: Rows, cuts: Cuts, count: int, limits: Limits) -> Cuts:
    """Make `count` batches that waste about as many tokens each, which is close to the least padding in all."""
    head, tail = widths[: cuts[:_HEAD][-1]], cuts[_HEAD:]

    def fits(waste: int) -> bool:
        return len(shortened(head, limits, 0, waste)) - 1 + len(tail) <= count

    least = bisect.bisect_left(range(min(limits.rows, len(head)) * head.item(0)), True, key=fits)
    return split_evenly(widths, shortened(head, limits, 0, least) + tail, count)
