"""The commonest batches are counted and cut without a tree, since a training loop does that on every step.

A shortcut answers only where the tree could give no other answer and no error. Otherwise it returns `None`.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from batchmove._split.checks import may_number_rows
from batchmove._split.contract import FEW

_SCALARS = frozenset({type(None), bool, int, float, str})


def count(batch: Any, pairs_are_fields: bool) -> int | None:
    """For dicts of tensors, scalars and names, and for `[inputs, labels]` or `[images, labels, names]`."""
    kind = type(batch)
    if kind is list or kind is tuple:
        if 2 < len(batch) <= FEW:
            return _count_fields(batch, may_be_alike=kind is tuple and pairs_are_fields)
        if len(batch) != 2 or not pairs_are_fields:
            return None
        if not all(type(item) is torch.Tensor or (type(item) is dict and _holds_only_tensors(item)) for item in batch):
            return None
    elif kind is not dict:
        return None
    sizes: set[int] = set()
    if not _add_sizes(batch, sizes, 0) or len(sizes) != 1:
        return None
    return sizes.pop()


def _count_fields(fields: Sequence[Any], may_be_alike: bool) -> int | None:
    """Tensors of several kinds, or tensors beside names, cannot be samples. Nor can the items of a short tuple."""
    kinds: set[object] = set()
    sizes: set[int] = set()
    for field in fields:
        if type(field) is torch.Tensor and field.ndim:
            kinds.add((field.ndim, field.dtype))
            sizes.add(field.size(0))
        elif type(field) in (list, tuple) and set(map(type, field)) == {str}:
            kinds.add(str)
            sizes.add(len(field))
        else:
            return None
    return (sizes.pop() or None) if (may_be_alike or len(kinds) > 1) and len(sizes) == 1 else None


def _holds_only_tensors(record: dict[Any, Any]) -> bool:
    return all(type(value) is torch.Tensor for value in record.values())


def _add_sizes(parts: Any, sizes: set[int], depth: int) -> bool:
    """Add the first axis of each tensor in `parts` to `sizes`. It is false if some part needs the tree."""
    if type(parts) is dict and _may_hold_an_index(tuple(parts)):
        return False
    for value in parts.values() if type(parts) is dict else parts:
        kind = type(value)
        if kind is torch.Tensor and value.ndim:
            sizes.add(value.size(0))
        elif kind is list and sizes == {len(value)} and set(map(type, value)) == {str}:
            continue
        elif kind is dict and depth < 4:
            if not _add_sizes(value, sizes, depth + 1):
                return False
        elif kind not in _SCALARS:
            return False
    return True


def size_to_split(batch: Any) -> int | None:
    """For a dict of dense tensors, none of which is there twice."""
    if type(batch) is not dict:
        return None
    sizes: set[int] = set()
    for value in batch.values():
        is_dense = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
        if not is_dense or not value.ndim:
            return None
        sizes.add(value.size(0))
    if len(sizes) != 1 or len(set(map(id, batch.values()))) < len(batch) or _may_hold_an_index(tuple(batch)):
        return None
    return sizes.pop()


@functools.lru_cache(maxsize=256)
def _may_hold_an_index(keys: tuple[Hashable, ...]) -> bool:
    return any(map(may_number_rows, keys))


def split(batch: dict[Any, torch.Tensor], sizes: list[int]) -> list[Any]:
    """Cut a dict that `size_to_split` has accepted."""
    columns = [tensor.split_with_sizes(sizes) for tensor in batch.values()]
    return [dict(zip(batch, row, strict=False)) for row in zip(*columns, strict=False)]
