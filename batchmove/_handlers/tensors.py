"""Rows of tensors and arrays of every layout."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core.errors import Refusal
from batchmove._core.handler import Bounds


def relayout(coo: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A sparse COO tensor in the layout of `like`."""
    if like.layout is torch.sparse_coo:
        return coo.coalesce() if like.is_coalesced() else coo
    blocks = like.values().shape[1:3] if like.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    if blocks is not None and any(size % block for size, block in zip(coo.shape, blocks, strict=False)):
        raise Refusal(f"that would cut through its blocks of {tuple(blocks)}. Use the COO or CSR layout.")
    return coo.to_sparse(layout=like.layout, blocksize=blocks)


def cut_rows(value: Any, bounds: Bounds, axis: int) -> Sequence[Any]:
    """Views where the layout has them, copies otherwise."""
    spans = list(itertools.pairwise(bounds))
    if isinstance(value, np.ndarray):
        return np.split(value, bounds[1:-1], axis)
    if value.is_nested:
        rows = _nested_rows(value, axis)
        return [torch.nested.as_nested_tensor(rows[a:b], layout=value.layout) for a, b in spans]
    if value.layout is torch.strided:
        return [value.narrow(axis, a, b - a) for a, b in spans]
    coo = value.to_sparse_coo()
    return [relayout(coo.index_select(axis, torch.arange(a, b, device=value.device)), value) for a, b in spans]


def join_rows(values: Sequence[Any], axis: int) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor) and first.is_nested:
        rows = [row for value in values for row in _nested_rows(value, axis)]
        return torch.nested.as_nested_tensor(rows, layout=first.layout)
    shapes = [tuple(value.shape) for value in values]
    if not -first.ndim <= axis < first.ndim:
        raise Refusal(f"it has no axis {axis}: its shape is {shapes[0]}. Correct its dims rule.")
    axis %= first.ndim
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise Refusal(
            f"the shards have the shapes {', '.join(map(str, shapes[:8]))}, which do not join along axis "
            f"{axis}. Pad them to one shape, or name the batch axis in dims (output_dims in DataParallel)."
        )
    if isinstance(first, np.ndarray):
        return (np.ma if isinstance(first, np.ma.MaskedArray) else np).concatenate(values, axis)
    if first.layout is torch.strided:
        return torch.cat(list(values), axis)
    return relayout(torch.cat([value.to_sparse_coo() for value in values], axis), first)


def _nested_rows(value: torch.Tensor, axis: int) -> list[torch.Tensor]:
    if axis != 0:
        raise Refusal(f"a nested tensor has its samples on axis 0, not {axis}. Correct its dims rule.")
    return list(value.unbind())
