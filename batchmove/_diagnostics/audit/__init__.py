"""`audit`: find bad samples before training does.

One empty text or one NaN among a million samples ends a run hours in, with an error that names no sample. `audit`
reads every sample once and lists the bad ones. Some faults show in a sample alone, and `parts.py` finds those. Others
show only beside the rest, as an int64 tensor does among float32 ones. `structures.py` finds those. No sample is
kept, so the dataset may be larger than memory.
"""

import collections
import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core import patterns
from batchmove._core.errors import UsageError, brief, is_scalar_array, require_flag
from batchmove._core.inspect import Place
from batchmove._core.paths import Path, dotted, escape, type_name
from batchmove._core.unmatched import warn_of_each
from batchmove._diagnostics import with_progress
from batchmove._diagnostics.audit.parts import fault_of, kind_of, length_of, parts_of
from batchmove._diagnostics.audit.structures import Structure, Structures, name_of
from batchmove._pickles import lasting, public

_MOST_SHOWN = 20
"""The bad samples, and the paths, that a report prints."""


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
        shown = list(self.bad.items())[:_MOST_SHOWN]
        lines += [f"  {index}: {_first_reasons(reasons)}" for index, reasons in shown]
        if len(self.bad) > _MOST_SHOWN:
            lines.append(f"  ... {len(self.bad) - _MOST_SHOWN:,} more in report.bad")
        if spreads := dict(list(self.lengths.items())[:_MOST_SHOWN]):
            width = max(len("lengths"), 2 + max(map(len, spreads)))
            lines.append("lengths".ljust(width) + "".join(f"{name:>9}" for name in Spread._fields))
            for path, spread in spreads.items():
                lines.append(f"  {path}".ljust(width) + "".join(f"{length:>9,}" for length in spread))
        if len(self.lengths) > _MOST_SHOWN:
            lines.append(f"  ... {len(self.lengths) - _MOST_SHOWN:,} more in report.lengths")
        return "\n".join(lines)


def _first_reasons(reasons: list[str], most: int = 5) -> str:
    return "; ".join(reasons if len(reasons) <= most else [*reasons[:most], f"and {len(reasons) - most:,} more"])


@public
def audit(
    dataset: Any, *, lengths: Mapping[Any, tuple[int | None, int | None]] | None = None, progress: bool = True
) -> Report:
    """Read every sample of a map-style or torchtext dataset, one at a time, and report the bad ones.

    Args:
        dataset: Anything with `__len__` and `__getitem__`. A sample that raises is reported, and the audit goes on.
        lengths: `{pattern: (least, most)}`, both inclusive and either `None`. A length is that of a text, a
            list, or the first axis of a tensor.
        progress: Show a progress bar on standard error.

    Returns:
        A report. `bad` maps each bad index to its reasons, `good` lists the other indices, and `lengths` maps each
        path to its least, median, 99th percentile and most length.

    Raises:
        BatchMoveError: If `dataset` cannot be indexed, or `lengths` does not map patterns to pairs of bounds.

    >>> report = audit([{"text": "fine"}, {"text": ""}, {"text": "good"}], progress=False)
    >>> report.bad, report.good
    ({1: ["'text' is empty"]}, [0, 2])
    """
    if isinstance(dataset, str | bytes):
        raise UsageError("audit takes a dataset, and not a text or the name of a file. Load the samples first.")
    has_rows = hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")
    if not has_rows or isinstance(dataset, torch.utils.data.IterableDataset) or is_scalar_array(dataset):
        raise UsageError(
            f"audit needs a dataset with __len__ and __getitem__, which a {type_name(dataset)} lacks. "
            "For a loader, pass its .dataset."
        )
    auditor = _Auditor(_bounds(lengths))
    indices = range(len(dataset))
    for index in with_progress(indices, "audit", "sample") if require_flag("progress", progress) else indices:
        auditor.read(dataset, index)
    return auditor.report(len(indices))


