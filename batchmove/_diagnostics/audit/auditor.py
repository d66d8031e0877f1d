"""Read the samples one at a time, keeping only a number for each, and make the report."""

import array
import collections
from collections.abc import Iterator
from typing import Any

from batchmove._core import patterns
from batchmove._core.errors import warn
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import Path, dotted, escape, type_name
from batchmove._core.unmatched import unmatched_message
from batchmove._diagnostics.audit import values
from batchmove._diagnostics.audit.majority import Majority, Structure, name_of
from batchmove._diagnostics.audit.report import Report, spread_of
from batchmove._mover import PLAIN, engine_of

_UNREADABLE = -1


class Auditor:
    def __init__(self, bounds: list[patterns.Pattern]) -> None:
        self._rule, self._unmatched = patterns.compile_rule(bounds), dict.fromkeys(bounds)
        self._bad: dict[int, list[str]] = collections.defaultdict(list)
        self._lengths: dict[Path, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        self._numbers: dict[Structure, int] = {}
        self._structure_of = array.array("l")  # for each sample, the number of its structure

    def read(self, dataset: Any, index: int) -> None:
        reasons: list[str] = []
        try:
            number = self._numbers.setdefault(self._check(dataset[index], reasons), len(self._numbers))
        except Exception as error:
            reasons.append(f"raises {type_name(error)}: {escape(str(error)[:300])}")
            number = _UNREADABLE
        self._structure_of.append(number)
        if reasons:
            self._bad[index] = reasons

    def _check(self, sample: Any, reasons: list[str]) -> Structure:
        kinds: dict[Path, set[str]] = collections.defaultdict(set)
        for place, general in self._parts(sample):
            kinds[general].add(values.kind_of(place))
            if fault := values.fault_of(place.obj):
                reasons.append(f"{name_of(place.path)} {fault}")
            if (length := values.length_of(place)) is not None:
                self._lengths[general][length] += 1
                reasons += [
                    f"{name_of(place.path)} has length {length}, {why}" for why in self._breaches(place, length)
                ]
        return frozenset(
            (path, " or ".join(sorted(found - {values.EMPTY})) or values.EMPTY) for path, found in kinds.items()
        )

    def _parts(self, sample: Any) -> Iterator[tuple[Place, Path]]:
        """Each part with its general path: `boxes.3.area` is `boxes.*.area`, since lists vary in length."""
        general: dict[Path, Path] = {(): ()}
        lists: set[Path] = set()
        routes = engine_of(PLAIN).routes
        for place in places_in(sample, routes, self._rule, enter=lambda place: not values.is_one_value(place)):
            if path := place.path:
                general[path] = (*general[path[:-1]], "*" if path[:-1] in lists else path[-1])
                if isinstance(place.obj, list):
                    lists.add(path)
            yield place, general[path]

    def _breaches(self, place: Place, length: int) -> Iterator[str]:
        """Of the bounds of the first pattern that matches."""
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
        majority = Majority({structure: counts[number] for structure, number in self._numbers.items()})
        differences = {number: majority.differences(structure) for structure, number in self._numbers.items()}
        for index, number in enumerate(self._structure_of):
            if differences.get(number):
                self._bad[index] += differences[number]
        for pattern in self._unmatched if self._numbers else ():
            warn(unmatched_message(pattern, self._lengths).replace("this batch", "any sample"))
        good = [index for index in range(len(self._structure_of)) if index not in self._bad]
        spreads = {dotted(path) or "sample": spread_of(lengths) for path, lengths in self._lengths.items()}
        return Report(dict(sorted(self._bad.items())), good, spreads)
