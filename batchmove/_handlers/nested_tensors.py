"""Cut and join nested tensors.

Two jagged tensors can be added only if they share one `offsets` tensor, so their shards must share one too.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core.errors import Refusal
from batchmove._core.handler import Along, Bounds


def take_each(tensor: Any, bounds: Bounds, along: Along) -> list[torch.Tensor]:
    _check_axis(along)
    if (axis := _jagged_axis(tensor)) > 1:
        return [piece.transpose(1, axis) for piece in take_each(tensor.transpose(1, axis), bounds, along)]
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


def concat(shards: Sequence[Any], along: Along) -> torch.Tensor:
    _check_axis(along)
    if (axis := _jagged_axis(shards[0])) > 1:
        return concat([shard.transpose(1, axis) for shard in shards], along).transpose(1, axis)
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


def _check_axis(along: Along) -> None:
    if along.axis != 0:
        raise Refusal(f"a nested tensor has its samples on axis 0, not {along.axis}. Correct its dims rule.")
