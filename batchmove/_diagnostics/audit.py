"""`audit`: find bad samples before training does."""

import array
import cmath
import collections
import dataclasses
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core import patterns
from batchmove._core.errors import UsageError, warn
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import Path, dotted, escape, show, type_name
from batchmove._core.routes import Kind
from batchmove._core.unmatched import unmatched_message
from batchmove._mover import PLAIN, engine_of
from batchmove._pickles import lasting, public

_Structure = frozenset[tuple[Path, str]]
_ANYTHING = "empty"  # an empty list could have held any structure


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


@public
def audit(
    dataset: Any, *, lengths: Mapping[Any, tuple[int | None, int | None]] | None = None, progress: bool = True
) -> Report:
    """Read every sample of a map-style or torchtext dataset, one at a time, and report the bad ones.

    Args:
        lengths: `{pattern: (least, most)}`, both inclusive and either `None`. A length is that of a text, a
            list, or the first axis of a tensor.
        progress: Show a progress bar on standard error.

    >>> report = audit([{"text": "fine"}, {"text": ""}, {"text": "good"}], progress=False)
    >>> report.bad, report.good
    ({1: ["'text' is empty"]}, [0, 2])
    """
    if isinstance(dataset, torch.utils.data.IterableDataset) or not all(
        hasattr(type(dataset), m) for m in ("__len__", "__getitem__")
    ):
        raise UsageError(
            f"audit needs a dataset with __len__ and __getitem__, which a {type_name(dataset)} lacks. "
            "For a loader, pass its .dataset."
        )
    auditor = _Auditor(_bounds(lengths))
    for index in _with_bar(len(dataset)) if progress else range(len(dataset)):
        auditor.read(dataset, index)
    return auditor.report()


def _bounds(lengths: Any) -> list[patterns.Pattern]:
    def is_pair(pair: Any) -> bool:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            return False
        return all(n is None or isinstance(n, int | float) for n in pair) and (None in pair or pair[0] <= pair[1])

    if lengths is not None and not (isinstance(lengths, Mapping) and all(map(is_pair, lengths.values()))):
        raise UsageError(f'lengths must map patterns to (least, most), such as {{"text": (1, 512)}}, not {lengths!r}.')
    return [patterns.parse("lengths", pattern, tuple(pair)) for pattern, pair in (lengths or {}).items()]


def _with_bar(total: int) -> Iterator[int]:
    shown, pause = 0.0, 0.1 if sys.stderr.isatty() else 10
    for done in range(total + 1):
        if done == total or time.monotonic() - shown > pause:
            shown, filled = time.monotonic(), 30 * done // max(1, total)
            bar = f"\raudit [{'#' * filled:<30}] {done:,}/{total:,}"
            print(bar, end="\n" if done == total else "", file=sys.stderr, flush=True)
        if done < total:
            yield done


def _is_values(obj: Any) -> bool:
    """Whether this is a flat sequence, such as tokens, to be looked at as a whole."""
    return type(obj) in (list, tuple) and engine_of(PLAIN).routes.holds_only_values(obj)


def _is_whole(place: Place) -> bool:
    """Whether a part is not to be looked into."""
    obj = place.obj
    if _is_values(obj):  # unless it is a record, such as (text, label)
        return (type(obj) is list and bool(place.path)) or (
            len(_types(obj)) <= 1 and (bool(place.path) or type(obj) is list)
        )
    is_foreign = bool(place.path) and place.route.handler.traits.is_guess  # such as an image, with its own bookkeeping
    return is_foreign and not any(
        p.route.kind in (Kind.TENSOR, Kind.ARRAY) for p in places_in(obj, engine_of(PLAIN).routes)
    )


def _types(values: Any) -> list[str]:
    return sorted({"number" if cls in (int, float) else escape(cls.__name__) for cls in set(map(type, values))})


def _length(obj: Any) -> int | None:
    if isinstance(obj, torch.Tensor):
        return obj.size(0) if obj.ndim else None
    if isinstance(obj, np.ndarray):
        return len(obj) if obj.ndim else None
    return len(obj) if isinstance(obj, str | bytes | list | tuple) else None


def _fault(obj: Any) -> str | None:
    if isinstance(obj, str | bytes):
        return None if obj.strip() else "is empty"
    if isinstance(obj, list | tuple):
        if not obj:
            return "is empty"
        floats = [item for item in obj if isinstance(item, float)] if _is_values(obj) else []
        return _fault(np.array(floats)) if floats else None
    if isinstance(obj, torch.Tensor):
        if not obj.numel():
            return "is empty"
        if obj.is_meta or not (obj.is_floating_point() or obj.is_complex()):
            return None
        if obj.is_nested or obj.layout is not torch.strided:
            obj = (obj.coalesce() if obj.is_sparse else obj).values()
        obj = obj.float() if obj.itemsize == 1 else obj
        return None if obj.isfinite().all() else "holds NaN" if obj.isnan().any() else "holds infinity"
    if isinstance(obj, np.ndarray | np.inexact):
        if not obj.size:
            return "is empty"
        finite = obj.dtype.kind not in "fc" or np.isfinite(obj).all()
        return None if finite else "holds NaN" if np.isnan(obj).any() else "holds infinity"
    if isinstance(obj, float | complex) and not cmath.isfinite(obj):
        return "is NaN" if cmath.isnan(obj) else "is infinity"
    return None


