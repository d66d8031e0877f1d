"""What `audit` returns."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from batchmove._pickles import lasting


@lasting("Spread")
class Spread(NamedTuple):
    """The lengths found at one path."""

    least: int
    median: int
    p99: int
    most: int


@lasting("AuditReport")
@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `audit` found."""

    bad: dict[int, list[str]]
    """The reasons, by index."""
    good: list[int]
    """The other indices, ready for `torch.utils.data.Subset`."""
    lengths: dict[str, Spread]
    """The spread of lengths, by path."""

    def __repr__(self) -> str:
        lines = [f"{len(self.bad):,} of {len(self.bad) + len(self.good):,} samples are bad"]
        lines += [f"  {index}: {'; '.join(reasons)}" for index, reasons in list(self.bad.items())[:20]]
        if len(self.bad) > 20:
            lines.append(f"  ... {len(self.bad) - 20:,} more in report.bad")
        if self.lengths:
            width = max(len("lengths"), 2 + max(map(len, self.lengths)))
            lines.append(f"{'lengths':<{width}}" + "".join(f"{name:>9}" for name in Spread._fields))
            lines += [f"{'  ' + path:<{width}}" + "".join(f"{n:>9,}" for n in s) for path, s in self.lengths.items()]
        return "\n".join(lines)


def spread_of(counts: Mapping[int, int]) -> Spread:
    """`counts` says how many samples have each length."""
    lengths = sorted(counts)
    seen = np.cumsum([counts[length] for length in lengths])
    median, p99 = (lengths[int(np.searchsorted(seen, share * seen[-1]))] for share in (0.5, 0.99))
    return Spread(lengths[0], median, p99, lengths[-1])
