"""`SplitEngine`: counting, cutting and joining under one set of rules."""

from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._core.patterns import Pattern, compile_rule
from batchmove._core.routes import CurrentRoutes
from batchmove._core.unmatched import warn_unmatched
from batchmove._split import list_rules
from batchmove._split.concat import Concat, Gather
from batchmove._split.split import Cut, shard_sizes
from batchmove._split.tree import Part, Scan


class SplitEngine:
    def __init__(self, current: CurrentRoutes, patterns: Sequence[Pattern]) -> None:
        self._current, self._rule = current, compile_rule(patterns)
        self._unchecked = patterns  # they are held against the first batch

    def batch_size(self, batch: Any) -> int:
        return self._size(batch, "count")[1]

    def split(self, batch: Any, parts: int) -> list[Any]:
        return self._cut(*self._size(batch, "split"), parts)[0]

    def split_arguments(self, batch: Any, parts: int, axis: int) -> tuple[list[Any], list[int] | None]:
        root, size = self._read(batch, "scatter", axis)
        return ([batch] * parts, None) if size is None else self._cut(root, size, parts)

    def concat(self, shards: Sequence[Any]) -> Any:
        self._check_patterns(shards[0])
        return shards[0] if len(shards) == 1 else Concat(self._current.routes, self._rule).run(shards)

    def gather(self, shards: Sequence[Any], device: torch.device, axis: int, sizes: list[int] | None) -> Any:
        self._check_patterns(shards[0])
        return Gather(self._current.routes, self._rule, device, axis).run(shards, sizes)

    def _check_patterns(self, batch: Any) -> None:
        patterns, self._unchecked = self._unchecked, ()
        if patterns:
            warn_unmatched(batch, self._current.routes, patterns)

    def _read(self, batch: Any, verb: str, axis: int = 0) -> tuple[Part, int | None]:
        self._check_patterns(batch)
        scan = Scan(self._current.routes, verb)
        root = scan.run(batch, self._rule, axis)
        return root, list_rules.read(root, scan.has_lists, verb)

    def _size(self, batch: Any, verb: str) -> tuple[Part, int]:
        root, size = self._read(batch, verb)
        if size is None:
            raise BatchMoveError(
                f"cannot {verb} this {type_name(batch)}: it holds no tensor, array or list with one row per "
                "sample.\nIf its samples are stored in another way, register a Handler with size, take and concat."
            )
        return root, size

    def _cut(self, root: Part, size: int, parts: int) -> tuple[list[Any], list[int]]:
        if not size:
            raise BatchMoveError("cannot split this batch: it has no samples. Skip empty batches.")
        sizes = shard_sizes(size, parts)
        return [root.obj] if len(sizes) == 1 else Cut(sizes).run(root), sizes
