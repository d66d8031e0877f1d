"""Apply `Ragged` rules: find each sample's rows in a flat part, cut or join them, and renumber what points at them.

Every form of the rule is first turned into one `RowMap`. For three samples with 2, 0 and 1 rows, the index `[0, 0, 2]`,
the lengths `[2, 0, 1]`, the offsets `[0, 2, 2]` and the ends `[2, 2, 3]` all give `starts=[0, 2, 2, 3]`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core.errors import Refusal
from batchmove._core.handler import Along, Bounds
from batchmove._core.paths import reraise, type_name
from batchmove._core.ragged import Ragged, key_path
from batchmove._split.layout import Flat, Key, Part, PartTree, RaggedGroup


class RowMap(NamedTuple):
    """Which rows of a flat part belong to each sample."""

    starts: list[int]
    """The first row of each sample, and then the number of rows."""
    order: torch.Tensor | None = None
    """Sorts the rows by sample, if they are not sorted. `starts` then counts in this order."""


def check_rules(tree: PartTree, verb: str) -> None:
    """Call each lengths function, and refuse a rule that this batch cannot obey whatever its size."""
    for group in tree.groups:
        try:
            if callable(group.rule.lengths):
                group.lengths = lengths = group.rule.lengths(group.owner)
                if not hasattr(lengths, "__len__") or getattr(lengths, "ndim", 1) == 0:
                    raise Refusal(f"its lengths function gave a {type_name(lengths)}. Return one for each sample.")
            elif group.key is None and key_path(group.rule) is not None:
                raise Refusal(f"its rule is {group.rule!r}, but the batch has no tensor or list at that path.")
        except Exception as error:
            reraise(error, verb, group.flats[0].path)


def sizes_by_shape(part: Flat | Key) -> frozenset[int] | None:
    """The numbers of samples that the part could hold, without a look at its values. `None` is any number."""
    rule = part.group.rule
    if isinstance(part, Key):
        if rule.offsets is not None:  # they may or may not end with the total
            return frozenset([max(0, len(part.obj) - 1), len(part.obj)])
        return None if rule.ends is None else frozenset([len(part.obj)])
    if (each := rule.each or rule.blocks) and part.is_named:
        size, left_over = divmod(_total(part, each), each)
        return frozenset([] if left_over else [size])
    return None if part.group.lengths is None else frozenset([len(part.group.lengths)])


def size_by_values(tree: PartTree, verb: str) -> int:
    """The number of samples, where only the values of an index or of offsets can tell."""
    sizes = []
    for group in tree.groups:
        if isinstance(group.key, Key):
            try:
                sizes.append(_size_by_key(group, _numbers(group.rule, group.key.obj)))
            except Refusal as error:
                reraise(error, verb, group.flats[0].path if group.flats else group.key.path)
    return max(sizes, default=0)


def _size_by_key(group: RaggedGroup, numbers: torch.Tensor) -> int:
    if not len(numbers):
        return 0
    if group.rule.index is None:
        has_total = all(axis_of(flat, int(numbers[-1])) is not None for flat in group.flats)
        return len(numbers) - has_total
    size, present = int(numbers.max()) + 1, len(numbers.unique())
    if size - present > max(present, 2):  # most of the samples would have no rows
        raise Refusal(
            f"the index of its {group.rule!r} goes up to {size - 1} with only {present} different value(s), so it "
            "seems to hold ids. It must hold each row's position in the batch, from 0. If it does, add a part with "
            "one row for each sample, such as the labels, to show how many there are."
        )
    return size


def rows_of_group(group: RaggedGroup, size: int) -> RowMap:
    """The `RowMap` that all the parts with one rule share, in a batch of `size` samples."""
    key = group.lengths if group.key is None else group.key.obj
    return row_map(group.rule, key, size, group.flats[0] if group.flats else None)


def row_map(rule: Ragged, key: Any, size: int, flat: Part | None) -> RowMap:
    """Where the rows of `size` samples are. `key` is what the rule names, and `flat` one of the parts that it cuts."""
    if each := rule.each or rule.blocks:
        order = torch.arange(size * each).reshape(each, size).T.flatten() if rule.blocks else None
        return RowMap(list(range(0, size * each + 1, each)), order)
    numbers = _numbers(rule, key)
    if rule.index is not None:
        if len(numbers) and int(numbers.max()) >= size:
            raise Refusal(
                f"the index of its {rule!r} goes up to {int(numbers.max())}, with {size} samples. It must hold "
                "each row's position in the batch, not an id."
            )
        order = None if bool((numbers.diff() >= 0).all()) else numbers.argsort(stable=True)
        return RowMap([0, *torch.bincount(numbers, minlength=size).cumsum(0).tolist()], order)
    if rule.lengths is not None:
        return RowMap([0, *numbers.cumsum(0).tolist()])
    starts = numbers.tolist() if rule.ends is None else [0, *numbers.tolist()]
    if rule.offsets is not None and len(starts) == size:  # the total is left out, as EmbeddingBag has it
        last = max(starts, default=0)
        starts.append(last if flat is None else _total(flat, last))
    if starts[:1] != [0] or starts != sorted(starts):
        must = "ends of its {!r} must" if rule.offsets is None else "offsets of its {!r} must start at 0,"
        raise Refusal(f"the {must.format(rule)} never fall, and stay within its rows.")
    return RowMap(starts)


def _numbers(rule: Ragged, key: Any) -> torch.Tensor:
    try:
        numbers = torch.as_tensor(key if rule.column is None else key[:, rule.column]).detach().cpu()
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise Refusal(f"the numbers that its {rule!r} names cannot be read ({error}).") from None
    whole = numbers.flatten().long()
    if numbers.squeeze().ndim > 1 or bool((whole != numbers.flatten()).any()) or bool((whole < 0).any()):
        raise Refusal(f"its {rule!r} must name one row of whole numbers, none of them negative.")
    return whole


def shape_of(part: Part) -> tuple[int, ...]:
    """That of a tensor or an array. Anything else has only a length."""
    if part.shape is not None:
        return part.shape
    return (part.handler.size(part.obj) if part.handler.items(part.obj) is None else len(part.obj),)


def _total(flat: Part, least: int) -> int:
    """The number of rows of a flat part, which has at least `least`."""
    shape = shape_of(flat)
    if flat.along.axis and -len(shape) <= flat.along.axis < len(shape):
        return shape[flat.along.axis]
    return next((size for size in shape if size != 1 or least <= 1), 1)


def flat_axis(shape: Sequence[int], total: int) -> int | None:
    """The axis that has the rows. Axes of size 1 may come first, as in packed sequences of shape `(1, total)`."""
    for axis, size in enumerate(shape):
        if size == total or size != 1:
            return axis if size == total else None
    return None


def axis_of(part: Part, total: int) -> int | None:
    """The axis on which a flat part has its `total` rows: the one that a rule gives it, if that fits."""
    shape, axis = shape_of(part), part.along.axis
    if shape == (1, 1) and isinstance(part, Flat) and part.group.rule.offsets is not None:
        axis = 1  # packed sequences, of one token in all
    if axis < 0:
        axis += len(shape)
    return axis if 0 < axis < len(shape) and shape[axis] == total else flat_axis(shape, total)


def _checked_axis(part: Flat | Key, rows: RowMap) -> int:
    axis = axis_of(part, rows.starts[-1])
    if axis is None:
        raise Refusal(
            f"by its {part.group.rule!r} it has {rows.starts[-1]} rows, but its shape is {shape_of(part)}. "
            "Correct the rule, or leave this part out of it."
        )
    return axis


def has_rows(part: Flat | Key, rows: RowMap) -> bool:
    """Whether the part is cut. A list that is only inside a ragged container must have an item for each row."""
    return isinstance(part, Key) or part.is_named or len(part.obj) == rows.starts[-1]


def cut(part: Flat | Key, rows: RowMap, bounds: Bounds) -> Sequence[Any]:
    """Each shard's piece of a flat part; or of an index or offsets, which then start at 0 again."""
    if isinstance(part, Key) and part.group.rule.index is None:
        has_total = len(part.obj) == len(rows.starts)
        return [shifted(part.obj[a : b + has_total], -rows.starts[a]) for a, b in itertools.pairwise(bounds)]
    pieces = take_rows(part, _checked_axis(part, rows), rows, bounds)
    if isinstance(part, Flat):
        return pieces
    return [shifted(piece, -start, part.group.rule.column) for piece, start in zip(pieces, bounds, strict=False)]


