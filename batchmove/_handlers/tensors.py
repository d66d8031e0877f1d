"""Cut and join the rows of tensors and arrays, in every layout.

Slicing and `torch.cat` serve for an ordinary tensor, but not for every sparse or nested one, and they lose the
attributes of a subclass. `TensorRows` sends each of those to the module for its kind.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Bounds, ExtendedHandler, Samples
from batchmove._handlers import nested_tensors, sparse_tensors, tensor_subclasses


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
            return nested_tensors.take_each(obj, bounds, along)
        if obj.layout is not torch.strided:
            return sparse_tensors.take_each(obj, bounds, axis)
        if tensor_subclasses.has_state(obj):
            return [tensor_subclasses.take(obj, a, b, axis) for a, b in spans]
        if bounds[0] == 0 and bounds[-1] == obj.size(axis):
            return obj.split_with_sizes([b - a for a, b in spans], axis)  # type: ignore[no-any-return]
        return [obj.narrow(axis, a, b - a) for a, b in spans]

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        first = shards[0]
        if isinstance(first, torch.Tensor) and first.is_nested:
            return nested_tensors.concat(shards, along)
        axis = _checked_axis(shards, along.axis)
        if isinstance(first, np.ndarray):
            joined = (np.ma if isinstance(first, np.ma.MaskedArray) else np).concatenate(shards, axis)
            return joined if type(joined) is type(first) else joined.view(type(first))
        if first.layout is not torch.strided:
            return sparse_tensors.concat(shards, axis)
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
