"""torch's own types whose samples are not plain rows: `PackedSequence`, `DTensor` and flex attention's `BlockMask`.

A `PackedSequence` of three texts, for one, holds their first tokens, then their second, and so on. Cutting its `data`
in two would give each shard a part of every text.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils import rnn

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Bounds, Children, ExtendedHandler, Samples
from batchmove._core.integration import Integration, named
from batchmove._handlers.splitter import Splitter, refuse_empty_shards, refuse_rules_inside
from batchmove._handlers.tensors import TENSOR_ROWS, TensorRows
from batchmove._pickles import lasting


class PackedSequence(ExtendedHandler):
    """`batch_sizes` is no child: torch needs it on the host."""

    name = "PackedSequence"

    def flatten(self, obj: Any) -> Children:
        return {name: getattr(obj, name) for name in ("data", "sorted_indices", "unsorted_indices")}

    def rebuild(self, obj: Any, children: Children) -> Any:
        parts = children["data"], obj.batch_sizes, children["sorted_indices"], children["unsorted_indices"]
        return tuple.__new__(type(obj), parts)

    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.OWN

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return int(obj.batch_sizes[0])

    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        refuse_empty_shards(bounds, "a PackedSequence")
        sequences = _unpack(obj)
        return [_pack(obj, sequences[a:b], obj.sorted_indices is None) for a, b in itertools.pairwise(bounds)]

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        sequences = [sequence for shard in shards for sequence in _unpack(shard)]
        in_order = all(len(a) >= len(b) for a, b in itertools.pairwise(sequences))
        return _pack(shards[0], sequences, in_order and shards[0].sorted_indices is None)


def _unpack(packed: rnn.PackedSequence) -> list[torch.Tensor]:
    padded, lengths = rnn.pad_packed_sequence(packed, batch_first=True)
    return [row[:length] for row, length in zip(padded, lengths.tolist(), strict=True)]


def _pack(like: Any, sequences: list[torch.Tensor], is_sorted: bool) -> Any:
    return tuple.__new__(type(like), rnn.pack_sequence(sequences, enforce_sorted=is_sorted))


class DTensorRows(TensorRows):
    """Slicing a `DTensor` along its sharded axis replicates it, so its placements are put back."""

    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        return [_placed_like(obj, piece) for piece in super().take_each(obj, bounds, along)]

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        return _placed_like(shards[0], super().concat(shards, along))


def _placed_like(original: Any, result: Any) -> Any:
    pairs = zip(original.placements, result.placements, strict=True)
    return result.redistribute(placements=[now if before.is_partial() else before for before, now in pairs])


MaskMod = Callable[..., torch.Tensor]


class BlockMask(Splitter):
    """Its `mask_mod` is a function of the sample's number, so a shard that starts at sample 2 needs one that adds 2."""

    def samples(self, obj: Any, along: Along) -> Samples:
        if obj.kv_indices.ndim < 4:
            return Samples.NOWHERE
        return Samples.OWN_OR_SHARED if self.size(obj) == 1 else Samples.OWN  # made with B=None, it broadcasts

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return len(obj.kv_indices)

    def take(self, obj: Any, start: int, stop: int, along: Along = FIRST_AXIS) -> Any:
        refuse_rules_inside(obj, along)
        rows = {name: tensor[start:stop] for name, tensor in self._tensors(obj).items()}
        function, first = _unshifted(obj.mask_mod)
        return object_state.clone(obj, mask_mod=_shifted(function, first + start), **rows)

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        if len({(tuple(s.seq_lengths), tuple(s.BLOCK_SIZE), tuple(self._tensors(s))) for s in shards}) > 1:
            raise Refusal("the shards' masks differ in their lengths or blocks. Make one mask for the whole batch.")
        rows = {name: TENSOR_ROWS.concat([getattr(s, name) for s in shards]) for name in self._tensors(shards[0])}
        sizes = [self.size(shard) for shard in shards]
        return object_state.clone(shards[0], mask_mod=_joined([shard.mask_mod for shard in shards], sizes), **rows)

    def _tensors(self, obj: Any) -> dict[str, torch.Tensor]:
        values = object_state.attributes(obj).items()
        return {name: v for name, v in values if isinstance(v, torch.Tensor) and len(v) == self.size(obj)}


@lasting("shifted_mask")
def _shifted_mask(function: MaskMod, first: int, sample: Any, head: Any, query: Any, key: Any) -> torch.Tensor:
    return function(sample + first, head, query, key)


@lasting("joined_mask")
def _joined_mask(parts: tuple[tuple[MaskMod, int, int], ...], sample: Any, head: Any, query: Any, key: Any) -> Any:
    """Each function is asked about every sample, since a mask cannot branch. Only the answer for its own counts."""
    result = None
    for function, start, size in parts:
        answer = function((sample - start).clamp(0, size - 1), head, query, key)
        result = answer if result is None else torch.where(sample >= start, answer, result)
    return result


def _shifted(function: MaskMod, first: int) -> MaskMod:
    return functools.partial(_shifted_mask, function, first) if first else function


def _unshifted(function: MaskMod) -> tuple[MaskMod, int]:
    if isinstance(function, functools.partial) and function.func is _shifted_mask:
        return function.args[0], function.args[1]
    return function, 0


def _joined(functions: list[MaskMod], sizes: list[int]) -> MaskMod:
    starts = list(itertools.accumulate(sizes, initial=0))
    origins = {(base, first - start) for (base, first), start in zip(map(_unshifted, functions), starts, strict=False)}
    if len(origins) == 1:  # they were cut from one mask, and are in order
        return functions[0]
    return functools.partial(_joined_mask, tuple(zip(functions, starts, sizes, strict=False)))


INTEGRATION = Integration(
    handlers={"torch.nn.utils.rnn.PackedSequence": lambda cls: PackedSequence()},
    splitters={
        "torch.nn.attention.flex_attention.BlockMask": BlockMask,
        named("torch", "DTensor"): lambda inner: DTensorRows(),
    },
)