def _kind(place: Place) -> str:
    obj = place.obj
    if isinstance(obj, torch.Tensor | np.ndarray):
        dtype = obj.dtype.type.__name__ if isinstance(obj, np.ndarray) else str(obj.dtype).removeprefix("torch.")
        return f"a {obj.ndim}-d {dtype} {'array' if isinstance(obj, np.ndarray) else 'tensor'}"
    if type(obj) in (list, tuple) and not obj:
        return _ANYTHING
    if _is_values(obj) and _is_whole(place):
        return f"a {type_name(obj)} of {' and '.join(_types(obj))}"
    return "None" if obj is None else f"a {type_name(obj)}"


class _Auditor:
    def __init__(self, bounds: list[patterns.Pattern]) -> None:
        self._rule, self._unmatched = patterns.compile_rule(bounds), dict.fromkeys(bounds)
        self._bad: dict[int, list[str]] = collections.defaultdict(list)
        self._lengths: dict[Path, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        self._structures: dict[_Structure, int] = {}
        self._structure_of = array.array("l")

    def read(self, dataset: Any, index: int) -> None:
        try:
            structure = self._check(dataset[index], self._bad[index])
            self._structure_of.append(self._structures.setdefault(structure, len(self._structures)))
        except Exception as error:
            self._bad[index].append(f"raises {type_name(error)}: {escape(str(error)[:300])}")
            self._structure_of.append(-1)
        if not self._bad[index]:
            del self._bad[index]

    def _check(self, sample: Any, reasons: list[str]) -> _Structure:
        kinds: dict[Path, set[str]] = collections.defaultdict(set)
        general: dict[Path, tuple[Path, bool]] = {}  # each path with * for the items of a list, and if it is one
        for place in places_in(sample, engine_of(PLAIN).routes, self._rule, enter=lambda place: not _is_whole(place)):
            path, obj = place.path, place.obj
            parent, in_list = general[path[:-1]] if path else ((), False)
            pattern = (*parent, "*" if in_list else path[-1]) if path else ()
            general[path] = pattern, bool(path) and isinstance(obj, list)
            kinds[pattern].add(_kind(place))
            name = show(path) if path else "the sample"
            if fault := _fault(obj):
                reasons.append(f"{name} {fault}")
            if (length := _length(obj)) is not None and (path or place.route.kind is not Kind.OPEN or _is_whole(place)):
                self._lengths[pattern][length] += 1
                reasons += [f"{name} has length {length}, {why}" for why in self._out_of_bounds(place, length)]
        return frozenset((path, " or ".join(sorted(found - {_ANYTHING})) or _ANYTHING) for path, found in kinds.items())

    def _out_of_bounds(self, place: Place, length: int) -> Iterator[str]:
        for pattern in place.rule.matched if place.rule else ():
            self._unmatched.pop(pattern, None)
        for least, most in [place.rule.matched[0].value] if place.rule and place.rule.matched else ():
            if least is not None and length < least:
                yield f"below the least of {least}"
            if most is not None and length > most:
                yield f"above the most of {most}"

    def _oddities(self) -> dict[int, list[str]]:
        """For each structure, how it differs from what most samples have, path by path."""
        counts = collections.Counter(self._structure_of)
        votes: dict[Path, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for structure, number in self._structures.items():
            for path, kind in structure:
                votes[path][kind] += counts[number] if kind != _ANYTHING else 0
        present = {path: sum(kinds.values()) for path, kinds in votes.items()}
        usual = {path: kinds.most_common(1)[0][0] for path, kinds in votes.items()}
        expected = [path for path in usual if not path or 2 * present[path] > present[path[:-1]]]
        oddities = {}
        for structure, number in self._structures.items():
            kinds = dict(structure)
            odd = {}
            for path, kind in sorted(structure, key=repr):
                if path and 2 * present[path] < present[path[:-1]] and kind != _ANYTHING:
                    odd[path] = "is there, unlike in most samples"
                elif kind not in (usual[path], _ANYTHING):
                    odd[path] = f"is {kind}, but in most samples {usual[path]}"
            for path in expected:
                if path not in kinds and kinds.get(path[:-1], _ANYTHING) != _ANYTHING:
                    odd[path] = "is missing"
            outermost = [path for path in odd if not any(path[:depth] in odd for depth in range(len(path)))]
            oddities[number] = [f"{show(path) if path else 'the sample'} {odd[path]}" for path in outermost]
        return oddities

    def report(self) -> Report:
        oddities = self._oddities()
        for index, number in enumerate(self._structure_of):
            if oddities.get(number):
                self._bad[index] += oddities[number]
        for pattern in self._unmatched if self._structures else ():
            warn(unmatched_message(pattern, self._lengths).replace("this batch", "any sample"))
        good = [index for index in range(len(self._structure_of)) if index not in self._bad]
        spreads = {dotted(path) or "sample": _spread(counts) for path, counts in self._lengths.items()}
        return Report(dict(sorted(self._bad.items())), good, spreads)


def _spread(counts: Mapping[int, int]) -> Spread:
    lengths = sorted(counts)
    seen = np.cumsum([counts[length] for length in lengths])
    median, p99 = (lengths[int(np.searchsorted(seen, share * seen[-1]))] for share in (0.5, 0.99))
    return Spread(lengths[0], median, p99, lengths[-1])
