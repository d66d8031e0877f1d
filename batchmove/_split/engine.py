"""`SplitEngine`: counting, cutting and joining under one set of rules."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.handler import Along
from batchmove._core.operations import operation
from batchmove._core.paths import type_name
from batchmove._core.patterns import Pattern, compile_rule
from batchmove._core.routes import CurrentRoutes
from batchmove._split import advice, refusals, shortcuts, warnings
from batchmove._split.concat import Concat
from batchmove._split.gather import Gather, Scattered
from batchmove._split.lists import Reading
from batchmove._split.memory import ListMemory
from batchmove._split.reorder import Reorder, runs
from batchmove._split.samples import SampleFinder
from batchmove._split.split import Cut, shard_sizes
from batchmove._split.tree import List, Tree


class SplitEngine:
    def __init__(
        self, current: CurrentRoutes, dims: Sequence[Pattern], pad: Sequence[Pattern], remembers: bool
    ) -> None:
        self._current, self._pad = current, compile_rule(pad)
        self._finder = SampleFinder(current, dims, ListMemory() if remembers else None)

    @operation("batch_size")
    def batch_size(self, batch: Any) -> int:
        size = shortcuts.count(batch, not self._finder.has_seen_a_batch_of_samples) if self._is_plain() else None
        return _checked_size(batch, self._read(batch, "count")[1], "count") if size is None else size

    @operation("split")
    def split(self, batch: Any, parts: int | Sequence[int]) -> list[Any]:
        if self._is_plain() and (size := shortcuts.size_to_split(batch)) is not None:
            sizes = shard_sizes(size, parts)
            return [batch] if len(sizes) == 1 else shortcuts.split(batch, sizes)
        tree, reading = self._read(batch, "split")
        return self._cut(tree, reading, shard_sizes(_checked_size(batch, reading, "split"), parts))[0]

    @operation("split")
    def split_arguments(self, arguments: Any, parts: int, axis: int) -> tuple[list[Any], Scattered | None]:
        """For a wrapper. If nothing in the arguments has samples, every shard gets all of them, as in torch."""
        tree, reading = self._read(arguments, "scatter", axis)
        if reading.size is None:
            return [arguments] * parts, None
        return self._cut(tree, reading, shard_sizes(reading.size, parts))

    @operation("concat")
    def concat(self, shards: Sequence[Any]) -> Any:
        return shards[0] if len(shards) == 1 else Concat(self._finder, self._pad).run(shards)

    @operation("gather")
    def gather(self, shards: Sequence[Any], device: torch.device, axis: int, inputs: Scattered | None) -> Any:
        return Gather(self._finder, self._pad, device, axis, inputs).run(shards)

    def reorder(self, shards: Sequence[Any], sizes: Sequence[int], order: Sequence[int]) -> Any:
        """Join shards of known `sizes`, and take the samples at the positions in `order`, which is not empty."""
        concat = Concat(self._finder, self._pad, sizes)
        batch, total = concat.run(shards), sum(sizes)
        tree = self._finder.scan(batch, Along(), "reorder")
        reading = self._finder.read(tree, concat.per_sample, total)
        if reading is None:
            raise advice.size_error(tree, "reorder", total)
        if tree.root is None:
            return batch
        if not tree.groups:
            return Reorder(tree, reading, order).run()[0]
        # Flat rows are renumbered only by cutting and joining.
        bounds, chosen = runs(order, total)
        lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
        pieces = Cut(tree, reading, lengths).run()
        return Concat(self._finder, self._pad, [lengths[n] for n in chosen]).run([pieces[n] for n in chosen])

    def _is_plain(self) -> bool:
        """Whether there is no rule, and no registration for a type that the shortcuts take for granted."""
        routes = self._current.routes
        are_stock = routes[dict].inline is dict and routes[list].inline is list and routes[tuple].inline is tuple
        return are_stock and self._finder.rule is None and routes.plain_tensor is not None

    def _read(self, batch: Any, verb: str, axis: int = 0) -> tuple[Tree, Reading]:
        finder = self._finder
        tree = finder.scan(batch, Along(axis), verb)
        reading = finder.read(tree, {})
        if reading is None:
            raise advice.size_error(tree, verb)
        reached = reading.reached(tree)
        refusals.refuse_closed_objects(reached, finder.routes, verb)
        finder.learn(tree, reading)
        finder.warn(warnings.doubts(reading, only_of_size=verb == "count"))
        if reading.size is not None:
            finder.warn(warnings.flat_rows(tree, reached, reading.size, only_of_size=verb == "count"))
        return tree, reading

    def _cut(self, tree: Tree, reading: Reading, sizes: list[int]) -> tuple[list[Any], Scattered]:
        if len(sizes) == 1:
            return [tree.batch], Scattered(sizes, {})
        refusals.refuse_private_lists(reading)
        cut = Cut(tree, reading, sizes)
        shards, reached, pieces = cut.run(), reading.reached(tree), cut.pieces
        refusals.refuse_idle_rules(reached, pieces, self._finder.patterns)
        self._finder.warn(warnings.shared_by_mistake(reached, pieces, sum(sizes)))
        self._finder.warn(warnings.stale_sizes(reached, sum(sizes)))
        cut.leave_receipts()
        lists = [part for part in pieces if isinstance(part, List)]
        by_id = {id(piece): (piece, reading.is_per_sample(part)) for part in lists for piece in pieces[part]}
        return shards, Scattered(sizes, by_id)


def _checked_size(batch: Any, reading: Reading, verb: str) -> int:
    if reading.size is None:
        raise BatchMoveError(
            f"cannot {verb} this {type_name(batch)}: it holds no tensor, array or list with one row per "
            "sample.\nIf its samples are stored in another way, register a Handler with size, take and concat."
        )
    return reading.size
