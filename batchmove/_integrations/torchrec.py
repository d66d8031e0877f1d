"""torchrec's jagged types, which hold a varying number of ids for each feature of each sample.

The values lie in one flat tensor, feature by feature. So one sample's values are in as many runs as there are features,
and a shard is gathered from those. When they move, the lengths that they cache stay on the host.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Bounds, ExtendedHandler, Samples
from batchmove._core.integration import Integration
from batchmove._handlers.records import RecordHandler, SomeAttributes
from batchmove._handlers.splitter import Splitter, refuse_rules_inside


class Jagged(Splitter):
    """`JaggedTensor`: flat values, and a length for each sample."""

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return len(obj.lengths())

    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        refuse_rules_inside(obj, along)
        lengths, starts = self.lengths(obj), _starts(obj)
        size, shards = lengths.size(1), []
        for a, b in itertools.pairwise(bounds):
            spans = [(obj, starts[row * size + a], starts[row * size + b]) for row in range(len(lengths))]
            shards.append(self.make(obj, lengths[:, a:b], spans))
        return shards

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        lengths = [self.lengths(shard) for shard in shards]
        sizes = [own.size(1) for own in lengths]
        # Each shard that has samples, with where each of its features starts.
        filled = [(shard, _starts(shard)[::size]) for shard, size in zip(shards, sizes, strict=True) if size]
        spans = [(shard, starts[row], starts[row + 1]) for row in range(len(lengths[0])) for shard, starts in filled]
        return self.make(shards[0], torch.cat(lengths, 1), spans)

    def lengths(self, obj: Any) -> Any:
        """A row for each feature, and a column for each sample."""
        return obj.lengths().view(1, -1)

    def make(self, like: Any, lengths: torch.Tensor, spans: list[tuple[Any, int, int]], **more: Any) -> Any:
        """One like `like`, whose values are those of each `(source, start, stop)` in turn."""
        spans = spans or [(like, 0, 0)]
        values = torch.cat([source.values()[start:stop] for source, start, stop in spans])
        if like.weights_or_none() is not None:
            more["weights"] = torch.cat([source.weights()[start:stop] for source, start, stop in spans])
        return type(like)(values=values, lengths=lengths.flatten(), **more)


def _starts(obj: Any) -> list[int]:
    return [0, *obj.lengths().cumsum(0).tolist()]


class KeyedJagged(Jagged):
    """`KeyedJaggedTensor`: all the samples' values for the first feature, then all for the second, and so on."""

    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.OWN if obj.keys() else Samples.NOWHERE

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        inverse = obj.inverse_indices_or_none()
        return int(obj.stride() if inverse is None else inverse[1].size(1))

    def lengths(self, obj: Any) -> Any:
        if obj.variable_stride_per_key() or obj.inverse_indices_or_none() is not None:
            raise Refusal("its features have batch sizes of their own, which cannot be cut. Collate each shard itself.")
        return obj.lengths().view(len(obj.keys()), obj.stride())

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        _check_keys(shards)
        return super().concat(shards, along)

    def make(self, like: Any, lengths: torch.Tensor, spans: list[tuple[Any, int, int]], **more: Any) -> Any:
        new = super().make(like, lengths, spans, keys=like.keys(), stride=lengths.size(1))
        return new if like.length_per_key_or_none() is None else new.sync()


class Keyed(Splitter):
    """`KeyedTensor`: the features side by side in one matrix."""

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return int(obj.values().size(1 - obj.key_dim()))

    def take(self, obj: Any, start: int, stop: int, along: Along = FIRST_AXIS) -> Any:
        return self._make(obj, obj.values().narrow(1 - obj.key_dim(), start, stop - start))

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        _check_keys(shards)
        return self._make(shards[0], torch.cat([shard.values() for shard in shards], 1 - shards[0].key_dim()))

    def _make(self, like: Any, values: torch.Tensor) -> Any:
        return type(like)(like.keys(), like.length_per_key(), values, like.key_dim())


def _check_keys(shards: Sequence[Any]) -> None:
    if any(shard.keys() != shards[0].keys() for shard in shards):
        raise Refusal("the shards do not have the same features in the same order. Give each the same ones.")


def _jagged_parts(cls: type) -> ExtendedHandler:
    return SomeAttributes("torchrec", "_values", "_weights", "_lengths", "_offsets", "_inverse_indices", "_jt_dict")


INTEGRATION = Integration(
    handlers={
        "torchrec.datasets.utils.Batch": lambda cls: RecordHandler("torchrec", cls),
        "torchrec.sparse.jagged_tensor.JaggedTensor": _jagged_parts,
        "torchrec.sparse.jagged_tensor.KeyedJaggedTensor": _jagged_parts,
        "torchrec.sparse.jagged_tensor.KeyedTensor": _jagged_parts,
    },
    splitters={
        "torchrec.sparse.jagged_tensor.JaggedTensor": Jagged,
        "torchrec.sparse.jagged_tensor.KeyedJaggedTensor": KeyedJagged,
        "torchrec.sparse.jagged_tensor.KeyedTensor": Keyed,
    },
)
