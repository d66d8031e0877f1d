"""Count a batch's samples, cut it into shards, and join shards: the place to start reading this package.

Each operation has the same two steps. The `Reader` finds the `Layout` or raises, and `cut.py` or `join.py` follows it.
For `{"x": x, "names": ["a", "b"]}`, the layout says that there are two samples and that the list has an item for each.

The reader is an argument, since it holds the `dims` rules and the memory of earlier batches. Each `Mover` has one, and
so does each wrapper. `pad` is the compiled option of that name.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.operations import operation
from batchmove._core.paths import type_name
from batchmove._core.patterns import Rule
from batchmove._split import checks, ragged, shortcuts
from batchmove._split.cut import Cut, Reorder, shard_sizes
from batchmove._split.join import Concat, Gather
from batchmove._split.layout import Layout, List
from batchmove._split.reader import Reader, Scattered


@operation("batch_size")
def batch_size(reader: Reader, batch: Any) -> int:
    """The number of samples."""
    pairs_are_fields = reader.memory is None or not reader.memory.knows_a_batch_of_samples
    size = shortcuts.count(batch, pairs_are_fields) if _allows_shortcuts(reader) else None
    return _checked_size(reader.batch(batch, "count", only_size=True), "count") if size is None else size


@operation("split")
def split(reader: Reader, batch: Any, parts: int | Sequence[int]) -> list[Any]:
    """The shards. `parts` is the most to make, or their sizes."""
    if _allows_shortcuts(reader) and (size := shortcuts.size_to_split(batch)) is not None:
        sizes = shard_sizes(size, parts)
        return [batch] if len(sizes) == 1 else shortcuts.split(batch, sizes)
    layout = reader.batch(batch, "split")
    shards, _ = _cut(reader, layout, shard_sizes(_checked_size(layout, "split"), parts))
    return shards


@operation("split")
def split_arguments(reader: Reader, arguments: Any, parts: int, axis: int) -> tuple[list[Any], Scattered | None]:
    """For a wrapper. If nothing in the arguments has samples, every shard gets all of them, as in torch."""
    layout = reader.batch(arguments, "scatter", axis)
    if layout.size is None:
        return [arguments] * parts, None
    return _cut(reader, layout, shard_sizes(layout.size, parts))


@operation("concat")
def concat(reader: Reader, pad: Rule | None, shards: Sequence[Any]) -> Any:
    """The batch that `split` would cut into these shards."""
    if len(shards) == 1 or _shares_everything(reader):
        return shards[0]
    return Concat(reader.shards(shards), reader.routes, pad).run()


@operation("gather")
def gather(
    reader: Reader, pad: Rule | None, shards: Sequence[Any], device: torch.device, axis: int, inputs: Scattered | None
) -> Any:
    """Merge outputs that are on `device` already. `inputs` is what a wrapper knows of the model's inputs."""
    if _shares_everything(reader):
        return shards[0]
    return Gather(reader.outputs(shards, axis, inputs), reader.routes, pad, device).run()


def reorder(reader: Reader, pad: Rule | None, shards: Sequence[Any], sizes: Sequence[int], order: Sequence[int]) -> Any:
    """Join shards of known `sizes`, and take the samples at the positions in `order`, which is not empty."""
    if _shares_everything(reader):
        return shards[0]
    layouts = reader.shards(shards, sizes)
    layout = reader.joined(Concat(layouts, reader.routes, pad).run(), layouts[0].lists, sum(sizes))
    if layout.tree.root is None:
        return layout.tree.batch
    if not layout.tree.groups:
        return Reorder(layout, order).run()[0]
    # Flat rows are renumbered only by cutting and joining.
    bounds, chosen = ragged.runs(order, sum(sizes))
    lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
    pieces = Cut(layout, lengths).run()
    in_order, their_sizes = [pieces[n] for n in chosen], [lengths[n] for n in chosen]
    return Concat(reader.shards(in_order, their_sizes, layout.lists), reader.routes, pad).run()


def _shares_everything(reader: Reader) -> bool:
    return reader.rule is not None and reader.rule.axis is None


def _allows_shortcuts(reader: Reader) -> bool:
    """Whether there is no rule, and no registration for a type that the shortcuts take for granted."""
    routes = reader.routes
    are_stock = routes[dict].inline is dict and routes[list].inline is list and routes[tuple].inline is tuple
    return are_stock and reader.rule is None and routes.plain_tensor is not None


def _cut(reader: Reader, layout: Layout, sizes: list[int]) -> tuple[list[Any], Scattered]:
    """The shards, and what a wrapper needs to know of them when it gathers the model's outputs."""
    if len(sizes) == 1:
        return [layout.tree.batch], Scattered(sizes, {})
    cut = Cut(layout, sizes)
    shards, pieces = cut.run(), cut.pieces
    checks.refuse_idle_rules(layout, pieces, reader.patterns)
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
