"""Find the samples whose structure is unlike the majority's, without keeping any sample.

Samples are compared by their *general paths*. Lists vary in length, so `boxes.3.area` is `boxes.*.area`. So it is with
a dict that is keyed by data, as in `{"objects": {"1058498": {"name": "cat"}}}`. No one sample shows that, but after a
few it is plain: most of them have a key there that most others lack.
"""

import array
import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping

from batchmove._core.paths import Path, show

EMPTY = "empty"
"""The kind of an empty list, which agrees with any other: it could have held anything."""

Structure = frozenset[tuple[Path, str]]
"""Each general path of one sample, with each kind that is found there."""

_MOST_OPTIONAL_FIELDS = 7
"""A dict with no more rare keys than this is a record, even if most samples have one of them."""


def name_of(path: Path) -> str:
    return show(path) if path else "the sample"


class Structures:
    """Those of the samples so far. Few differ, so they are numbered, and a sample costs one number."""

    def __init__(self) -> None:
        self._numbers: dict[Structure, int] = {}
        self._of_sample = array.array("l")
        self._fields: dict[Path, set[Hashable]] = {}
        """For each dict that is keyed by data, those of its keys that most samples do have."""

    def add(self, structure: Structure) -> None:
        """Note the next sample's structure, which is empty if it could not be read."""
        self._of_sample.append(self._numbers.setdefault(structure, len(self._numbers)))

    def general(self, path: Path) -> Path:
        """The path, with "*" for each key that is known to be data."""
        if not self._fields:
            return path
        steps: Path = ()
        for key in path:
            is_data = steps in self._fields and key not in self._fields[steps]
            steps = (*steps, "*" if is_data else key)
        return steps

    def find_data_keys(self) -> None:
        """Find the dicts that are keyed by data, and merge the paths below them."""
        while found := self._majority().keyed_by_data():  # a dict inside such a dict shows only in the next round
            self._fields |= found
            earlier, self._numbers = self._numbers, {}
            merged = (frozenset((self.general(path), kind) for path, kind in structure) for structure in earlier)
            new_number = [self._numbers.setdefault(structure, len(self._numbers)) for structure in merged]
            self._of_sample = array.array("l", (new_number[number] for number in self._of_sample))

    def differences(self) -> Iterator[tuple[int, list[str]]]:
        """The index of each unusual sample, with a sentence for each unusual part."""
        majority = self._majority()
        reasons = [majority.differences(_kinds_by_path(structure)) for structure in self._numbers]
        return ((index, reasons[number]) for index, number in enumerate(self._of_sample) if reasons[number])

    def _majority(self) -> "_Majority":
        counts = collections.Counter(self._of_sample)
        samples = [(_kinds_by_path(structure), counts[number]) for structure, number in self._numbers.items()]
        return _Majority(samples, self._fields.keys())


def _kinds_by_path(structure: Structure) -> dict[Path, str]:
    kinds: dict[Path, set[str]] = collections.defaultdict(set)
    for path, kind in structure:
        kinds[path].add(kind)
    return {path: " or ".join(sorted(found - {EMPTY})) or EMPTY for path, found in kinds.items()}


class _Majority:
    """What most samples look like.

    The vote is taken path by path, since with several optional parts no whole structure need be the commonest.
    """

    def __init__(self, samples: list[tuple[dict[Path, str], int]], keyed_by_data: Iterable[Path]) -> None:
        """`samples` has the kinds in each structure, and how many samples have that."""
        self._samples = samples
        votes: dict[Path, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for kinds, count in samples:
            for path, kind in kinds.items():
                votes[path][kind] += 0 if kind == EMPTY else count
        self._usual = {path: kinds.most_common(1)[0][0] for path, kinds in votes.items()}
        self._having = {path: kinds.total() for path, kinds in votes.items()}
        # A part is counted among the samples that have its parent: `boxes.*` among those that have `boxes`.
        self._rare: dict[Path, set[Hashable]] = collections.defaultdict(set)
        self._expected: dict[Path, set[Hashable]] = collections.defaultdict(set)
        for path in votes.keys() - {(), *((*parent, "*") for parent in keyed_by_data)}:
            if 2 * self._having[path] != self._having[path[:-1]]:
                is_rare = 2 * self._having[path] < self._having[path[:-1]]
                (self._rare if is_rare else self._expected)[path[:-1]].add(path[-1])

    def _is_rare(self, path: Path) -> bool:
        return bool(path) and path[-1] in self._rare.get(path[:-1], ())

    def keyed_by_data(self) -> dict[Path, set[Hashable]]:
        """The containers in which most samples have a rare key, each with the keys that are fields all the same."""
        with_a_rare_key: collections.Counter[Path] = collections.Counter()
        with_any_key: collections.Counter[Path] = collections.Counter()
        for kinds, count in self._samples:
            with_a_rare_key.update({path[:-1]: count for path in kinds if self._is_rare(path)})
            with_any_key.update({path[:-1]: count for path in kinds if path})
        return {
            parent: self._expected[parent]
            for parent, count in with_a_rare_key.items()
            if 2 * count > with_any_key[parent] > 2 and len(self._rare[parent]) > _MOST_OPTIONAL_FIELDS
        }

    def differences(self, kinds: Mapping[Path, str]) -> list[str]:
        """A sentence for each unusual part of a sample. What is inside such a part is not mentioned as well."""
        odd = {path: why for path, kind in kinds.items() if (why := self._unusual(path, kind))}
        for parent in (path for path, kind in kinds.items() if kind != EMPTY):
            expected = ((*parent, key) for key in self._expected.get(parent, ()))
            odd |= {path: "is missing" for path in expected if path not in kinds}
        outermost = [path for path in odd if not any(path[:depth] in odd for depth in range(len(path)))]
        return sorted(f"{name_of(path)} {odd[path]}" for path in outermost)

    def _unusual(self, path: Path, kind: str) -> str | None:
        if kind == EMPTY:
            return None
        if self._is_rare(path):
            return "is there, unlike in most samples"
        return None if kind == self._usual[path] else f"is {kind}, but in most samples {self._usual[path]}"