def _bounds(lengths: Any) -> list[patterns.Pattern]:
    if lengths is None:
        return []
    if not isinstance(lengths, Mapping) or not all(map(_is_pair_of_bounds, lengths.values())):
        raise UsageError(
            f'lengths must map patterns to (least, most), such as {{"text": (1, 512)}}, not {brief(lengths)}.'
        )
    return [patterns.parse("lengths", pattern, tuple(pair)) for pattern, pair in lengths.items()]


def _is_pair_of_bounds(pair: Any) -> bool:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        return False
    given = [bound for bound in pair if bound is not None]
    return all(isinstance(bound, numbers.Real) for bound in given) and given == sorted(given)


class _Auditor:
    """Reads the samples one at a time."""

    def __init__(self, bounds: list[patterns.Pattern]) -> None:
        self._rule = patterns.compile_rule(bounds)
        self._unmatched = dict.fromkeys(bounds)  # a set that keeps its order
        self._bad: dict[int, list[str]] = collections.defaultdict(list)
        self._lengths: dict[Path, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        self._structures = Structures()

    def read(self, dataset: Any, index: int) -> None:
        reasons: list[str] = []
        try:
            structure = self._check(dataset[index], reasons)
        except Exception as error:
            reasons.append(f"raises {type_name(error)}: {escape(str(error)[:300])}")
            structure = frozenset()
        self._structures.add(structure)
        if reasons:
            self._bad[index] = reasons
        if index >= 64 and index.bit_count() == 1:  # each time that the count doubles, so that all the looks are cheap
            self._merge_data_keys()

    def _merge_data_keys(self) -> None:
        self._structures.find_data_keys()
        earlier, self._lengths = self._lengths, collections.defaultdict(collections.Counter)
        for path, lengths in earlier.items():
            self._lengths[self._structures.general(path)].update(lengths)

    def _check(self, sample: Any, reasons: list[str]) -> Structure:
        """Add the sample's own faults to `reasons`, which thus keeps them if a later part raises."""
        kinds = set()
        for place, path_in_any_item in parts_of(sample, self._rule):
            general_path = self._structures.general(path_in_any_item)
            kinds.add((general_path, kind_of(place)))
            if fault := fault_of(place.obj):
                reasons.append(f"{name_of(place.path)} {fault}")
            if (length := length_of(place)) is not None:
                self._lengths[general_path][length] += 1
                for breach in self._breaches(place, length):
                    reasons.append(f"{name_of(place.path)} has length {length}, {breach}")
        return frozenset(kinds)

    def _breaches(self, place: Place, length: int) -> Iterator[str]:
        """How a length is out of bounds. If several patterns match, the first gives the bounds."""
        if place.rule is None or not place.rule.matched:
            return
        for pattern in place.rule.matched:
            self._unmatched.pop(pattern, None)
        least, most = place.rule.matched[0].value
        if least is not None and length < least:
            yield f"below the least of {least}"
        if most is not None and length > most:
            yield f"above the most of {most}"

    def report(self, samples: int) -> Report:
        self._merge_data_keys()
        for index, reasons in self._structures.differences():
            self._bad[index] += reasons
        if self._lengths or len(self._bad) < samples:  # with no readable sample, the patterns are not at fault
            warn_of_each(list(self._unmatched), self._lengths, "any sample")
        good = [index for index in range(samples) if index not in self._bad]
        spreads = {dotted(path) or "sample": _spread_of(lengths) for path, lengths in self._lengths.items()}
        return Report(dict(sorted(self._bad.items())), good, spreads)


def _spread_of(counts: Mapping[int, int]) -> Spread:
    """`counts` says how many samples have each length."""
    lengths = sorted(counts)
    seen = np.cumsum([counts[length] for length in lengths])
    median, p99 = (lengths[int(np.searchsorted(seen, share * seen[-1]))] for share in (0.5, 0.99))
    return Spread(lengths[0], median, p99, lengths[-1])
