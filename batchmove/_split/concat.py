"""`Concat`: join shards into the batch that `split` would cut into them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from batchmove._core.equality import all_equal
from batchmove._core.paths import Path, as_pattern, show
from batchmove._core.patterns import Rule
from batchmove._core.routes import SHARED
from batchmove._split import advice, receipts, refusals, warnings
from batchmove._split.join import Join
from batchmove._split.list_facts import may_be_a_setting
from batchmove._split.lists import IN_DOUBT, KNOWN, ONLY_ONE_FITS, Reading, Verdict
from batchmove._split.samples import SampleFinder
from batchmove._split.tree import Container, List, Part, Rows, Tree


class Concat(Join):
    verb = "concatenate"

    def __init__(self, finder: SampleFinder, pad: Rule | None, sizes: Sequence[int] | None = None) -> None:
        super().__init__(finder, pad)
        self._given_sizes = sizes
        self.per_sample: dict[Path, bool] = {}
        self._differing: list[Path] = []

    def run(self, shards: Sequence[Any]) -> Any:
        joined = super().run(shards)
        self.finder.warn(self._lost_values())
        return joined

    def read(self, trees: list[Tree]) -> None:
        """Each shard is read alone. What is certain in one shard then holds for all."""
        # Given one batch twice, everything is the same object in both, and that says nothing about sharing.
        firsts = [next((part.obj for part in tree.parts if isinstance(part, Rows)), tree.batch) for tree in trees]
        self._repeats = all(first is firsts[0] for first in firsts)
        columns = _lists_by_path(trees)
        known = {path: answer for path, lists in columns.items() if (answer := self._across(lists)) is not None}
        readings = [self._read(tree, number, known) for number, tree in enumerate(trees)]
        settled = self._settled(readings, columns)
        for number, reading in enumerate(readings):
            if any(settled.get(p.path, v.per_sample) != v.per_sample for p, v in reading.verdicts.items()):
                readings[number] = self._read(trees[number], number, known | settled)
        self.sizes = [reading.size for reading in readings]
        self.per_sample = {p.path: v.per_sample for reading in readings for p, v in reading.verdicts.items()}
        self._check(trees, readings, settled, columns)

    def _across(self, lists: list[List]) -> bool | None:
        """What only a look at all the shards can tell of a list."""
        first = lists[0]
        if any(part.rows is not None for part in lists):
            return True if len({len(part.items) for part in lists}) > 1 else None
        is_one_value_repeated = len(first.items) > 1 and all_equal(first.items) and not may_be_a_setting(first)
        if self.is_shared(lists) and len(lists) > 1 and not is_one_value_repeated:  # as ("en", "en") is
            return False
        return not all_equal([part.obj for part in lists]) if first.is_private else None

    def _read(self, tree: Tree, number: int, known: dict[Path, bool]) -> Reading:
        size, receipt = None if self._given_sizes is None else self._given_sizes[number], receipts.find(tree)
        reading = self.finder.read(tree, {**known, **receipt.lists}, receipt.size) if receipt and size is None else None
        reading = reading or self.finder.read(tree, known, size)
        if reading is None:
            raise advice.size_error(tree, self.verb, size)
        return reading

    def _settled(self, readings: list[Reading], columns: dict[Path, list[List]]) -> dict[Path, bool]:
        """For each list, the surest verdict of any shard."""
        found: dict[Path, tuple[int, bool]] = {}  # with a rank: 2 for certain, 1 for forced, 0 for a rule
        for reading in readings:
            for part, verdict in reading.verdicts.items():
                is_certain = verdict.reason == KNOWN or (verdict.reason == ONLY_ONE_FITS and reading.is_confirmed)
                if verdict.reason != IN_DOUBT:
                    rank = (2 if is_certain else verdict.reason == ONLY_ONE_FITS, verdict.per_sample)
                    found[part.path] = max(rank, found.get(part.path, rank))
                if self._cannot_be_joined(part, verdict, columns[part.path]) and not is_certain:
                    found[part.path] = max((1, True), found.get(part.path, (1, True)))
        return {path: per_sample for path, (_, per_sample) in found.items()}

    def _cannot_be_joined(self, part: List, verdict: Verdict, lists: list[List]) -> bool:
        """Whether the list could be per sample, and its tensors have shapes that would not join as structure."""
        is_open = verdict.reason == IN_DOUBT or (len(part.items) == 1 and 1 in verdict.sizes)
        if part is not lists[0] or not is_open or self.pad is not None:
            return False
        return len({tuple(inner.shape and inner.shape[1:] for inner in one.parts.values()) for one in lists}) > 1

    def _check(
        self, trees: list[Tree], readings: list[Reading], settled: dict[Path, bool], columns: dict[Path, list[List]]
    ) -> None:
        tree, reading = trees[-1], readings[-1]
        refusals.refuse_closed_objects(reading.reached(tree), self.finder.routes, self.verb)
        self.finder.warn(doubt for doubt in warnings.doubts(reading, only_of_size=False) if doubt[0] not in settled)
        for part, verdict in reading.verdicts.items():
            is_open = verdict.reason not in (KNOWN, ONLY_ONE_FITS, IN_DOUBT) and not verdict.per_sample
            if is_open and _may_be_single_samples(columns[part.path]):
                self.finder.warn([(part.path, warnings.two_readings(part, False))])
        for tree, reading in ((trees[0], readings[0]), (trees[-1], readings[-1])):
            reached = reading.reached(tree)
            size = reading.size or 0
            found = [*warnings.flat_rows(tree, reached, size, only_of_size=False), *warnings.stale_sizes(reached, size)]
            if size and found:
                self.finder.warn(found)
                break

    def is_shared(self, parts: Sequence[Part]) -> bool:
        is_open = not self._repeats and not self.per_sample.get(parts[0].path)
        return is_open and all(part.obj is parts[0].obj for part in parts)

    def is_per_sample(self, lists: list[List]) -> bool:
        differ_in_length = len({len(part.items) for part in lists}) > 1
        return differ_in_length or self.per_sample.get(lists[0].path, False)

    def join_values(self, values: Sequence[Any], path: Path, owner: Container | None) -> Any:
        first = values[0]
        if isinstance(first, torch.nn.Module) and all(isinstance(value, torch.nn.Module) for value in values):
            differ = not all_equal([value.state_dict() for value in {id(value): value for value in values}.values()])
        else:
            differ = self.finder.routes.opening[type(first)] is not SHARED and not all_equal(values)
        if differ:
            self._differing.append(owner.path if isinstance(owner, List) else path)
        return first

    def _lost_values(self) -> Iterator[tuple[Path, str]]:
        if paths := list(dict.fromkeys(self._differing)):
            names = ", ".join(map(show, paths[:4])) + (f" and {len(paths) - 4} more" if len(paths) > 4 else "")
            message = (
                f"the shards differ in {names}, and concat keeps only the first's. To keep one for each shard, "
                f"use gather. If the first will do, set {as_pattern(paths[0])} to None in dims."
            )
            yield paths[0], message


def _lists_by_path(trees: list[Tree]) -> dict[Path, list[List]]:
    columns: dict[Path, list[List]] = {}
    for tree in trees:
        for part in tree.lists:
            columns.setdefault(part.path, []).append(part)
    return columns


def _may_be_single_samples(lists: list[List]) -> bool:
    """`[a], [b]` with 3 rows and 5 may be two samples. With 8, 8 and 3 rows they are a loader's batches."""
    rows = [part.rows for part in lists]
    if any(len(part.items) != 1 for part in lists) or len(set(rows)) == 1:
        return False
    return len(rows) == 2 or len(set(rows[:-1])) > 1 or (rows[-1] or 0) > (rows[0] or 0)
