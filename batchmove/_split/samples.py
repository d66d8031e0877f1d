"""`SampleFinder`: scan a batch and read its lists, under one set of rules and with one memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batchmove._core.errors import warn
from batchmove._core.handler import Along
from batchmove._core.paths import Path
from batchmove._core.patterns import Pattern, compile_rule
from batchmove._core.routes import CurrentRoutes, Routes
from batchmove._core.unmatched import warn_unmatched
from batchmove._split import ragged
from batchmove._split.lists import Reading, read_lists
from batchmove._split.memory import ListMemory
from batchmove._split.scan import scan
from batchmove._split.tree import Key, List, Tree


class SampleFinder:
    """With no `memory`, as for the plain functions, each batch is read on its own and each doubt is a warning."""

    def __init__(self, current: CurrentRoutes, patterns: Sequence[Pattern], memory: ListMemory | None) -> None:
        self.patterns = dict.fromkeys(pattern for pattern in patterns if pattern.option == "dims")
        self.rule = compile_rule(patterns)
        self._current, self._memory = current, memory
        self._unchecked = list(self.patterns)  # they are held against the first batch
        self._warned: set[tuple[Path, str]] = set()

    @property
    def routes(self) -> Routes:
        return self._current.routes

    @property
    def has_seen_a_batch_of_samples(self) -> bool:
        """Whether an earlier batch was itself a list of samples, so that a pair may be two of them."""
        return self._memory is not None and self._memory.knows_a_batch_of_samples

    def scan(self, batch: Any, along: Along, verb: str) -> Tree:
        if self._unchecked:
            patterns, self._unchecked = self._unchecked, []
            warn_unmatched(batch, self.routes, patterns)
        tree = scan(batch, self.routes, self.rule, along, verb)
        ragged.call_length_functions(tree, verb)
        return tree

    def read(self, tree: Tree, by_path: Mapping[Path, bool], size: int | None = None) -> Reading | None:
        """`by_path` says of some lists whether they are per sample. `None` means that the sizes disagree."""
        known = {part: by_path[part.path] for part in tree.lists if part.path in by_path} if by_path else {}
        recalled = self._memory.recall(tree) if self._memory else {}
        reading = _read(tree, recalled | known, size)
        return _read(tree, known, size) if recalled and (reading is None or reading.size is None) else reading

    def learn(self, tree: Tree, reading: Reading) -> None:
        if self._memory and reading.verdicts:
            self._memory.learn(tree, reading)

    def warn(self, warnings: Iterable[tuple[Path, str]]) -> None:
        for path, message in warnings:
            key = path, message[-40:]  # the end says which warning it is, and holds no size
            if key not in self._warned:
                warn(message)
                if self._memory and len(self._warned) < 1024:
                    self._warned.add(key)


def _read(tree: Tree, known: Mapping[List, bool], size: int | None) -> Reading | None:
    reading = read_lists(tree, known, size)
    if reading is not None and len(reading.sizes) != 1 and any(isinstance(group.key, Key) for group in tree.groups):
        return read_lists(tree, known, ragged.size_by_values(tree))
    return reading