def take_rows(part: Part, axis: int, rows: RowMap, bounds: Bounds) -> Sequence[Any]:
    """The rows of the samples between each two `bounds`, in the order that they have in the part."""
    row_bounds = [rows.starts[bound] for bound in bounds]
    if rows.order is None:
        return slices(part, axis, row_bounds)
    return [select(part, axis, rows.order[a:b].sort().values) for a, b in itertools.pairwise(row_bounds)]


def slices(part: Part, axis: int, bounds: Bounds) -> Sequence[Any]:
    """The runs of rows between each two `bounds`, for a part of any type."""
    items = part.handler.items(part.obj)
    if items is None:
        along = part.along if axis == part.along.axis else Along(axis, part.along.rule, memo=part.along.memo)
        return part.handler.take_each(part.obj, bounds, along)
    return [part.handler.with_items(part.obj, items[a:b]) for a, b in itertools.pairwise(bounds)]


def _joined(part: Part, axis: int, pieces: Sequence[Any]) -> Any:
    if part.handler.items(part.obj) is None:
        return part.handler.concat(pieces, Along(axis, part.along.rule, memo=part.along.memo))
    return part.handler.with_items(part.obj, [item for piece in pieces for item in piece])


def select(part: Part, axis: int, rows: torch.Tensor) -> Any:
    """The given rows of a part of any type."""
    obj = part.obj
    if isinstance(obj, np.ndarray):
        return obj.take(rows.numpy(), axis)
    if type(obj) is torch.Tensor and obj.layout is torch.strided and not obj.is_nested:
        rows = rows.to(obj.device)
        if obj.ndim == 1:  # torch selects from no unsigned vector, but from any matrix
            return obj.unsqueeze(1).index_select(0, rows).squeeze(1)
        return obj.index_select(axis, rows)
    if (items := part.handler.items(obj)) is not None:
        return part.handler.with_items(obj, [items[row] for row in rows.tolist()])
    if not len(rows):
        return slices(part, axis, [0, 0])[0]
    shape = shape_of(part)
    bounds, chosen = runs(rows.numpy(), shape[axis] if len(shape) > 1 else shape[0])
    pieces = slices(part, axis, bounds)
    return _joined(part, axis, [pieces[number] for number in chosen])


