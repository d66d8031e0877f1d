"""Cut and join the rows of tensors and arrays, in every layout.

Slicing and `torch.cat` serve for an ordinary tensor, but not for every sparse or nested one: `csr[0:2]` raises. So
`TensorRows` has a way for each layout. Those two also lose a subclass's attributes, which `tensor_subclasses.py` keeps.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Bounds, ExtendedHandler, Samples
from batchmove._handlers import tensor_subclasses


class TensorRows(ExtendedHandler):
    """Shards are views where the layout has them, and copies otherwise."""

    name = "tensor"

    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.OWN if obj.ndim else Samples.NOWHERE

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return int(obj.shape[along.axis] if isinstance(obj, np.ndarray) else obj.size(along.axis))

    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        spans, axis = list(itertools.pairwise(bounds)), along.axis
        if isinstance(obj, np.ndarray):
            return [obj[(slice(None),) * (axis % obj.ndim) + (slice(a, b),)] for a, b in spans]
        if obj.is_nested:
            return _take_nested(obj, bounds, along)
        if obj.layout is not torch.strided:
            return _take_sparse(obj, bounds, axis)
        if tensor_subclasses.has_state(obj):
            return [tensor_subclasses.take(obj, a, b, axis) for a, b in spans]
        if bounds[0] == 0 and bounds[-1] == obj.size(axis):
            return obj.split_with_sizes([b - a for a, b in spans], axis)  # type: ignore[no-any-return]
        return [obj.narrow(axis, a, b - a) for a, b in spans]

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        first = shards[0]
        if isinstance(first, torch.Tensor) and first.is_nested:
            return _concat_nested(shards, along)
        axis = _checked_axis(shards, along.axis)
        if isinstance(first, np.ndarray):
            joined = (np.ma if isinstance(first, np.ma.MaskedArray) else np).concatenate(shards, axis)
            return joined if type(joined) is type(first) else joined.view(type(first))
        if first.layout is not torch.strided:
            return _concat_sparse(shards, axis)
        if tensor_subclasses.has_state(first):
            return tensor_subclasses.concat(shards, axis)
        return torch.cat(list(shards), axis)


TENSOR_ROWS = TensorRows()


def _checked_axis(shards: Sequence[Any], axis: int) -> int:
    shapes = [tuple(shard.shape) for shard in shards]
    if not -len(shapes[0]) <= axis < len(shapes[0]):
        raise Refusal(f"it has no axis {axis}: its shape is {shapes[0]}. Correct its dims rule.")
    axis %= len(shapes[0])
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise Refusal(
            f"the shards have the shapes {', '.join(map(str, shapes[:8]))}, which do not join along axis {axis}. "
            "To pad them to one shape, pass the value to pad with, as in pad=0. If the samples are on another "
            "axis, name it in dims (output_dims in DataParallel)."
        )
    return axis


# Nested tensors


def _take_nested(tensor: Any, bounds: Bounds, along: Along) -> list[torch.Tensor]:
    """Two jagged tensors can be added only if they share one `offsets` tensor, so their shards share one too."""
    _require_first_axis(along)
    if (axis := _jagged_axis(tensor)) > 1:
        return [piece.transpose(1, axis) for piece in _take_nested(tensor.transpose(1, axis), bounds, along)]
    spans = list(itertools.pairwise(bounds))
    if not _is_packed(tensor):
        rows = list(tensor.unbind())
        return [torch.nested.as_nested_tensor(rows[a:b], layout=tensor.layout) for a, b in spans]
    offsets = tensor.offsets()
    key = id(offsets), tuple(bounds)
    if key not in along.memo:
        along.memo[key] = offsets.tolist(), [offsets[a : b + 1] - offsets[a] for a, b in spans]
    starts, pieces = along.memo[key]
    return [
        _jagged(tensor.values()[starts[a] : starts[b]], piece, starts[a : b + 1])
        for (a, b), piece in zip(spans, pieces, strict=True)
    ]


def _concat_nested(shards: Sequence[Any], along: Along) -> torch.Tensor:
    _require_first_axis(along)
    if (axis := _jagged_axis(shards[0])) > 1:
        return _concat_nested([shard.transpose(1, axis) for shard in shards], along).transpose(1, axis)
    if not all(map(_is_packed, shards)):
        rows = [row for shard in shards for row in shard.unbind()]
        return torch.nested.as_nested_tensor(rows, layout=shards[0].layout)
    key = tuple(id(shard.offsets()) for shard in shards)
    if key not in along.memo:
        lengths = torch.cat([shard.offsets().diff() for shard in shards])
        along.memo[key] = torch.nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))
    values = torch.cat([shard.values()[shard.offsets()[0] : shard.offsets()[-1]] for shard in shards])
    return _jagged(values, along.memo[key], along.memo[key].tolist())


def _jagged(values: torch.Tensor, offsets: torch.Tensor, starts: list[int]) -> torch.Tensor:
    lengths = [stop - start for start, stop in itertools.pairwise(starts)] or [0]
    return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))


def _jagged_axis(tensor: Any) -> int:
    """It is 2 after the transposition that attention makes, to `(batch, heads, tokens, width)`."""
    sizes = tensor.shape if tensor.layout is torch.jagged else ()
    return next((axis for axis, size in enumerate(sizes) if not isinstance(size, int)), 1)


def _is_packed(tensor: Any) -> bool:
    """Whether it is jagged, with no gaps between its samples."""
    return tensor.layout is torch.jagged and tensor.lengths() is None


def _require_first_axis(along: Along) -> None:
    if along.axis != 0:
        raise Refusal(f"a nested tensor has its samples on axis 0, not {along.axis}. Correct its dims rule.")


# Sparse tensors


def _take_sparse(tensor: torch.Tensor, bounds: Bounds, axis: int) -> list[torch.Tensor]:
    """Each shard is a copy, in the layout of the original."""
    spans, axis = itertools.pairwise(bounds), axis % tensor.ndim
    if _is_batched(tensor, axis):
        members = _members(tensor)
        return [_from_members([m.narrow(axis, a, b - a).contiguous() for m in members], tensor) for a, b in spans]
    coo = tensor.to_sparse_coo()
    return [relayout(coo.index_select(axis, torch.arange(a, b, device=tensor.device)), tensor) for a, b in spans]


def _concat_sparse(shards: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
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


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values lie in one storage by its strides, unlike those of a sparse, nested or quantized tensor."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
