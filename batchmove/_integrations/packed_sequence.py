"""torch's `PackedSequence`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils import rnn

from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Bounds, Children, ExtendedHandler, Samples
from batchmove._core.integration import Integration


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
        if len(set(bounds)) < len(bounds):
            raise Refusal("a PackedSequence cannot be empty. Give no shard the size 0.")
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


INTEGRATION = Integration(handlers={"torch.nn.utils.rnn.PackedSequence": lambda cls: PackedSequence()})
