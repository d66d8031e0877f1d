"""`audit`: find bad samples before training does.

One empty text or one NaN among a million samples ends a run hours in, with an error that names no sample. `audit`
reads every sample once and lists the bad ones. Some faults show in a sample alone, and `parts.py` finds those. Others
show only beside the rest, as an int64 tensor does among float32 ones. For those, each sample's structure is noted, and
compared with the majority's at the end. No sample is kept, so the dataset may be larger than memory.
"""

import array
import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core import patterns
from batchmove._core.errors import UsageError, warn
from batchmove._core.inspect import Place
from batchmove._core.paths import Path, dotted, escape, show, type_name
from batchmove._core.unmatched import unmatched_message
from batchmove._diagnostics import with_progress
from batchmove._diagnostics.audit.parts import EMPTY, fault_of, kind_of, length_of, parts_of
from batchmove._pickles import lasting, public

Structure = frozenset[tuple[Path, str]]
"""The kind at each path of one sample. All the items of a list are under one path, which ends in "*"."""

_UNREADABLE = -1
"""In place of the number of a structure, for a sample that raises."""
_MOST_SHOWN = 20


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
        lines += [f"  {index}: {'; '.join(reasons)}" for index, reasons in shown]
        if len(self.bad) > _MOST_SHOWN:
            lines.append(f"  ... {len(self.bad) - _MOST_SHOWN:,} more in report.bad")
        if self.lengths:
            width = max(len("lengths"), 2 + max(map(len, self.lengths)))
            lines.append("lengths".ljust(width) + "".join(f"{name:>9}" for name in Spread._fields))
            for path, spread in self.lengths.items():
                lines.append(f"  {path}".ljust(width) + "".join(f"{length:>9,}" for length in spread))
        return "\n".join(lines)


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
    has_rows = hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")
    if not has_rows or isinstance(dataset, torch.utils.data.IterableDataset):
        raise UsageError(
            f"audit needs a dataset with __len__ and __getitem__, which a {type_name(dataset)} lacks. "
            "For a loader, pass its .dataset."
        )
    auditor = _Auditor(_bounds(lengths))
    indices = range(len(dataset))
    for index in with_progress(indices, "audit", "sample") if progress else indices:
        auditor.read(dataset, index)
    return auditor.report()


def _bounds(lengths: Any) -> list[patterns.Pattern]:
    if lengths is None:
        return []
    if not isinstance(lengths, Mapping) or not all(map(_is_pair_of_bounds, lengths.values())):
        raise UsageError(f'lengths must map patterns to (least, most), such as {{"text": (1, 512)}}, not {lengths!r}.')
    return [patterns.parse("lengths", pattern, tuple(pair)) for pattern, pair in lengths.items()]


def _is_pair_of_bounds(pair: Any) -> bool:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        return False
    given = [bound for bound in pair if bound is not None]
    return all(isinstance(bound, int | float) for bound in given) and given == sorted(given)


def _name_of(path: Path) -> str:
    return show(path) if path else "the sample"


class _Auditor:
    """Reads the samples one at a time. Few structures differ, so they are numbered, and a sample costs one number."""

    def __init__(self, bounds: list[patterns.Pattern]) -> None:
        self._rule = patterns.compile_rule(bounds)
        self._unmatched = dict.fromkeys(bounds)  # a set that keeps its order
        self._bad: dict[int, list[str]] = collections.defaultdict(list)
        self._lengths: dict[Path, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        self._numbers: dict[Structure, int] = {}
        self._structure_of = array.array("l")  # for each sample, the number of its structure

    def read(self, dataset: Any, index: int) -> None:
        reasons: list[str] = []
        try:
            structure = self._check(dataset[index], reasons)
            number = self._numbers.setdefault(structure, len(self._numbers))
        except Exception as error:
            reasons.append(f"raises {type_name(error)}: {escape(str(error)[:300])}")
            number = _UNREADABLE
        self._structure_of.append(number)
        if reasons:
            self._bad[index] = reasons

    def _check(self, sample: Any, reasons: list[str]) -> Structure:
        """Add the sample's own faults to `reasons`, which thus keeps them if a later part raises."""
        kinds: dict[Path, set[str]] = collections.defaultdict(set)
        for place, general_path in parts_of(sample, self._rule):
            kinds[general_path].add(kind_of(place))
            if fault := fault_of(place.obj):
                reasons.append(f"{_name_of(place.path)} {fault}")
            if (length := length_of(place)) is not None:
                self._lengths[general_path][length] += 1
                for breach in self._breaches(place, length):
                    reasons.append(f"{_name_of(place.path)} has length {length}, {breach}")
        return frozenset((path, " or ".join(sorted(found - {EMPTY})) or EMPTY) for path, found in kinds.items())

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

    def report(self) -> Report:
        counts = collections.Counter(self._structure_of)
        majority = _Majority({structure: counts[number] for structure, number in self._numbers.items()})
        differences = {number: majority.differences(structure) for structure, number in self._numbers.items()}
        for index, number in enumerate(self._structure_of):
            if differences.get(number):
                self._bad[index] += differences[number]
        if self._numbers:  # with no readable sample, it is not the patterns that are at fault
            for pattern in self._unmatched:
                warn(unmatched_message(pattern, self._lengths).replace("this batch", "any sample"))
        good = [index for index in range(len(self._structure_of)) if index not in self._bad]
        spreads = {dotted(path) or "sample": _spread_of(lengths) for path, lengths in self._lengths.items()}
        return Report(dict(sorted(self._bad.items())), good, spreads)


def _spread_of(counts: Mapping[int, int]) -> Spread:
    """`counts` says how many samples have each length."""
    lengths = sorted(counts)
    seen = np.cumsum([counts[length] for length in lengths])
    median, p99 = (lengths[int(np.searchsorted(seen, share * seen[-1]))] for share in (0.5, 0.99))
    return Spread(lengths[0], median, p99, lengths[-1])


class _Majority:
    """What most samples look like.

    The vote is taken path by path, since with several optional parts no whole structure need be the commonest.
    """

    def __init__(self, counts: Mapping[Structure, int]) -> None:
        """`counts` says how many samples have each structure."""
        votes: dict[Path, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for structure, count in counts.items():
            for path, kind in structure:
                votes[path][kind] += 0 if kind == EMPTY else count
        self._usual = {path: kinds.most_common(1)[0][0] for path, kinds in votes.items()}
        having = {path: kinds.total() for path, kinds in votes.items()}
        # A part is counted among the samples that have its parent: `boxes.*` among those that have `boxes`.
        self._expected = [path for path in having if path and 2 * having[path] > having[path[:-1]]]
        self._rare = {path for path in having if path and 2 * having[path] < having[path[:-1]]}

    def differences(self, structure: Structure) -> list[str]:
        """A sentence for each unusual part. What is inside such a part is not mentioned as well."""
        kinds = dict(sorted(structure, key=repr))
        odd = {path: why for path, kind in kinds.items() if (why := self._unusual(path, kind))}
        for path in self._expected:
            has_parent = kinds.get(path[:-1], EMPTY) != EMPTY
            if has_parent and path not in kinds:
                odd[path] = "is missing"
        outermost = [path for path in odd if not any(path[:depth] in odd for depth in range(len(path)))]
        return [f"{_name_of(path)} {odd[path]}" for path in outermost]

    def _unusual(self, path: Path, kind: str) -> str | None:
        if kind == EMPTY:
            return None
        if path in self._rare:
            return "is there, unlike in most samples"
        return None if kind == self._usual[path] else f"is {kind}, but in most samples {self._usual[path]}"