def runs(order: Sequence[int] | np.ndarray, size: int) -> tuple[list[int], list[int]]:
    """Where to cut so that the pieces can be put in `order`, and which pieces to take.

    For the order `[3, 4, 0]` of five samples, cut at `[0, 1, 3, 5]`, and take the pieces 2 and 0.
    """
    positions = np.asarray(order, np.int64)
    breaks = np.flatnonzero(np.diff(positions) != 1)
    bounds = np.unique([0, size, positions[0], positions[-1] + 1, *positions[breaks + 1], *(positions[breaks] + 1)])
    return bounds.tolist(), np.searchsorted(bounds, positions[np.isin(positions, bounds)]).tolist()


def concat(parts: Sequence[Flat | Key], maps: Sequence[RowMap], pad: Callable[[list[Any], int], Sequence[Any]]) -> Any:
    """Undo `cut`. `maps` has each shard's `RowMap`, and `pad` brings tensors to one shape beside an axis."""
    first, rule = parts[0], parts[0].group.rule
    if isinstance(first, Key) and rule.index is None:
        return _joined(first, 0, _continued_offsets(parts, maps))
    # With one row, a shape of (1, 1) fits either axis, so the other shards decide.
    axis = max((rows.starts[-1] != 1, _checked_axis(part, rows)) for part, rows in zip(parts, maps, strict=True))[1]
    values = pad([part.obj for part in parts], axis)
    sizes = [len(rows.starts) - 1 for rows in maps]
    if isinstance(first, Key):
        firsts = itertools.accumulate(sizes, initial=0)
        values = [shifted(value, start, rule.column) for value, start in zip(values, firsts, strict=False)]
    joined = _joined(first, axis, values)
    if not rule.blocks:
        return joined
    # Every shard's first block comes before any shard's second.
    shards_rows = torch.arange(sum(sizes) * rule.blocks).split([size * rule.blocks for size in sizes])
    order = torch.cat([rows.reshape(rule.blocks, size) for rows, size in zip(shards_rows, sizes, strict=True)], 1)
    return select(Part(joined, first.path, first.handler, first.along), axis, order.flatten())


def _continued_offsets(keys: Sequence[Flat | Key], maps: Sequence[RowMap]) -> list[Any]:
    """Each shard's offsets or ends, counted on from the rows of the shards before it."""
    group, has_total = keys[0].group, len(keys[0].obj) == len(maps[0].starts)
    if group.rule.offsets is not None and not has_total and not group.flats:
        raise Refusal("these offsets leave out the total, so give their rule to the part whose rows they divide too.")
    totals = itertools.accumulate((rows.starts[-1] for rows in maps), initial=0)
    first, *later = (shifted(key.obj, total) for key, total in zip(keys, totals, strict=False))
    # A shard's total is the next one's first offset.
    return [first, *(offsets[1:] if has_total else offsets for offsets in later)]


def shifted(numbers: Any, amount: int, column: int | None = None) -> Any:
    """A tensor, array or list with `amount` added to each number, or only to those in `column`."""
    if column is not None:
        matrix = numbers.copy() if isinstance(numbers, np.ndarray) else numbers.clone()
        matrix[:, column] = shifted(numbers[:, column], amount)
        return matrix
    if isinstance(numbers, list | tuple):
        return type(numbers)(number + amount for number in numbers)
    if amount <= 0:
        return numbers - (-amount)  # an unsigned dtype takes no negative number
    narrow = torch.as_tensor(numbers)
    if narrow.itemsize < 4 and narrow.numel() and int(narrow.max()) + amount > _largest_whole_number(narrow.dtype):
        raise Refusal(f"joined, its numbers would be too large for {numbers.dtype}. Give it a wider dtype.")
    return numbers + amount


def _largest_whole_number(dtype: torch.dtype) -> int:
    return int(2 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max
