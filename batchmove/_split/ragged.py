"""Apply `Ragged` rules: find each sample's rows in a flat part, and renumber an index or offsets."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core.errors import Refusal
from batchmove._core.handler import Along, Bounds
from batchmove._core.paths import reraise, type_name
from batchmove._split.tree import Flat, Key, Part, RaggedGroup, Tree


class RowMap(NamedTuple):
    starts: list[int]
    """The first row of each sample, and then the number of rows."""
    order: torch.Tensor | None = None
    """Sorts the rows by sample, if the index is not sorted."""


def call_length_functions(tree: Tree, verb: str) -> None:
    for group in tree.groups:
        try:
            if callable(group.rule.lengths):
                group.lengths = group.rule.lengths(group.owner)
                if not hasattr(group.lengths, "__len__") or getattr(group.lengths, "ndim", 1) == 0:
                    raise Refusal(
                        f"its lengths function gave a {type_name(group.lengths)}. Return one for each sample."
                    )
            elif group.key is None:
                raise Refusal(f"its rule is {group.rule!r}, but the batch has no tensor or list at that path.")
        except Exception as error:
            reraise(error, verb, group.flats[0].path)


def size_by_values(tree: Tree) -> int:
    """The number of samples, where only the values of an index or of offsets can tell."""
    sizes = []
    for group in (group for group in tree.groups if isinstance(group.key, Key)):
        numbers = _numbers(group)
        if group.rule.offsets is None:
            sizes.append(int(numbers.max()) + 1 if len(numbers) else 0)
        else:
            has_total = len(numbers) > 0 and all(_axis_of(flat, int(numbers[-1])) is not None for flat in group.flats)
            sizes.append(len(numbers) - has_total)
    return max(sizes, default=0)


def row_map(group: RaggedGroup, size: int) -> RowMap:
    numbers, order = _numbers(group), None
    if group.rule.index is not None:
        if len(numbers) and int(numbers.max()) >= size:
            raise Refusal(f"the index of its {group.rule!r} goes up to {int(numbers.max())}, with {size} samples.")
        order = None if _is_sorted(numbers) else numbers.argsort(stable=True)
        numbers = torch.bincount(numbers, minlength=size)
    if group.rule.offsets is None:
        return RowMap([0, *numbers.cumsum(0).tolist()], order)
    starts = numbers.tolist()
    if len(starts) == size:  # the total is left out, as EmbeddingBag has it
        starts.append(_total(group.flats[0], starts[-1] if starts else 0) if group.flats else max(starts, default=0))
    if starts[0] != 0 or starts != sorted(starts):
        raise Refusal(f"the offsets of its {group.rule!r} must start at 0, never fall, and stay within its rows.")
    return RowMap(starts)


def _numbers(group: RaggedGroup) -> torch.Tensor:
    given = group.lengths if group.key is None else group.key.obj
    try:
        numbers = torch.as_tensor(given).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refusal(f"the numbers that its {group.rule!r} names cannot be read ({error}).") from None
    whole = numbers.flatten().long()
    if numbers.squeeze().ndim > 1 or bool((whole != numbers.flatten()).any()) or bool((whole < 0).any()):
        raise Refusal(f"its {group.rule!r} must name one row of whole numbers, none of them negative.")
    return whole


def _is_sorted(numbers: torch.Tensor) -> bool:
    return bool((numbers.diff() >= 0).all()) if len(numbers) else True


def _shape(part: Part) -> tuple[int, ...]:
    is_list = part.handler.items(part.obj) is not None
    return part.shape or (len(part.obj) if is_list else part.handler.size(part.obj),)


def _total(flat: Part, least: int) -> int:
    return next((size for size in _shape(flat) if size != 1 or least <= 1), 1)


def flat_axis(shape: Sequence[int], total: int) -> int | None:
    """The axis that has the rows. Axes of size 1 may come first, as in packed sequences of shape `(1, total)`."""
    for axis, size in enumerate(shape):
        if size == total or size != 1:
            return axis if size == total else None
    return None


def _axis_of(part: Part, total: int) -> int | None:
    shape, axis = _shape(part), part.along.axis
    if shape == (1, 1) and isinstance(part, Flat) and part.group.rule.offsets is not None:
        axis = 1  # packed sequences, of one token in all
    return axis if 0 < axis < len(shape) and shape[axis] == total else flat_axis(shape, total)


def _checked_axis(part: Flat | Key, rows: RowMap) -> int:
    axis = _axis_of(part, rows.starts[-1])
    if axis is None:
        raise Refusal(
            f"by its {part.group.rule!r} it has {rows.starts[-1]} rows, but its shape is {_shape(part)}. "
            "Correct the rule, or leave this part out of it."
        )
    return axis


def has_rows(part: Flat | Key, rows: RowMap) -> bool:
    return isinstance(part, Key) or part.is_named or len(part.obj) == rows.starts[-1]


def cut(part: Flat | Key, rows: RowMap, bounds: Bounds) -> Sequence[Any]:
    spans = list(itertools.pairwise(bounds))
    if isinstance(part, Key) and part.group.rule.offsets is not None:
        has_total = len(part.obj) == len(rows.starts)
        return [_shifted(part.obj[a : b + has_total], -rows.starts[a]) for a, b in spans]
    pieces = _take_rows(part, rows, [rows.starts[bound] for bound in bounds])
    if isinstance(part, Flat):
        return pieces
    return [_shifted(piece, -start) for piece, start in zip(pieces, bounds, strict=False)]


def _take_rows(part: Flat | Key, rows: RowMap, bounds: Bounds) -> Sequence[Any]:
    obj, axis, items = part.obj, _checked_axis(part, rows), part.handler.items(part.obj)
    if rows.order is None and items is None:
        return part.handler.take_each(obj, bounds, Along(axis, memo=part.along.memo))
    order = torch.arange(bounds[-1]) if rows.order is None else rows.order
    chosen = [order[a:b].sort().values for a, b in itertools.pairwise(bounds)]  # a shard's rows keep their order
    if items is not None:
        return [part.handler.with_items(obj, [items[row] for row in these.tolist()]) for these in chosen]
    if isinstance(obj, np.ndarray):
        return [obj.take(these.numpy(), axis) for these in chosen]
    if type(obj) is not torch.Tensor:
        raise Refusal(f"the index of its {part.group.rule!r} is not sorted. Order the rows by sample.")
    return [obj.index_select(axis, these.to(obj.device)) for these in chosen]


def concat(parts: Sequence[Flat | Key], maps: Sequence[RowMap], pad: Callable[[list[Any], int], Sequence[Any]]) -> Any:
    first, values = parts[0], [part.obj for part in parts]
    if isinstance(first, Key) and first.group.rule.offsets is not None:
        totals = itertools.accumulate((rows.starts[-1] for rows in maps), initial=0)
        values = [_shifted(value, total) for value, total in zip(values, totals, strict=False)]
        if len(first.obj) == len(maps[0].starts):  # each shard's total is the next one's first offset
            values[1:] = [value[1:] for value in values[1:]]
        axis = 0
    else:
        # With one row, a shape of (1, 1) fits either axis, so the other shards decide.
        axes = [(rows.starts[-1] != 1, _checked_axis(part, rows)) for part, rows in zip(parts, maps, strict=True)]
        axis = max(axes)[1]
        values = list(pad(values, axis))
        if isinstance(first, Key):
            counts = itertools.accumulate((len(rows.starts) - 1 for rows in maps), initial=0)
            values = [_shifted(value, count) for value, count in zip(values, counts, strict=False)]
    if first.handler.items(first.obj) is not None:
        return first.handler.with_items(first.obj, [item for value in values for item in value])
    return first.handler.concat(values, Along(axis, memo=first.along.memo))


def _shifted(numbers: Any, amount: int) -> Any:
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
