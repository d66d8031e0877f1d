"""Cut and join sparse tensors. Each shard is a copy, in the layout of the original."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core.errors import Refusal
from batchmove._core.handler import Bounds


def take_each(tensor: torch.Tensor, bounds: Bounds, axis: int) -> list[torch.Tensor]:
    spans, axis = itertools.pairwise(bounds), axis % tensor.ndim
    if _is_batched(tensor, axis):
        members = _members(tensor)
        return [_from_members([m.narrow(axis, a, b - a).contiguous() for m in members], tensor) for a, b in spans]
    coo = tensor.to_sparse_coo()
    return [relayout(coo.index_select(axis, torch.arange(a, b, device=tensor.device)), tensor) for a, b in spans]


def concat(shards: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
    if not _is_batched(shards[0], axis):
        return relayout(torch.cat([shard.to_sparse_coo() for shard in shards], axis), shards[0])
    filled = [_members(shard) for shard in shards if shard.size(axis)] or [_members(shards[0])]
    if len({indices.size(-1) for _, indices, _ in filled}) > 1:
        raise Refusal("the shards' matrices differ in their number of values, which its layout forbids. Use COO.")
    return _from_members([torch.cat(column, axis) for column in zip(*filled, strict=True)], shards[0])


def relayout(coo: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A sparse COO tensor in the layout of `like`."""
    if like.layout is torch.sparse_coo:
        return coo.coalesce() if like.is_coalesced() else coo
    blocks = like.values().shape[1:3] if like.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    if blocks is not None and any(size % block for size, block in zip(coo.shape, blocks, strict=False)):
        raise Refusal(f"that would cut through its blocks of {tuple(blocks)}. Use the COO or CSR layout.")
    return coo.to_sparse(layout=like.layout, blocksize=blocks)


def _is_batched(tensor: torch.Tensor, axis: int) -> bool:
    """Whether it is a stack of compressed matrices, such as CSR. Those can be cut only between the matrices."""
    batch_axes = tensor.ndim - tensor.sparse_dim() - tensor.dense_dim()
    if 0 < batch_axes <= axis:
        raise Refusal(f"axis {axis} is inside its matrices, which its layout cannot cut. Use the COO layout.")
    return batch_axes > 0


def _members(tensor: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _from_members(members: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    pointers, indices, values = members
    size = (*pointers.shape[:-1], *like.shape[pointers.ndim - 1 :])
    return torch.sparse_compressed_tensor(
        pointers, indices, values, size, layout=like.layout, device=like.device, check_invariants=False
    )
