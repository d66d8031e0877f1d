"""`torch.distributions`: the samples are the first axis of `batch_shape`.

A parameter need not have that axis. In `MultivariateNormal(loc, covariance)` all samples may share one covariance,
which then goes whole to every shard, even if its size happens to be the batch's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributions import Distribution, MixtureSameFamily, Transform

from batchmove import _torch_compat
from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Samples
from batchmove._core.integration import Integration
from batchmove._core.object_state import all_equal
from batchmove._handlers.splitter import Splitter, refuse_rules_inside

Combine = Callable[[Sequence[torch.Tensor], int], torch.Tensor]
"""Makes one tensor of the shards' versions of it. The samples' axis is given from the end, as in broadcasting."""


class Distributions(Splitter):
    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.OWN if obj.batch_shape else Samples.NOWHERE

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        if not -len(obj.batch_shape) <= along.axis < len(obj.batch_shape):
            raise Refusal(
                f"its batch_shape, {tuple(obj.batch_shape)}, has no axis {along.axis}. Correct its dims rule."
            )
        return int(obj.batch_shape[along.axis])

    def take(self, obj: Any, start: int, stop: int, along: Along = FIRST_AXIS) -> Any:
        refuse_rules_inside(obj, along)
        size = self.size(obj, along)

        def narrow(tensors: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
            (tensor,) = tensors
            return tensor.narrow(axis, start, stop - start) if _has_rows(tensor, axis, size) else tensor

        return _Remake(narrow, stop - start).distribution([obj], _from_end(obj, along.axis))

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        sizes = [self.size(shard, along) for shard in shards]

        def cat(tensors: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
            is_broadcast = not all(_has_rows(t, axis, size) for t, size in zip(tensors, sizes, strict=True))
            if is_broadcast and all_equal(tensors):
                return tensors[0]
            return torch.cat([_expanded(t, axis, size) for t, size in zip(tensors, sizes, strict=True)], axis)

        return _Remake(cat, sum(sizes)).distribution(shards, _from_end(shards[0], along.axis))


def _from_end(distribution: Distribution, axis: int) -> int:
    return axis % len(distribution.batch_shape) - len(distribution.batch_shape)


def _has_rows(tensor: torch.Tensor, axis: int, size: int) -> bool:
    return tensor.ndim >= -axis and tensor.size(axis) == size


def _expanded(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    shape = [1] * (-axis - tensor.ndim) + list(tensor.shape)
    shape[axis] = size
    return tensor.expand(shape)


class _Remake:
    """Makes one distribution of `size` samples from the shards', and from those that they are built of."""

    def __init__(self, combine: Combine, size: int) -> None:
        self._combine, self._size = combine, size
        self._made: dict[tuple[int, ...], Any] = {}

    def distribution(self, shards: Sequence[Any], axis: int) -> Any:
        first = shards[0]
        if len(first.batch_shape) < -axis:
            return self._object(shards, lambda name, value: None)
        new = self._object(shards, lambda name, value: _axis_of(first, name, value, axis))
        shape = list(first.batch_shape)
        shape[axis] = self._size
        return object_state.assign(new, {_torch_compat.BATCH_SHAPE: torch.Size(shape)})

    def _object(self, shards: Sequence[Any], axis_of: Callable[[str, Any], int | None]) -> Any:
        states = [object_state.attributes(shard) for shard in shards]
        # What only some shards have is a cached property, such as `probs` beside `logits`.
        names = [name for name in states[0] if all(name in state for state in states)]
        # `Categorical` has its logits under a second name too, and the first name knows their shape.
        names.sort(key=lambda name: name.startswith("_"))
        values = {n: self._value([state[n] for state in states], axis_of(n, states[0][n])) for n in names}
        return object_state.assign(object_state.shell(shards[0]), values)

    def _value(self, values: list[Any], axis: int | None) -> Any:
        first, key = values[0], tuple(map(id, values))
        if axis is None:
            if isinstance(first, torch.Tensor) and not all_equal(values):
                raise Refusal("the shards differ in a parameter that has no batch axis. Expand it to the batch.")
            return first
        if key not in self._made:
            self._made[key] = self._remade(values, axis)
        return self._made[key]

    def _remade(self, values: list[Any], axis: int) -> Any:
        first = values[0]
        if isinstance(first, torch.Tensor):
            return self._combine(values, axis)
        if isinstance(first, Distribution):
            return self.distribution(values, axis)
        if isinstance(first, list):
            return self._chain(list(zip(*values, strict=True)), axis)
        if isinstance(first, Transform):
            fresh = [_torch_compat.without_cache(transform) for transform in values]
            return self._object(fresh, lambda name, value: axis)
        if type(first) in (int, float) and not all_equal(values):
            raise Refusal(f"the shards differ in a setting, which is {first} in the first. Give each the same one.")
        return first

    def _chain(self, columns: list[tuple[Any, ...]], axis: int) -> list[Any]:
        """Transforms, from the last one back. One that reshapes a draw has the samples on another axis before it."""
        chain = []
        for column in reversed(columns):
            if isinstance(column[0], Transform):
                axis += column[0].codomain.event_dim - column[0].domain.event_dim
            chain.append(self._value(list(column), axis))
        return chain[::-1]


def _axis_of(owner: Distribution, name: str, value: Any, axis: int) -> int | None:
    """Where the samples are in an attribute, from the end, if they are on `axis` of the owner's `batch_shape`."""
    if isinstance(value, Distribution):
        is_mixture_weights = isinstance(owner, MixtureSameFamily) and value is owner.mixture_distribution
        return axis if is_mixture_weights else axis - max(0, len(value.batch_shape) - len(owner.batch_shape))
    if not isinstance(value, torch.Tensor):
        return axis - len(owner.event_shape)  # transforms, whose parameters broadcast against a draw
    event_axes = _torch_compat.event_axes_of_parameter(owner, name)
    if event_axes is not None:
        return axis - event_axes
    batch_axes = len(owner.batch_shape)
    return axis + batch_axes - value.ndim if value.shape[:batch_axes] == owner.batch_shape else None


INTEGRATION = Integration(splitters={lambda cls: cls is Distribution: Distributions})
