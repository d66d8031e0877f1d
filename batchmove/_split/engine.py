"""`SplitEngine`: counting, cutting and joining under one set of rules.

Each operation has the same two steps. The `Reader` finds the `Layout` or raises, and `cut.py` or `join.py` follows it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.operations import operation
from batchmove._core.paths import type_name
from batchmove._core.patterns import Pattern, compile_rule
from batchmove._core.routes import CurrentRoutes
from batchmove._split import checks, ragged, shortcuts
from batchmove._split.cut import Cut, Reorder, shard_sizes
from batchmove._split.join import Concat, Gather
from batchmove._split.layout import Layout, List
from batchmove._split.memory import Memory
from batchmove._split.reader import Reader, Scattered


class SplitEngine:
    def __init__(
        self, current: CurrentRoutes, dims: Sequence[Pattern], pad: Sequence[Pattern], remembers: bool
    ) -> None:
        self._current, self._pad = current, compile_rule(pad)
        self._memory = Memory() if remembers else None
        self._reader = Reader(current, dims, self._memory)

    @operation("batch_size")
    def batch_size(self, batch: Any) -> int:
        pairs_are_fields = self._memory is None or not self._memory.knows_a_batch_of_samples
        size = shortcuts.count(batch, pairs_are_fields) if self._is_plain() else None
        return _checked_size(self._reader.batch(batch, "count"), "count") if size is None else size

    @operation("split")
    def split(self, batch: Any, parts: int | Sequence[int]) -> list[Any]:
        if self._is_plain() and (size := shortcuts.size_to_split(batch)) is not None:
            sizes = shard_sizes(size, parts)
            return [batch] if len(sizes) == 1 else shortcuts.split(batch, sizes)
        layout = self._reader.batch(batch, "split")
        return self._cut(layout, shard_sizes(_checked_size(layout, "split"), parts))[0]

    @operation("split")
    def split_arguments(self, arguments: Any, parts: int, axis: int) -> tuple[list[Any], Scattered | None]:
        """For a wrapper. If nothing in the arguments has samples, every shard gets all of them, as in torch."""
        layout = self._reader.batch(arguments, "scatter", axis)
        if layout.size is None:
            return [arguments] * parts, None
        return self._cut(layout, shard_sizes(layout.size, parts))

    @operation("concat")
    def concat(self, shards: Sequence[Any]) -> Any:
        if len(shards) == 1 or self._shares_everything():
            return shards[0]
        return self._concat(self._reader.shards(shards))

    @operation("gather")
    def gather(self, shards: Sequence[Any], device: torch.device, axis: int, inputs: Scattered | None) -> Any:
        if self._shares_everything():
            return shards[0]
        return Gather(self._reader.outputs(shards, axis, inputs), self._current.routes, self._pad, device).run()

    def reorder(self, shards: Sequence[Any], sizes: Sequence[int], order: Sequence[int]) -> Any:
        """Join shards of known `sizes`, and take the samples at the positions in `order`, which is not empty."""
        if self._shares_everything():
            return shards[0]
        layouts = self._reader.shards(shards, sizes)
        layout = self._reader.joined(self._concat(layouts), layouts[0].lists, sum(sizes))
        if layout.tree.root is None:
            return layout.tree.batch
        if not layout.tree.groups:
            return Reorder(layout, order).run()[0]
        # Flat rows are renumbered only by cutting and joining.
        bounds, chosen = ragged.runs(order, sum(sizes))
        lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
        pieces = Cut(layout, lengths).run()
        in_order, their_sizes = [pieces[n] for n in chosen], [lengths[n] for n in chosen]
        return self._concat(self._reader.shards(in_order, their_sizes, layout.lists))

    def _concat(self, layouts: list[Layout]) -> Any:
        return Concat(layouts, self._current.routes, self._pad).run()

    def _shares_everything(self) -> bool:
        return self._reader.rule is not None and self._reader.rule.axis is None

    def _is_plain(self) -> bool:
        """Whether there is no rule, and no registration for a type that the shortcuts take for granted."""
        routes = self._current.routes
        are_stock = routes[dict].inline is dict and routes[list].inline is list and routes[tuple].inline is tuple
        return are_stock and self._reader.rule is None and routes.plain_tensor is not None

    def _cut(self, layout: Layout, sizes: list[int]) -> tuple[list[Any], Scattered]:
        if len(sizes) == 1:
            return [layout.tree.batch], Scattered(sizes, {})
        cut = Cut(layout, sizes)
        shards, pieces = cut.run(), cut.pieces
        checks.refuse_idle_rules(layout, pieces, self._reader.patterns)
        checks.refuse_uncut_parts(layout, pieces)
        cut.leave_receipts()
        lists = [part for part in pieces if isinstance(part, List)]
        by_id = {id(piece): (piece, part in layout.per_sample) for part in lists for piece in pieces[part]}
        return shards, Scattered(sizes, by_id)


def _checked_size(layout: Layout, verb: str) -> int:
    if layout.size is None:
        raise BatchMoveError(
            f"cannot {verb} this {type_name(layout.tree.batch)}: it holds no tensor, array or list with one row per "
            "sample.\nIf its samples are stored in another way, register a Handler with size, take and concat."
        )
    return layout.size
