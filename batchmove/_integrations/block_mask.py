"""The `BlockMask` of flex attention.

Its `mask_mod` is a function of the sample's number. So a shard that starts at sample 2 needs one that adds 2.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Samples
from batchmove._core.integration import Integration
from batchmove._handlers.splitter import Splitter, refuse_rules_inside
from batchmove._handlers.tensors import TENSOR_ROWS
from batchmove._pickles import lasting

MaskMod = Callable[..., torch.Tensor]


class BlockMask(Splitter):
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
    is_ours = isinstance(function, functools.partial) and function.func is _shifted_mask
    return (
        (function.args[0], function.args[1]) if isinstance(function, functools.partial) and is_ours else (function, 0)
    )


def _joined(functions: list[MaskMod], sizes: list[int]) -> MaskMod:
    starts = list(itertools.accumulate(sizes, initial=0))
    origins = {(base, first - start) for (base, first), start in zip(map(_unshifted, functions), starts, strict=False)}
    if len(origins) == 1:  # they were cut from one mask, and are in order
        return functions[0]
    return functools.partial(_joined_mask, tuple(zip(functions, starts, sizes, strict=False)))


INTEGRATION = Integration(splitters={"torch.nn.attention.flex_attention.BlockMask": BlockMask})
