"""Find how a sample's structure differs from that of most samples."""

import collections
from collections.abc import Mapping

from batchmove._core.paths import Path, show
from batchmove._diagnostics.audit.values import EMPTY

Structure = frozenset[tuple[Path, str]]
"""The kind at each path of one sample. All the items of a list are under one path, which ends in "*"."""


def name_of(path: Path) -> str:
    return show(path) if path else "the sample"


class Majority:
    """It is taken path by path, since with several optional parts no whole structure need be the commonest."""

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
        kinds = dict(sorted(structure, key=repr))
        odd = {path: why for path, kind in kinds.items() if (why := self._unusual(path, kind))}
        for path in self._expected:
            if path not in kinds and kinds.get(path[:-1], EMPTY) != EMPTY:
                odd[path] = "is missing"
        outermost = [path for path in odd if not any(path[:depth] in odd for depth in range(len(path)))]
        return [f"{name_of(path)} {odd[path]}" for path in outermost]

    def _unusual(self, path: Path, kind: str) -> str | None:
        if kind == EMPTY:
            return None
        if path in self._rare:
            return "is there, unlike in most samples"
        return None if kind == self._usual[path] else f"is {kind}, but in most samples {self._usual[path]}"
