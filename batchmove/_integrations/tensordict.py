"""TensorDict and tensorclass. Nothing here imports tensordict.

Their own `.to` moves every entry, so a `keep` rule could not reach one, and nothing could be packed. They are opened
instead. Rebuilding must then do what that `.to` does: put the `device` right, and share no lock with the original.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.handler import FIRST_AXIS, Along, Bounds, Children, ExtendedHandler, Samples
from batchmove._core.integration import Integration, library_of
from batchmove._handlers.splitter import refuse_rules_inside


class _Collection(ExtendedHandler):
    """Cutting and joining are tensordict's own, which keep `batch_size` and the names right."""

    name = "tensordict"

    def samples(self, obj: Any, along: Along) -> Samples:
        has_the_axis = -len(obj.batch_size) <= along.axis < len(obj.batch_size)
        return Samples.OWN if has_the_axis else Samples.IN_CHILDREN

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return int(obj.batch_size[along.axis])

    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        refuse_rules_inside(obj, along)
        before = (slice(None),) * (along.axis % len(obj.batch_size))
        return [obj[(*before, slice(a, b))] for a, b in itertools.pairwise(bounds)]

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        return torch.cat(list(shards), along.axis)


class TensorDict(_Collection):
    """Its children are its entries."""

    def flatten(self, obj: Any) -> Children:
        return obj._tensordict  # type: ignore[no-any-return]

    def rebuild(self, obj: Any, children: Children) -> Any:
        # The constructor would copy and sync whatever is not on `device`.
        new = object_state.clone(obj, _tensordict=dict(children))
        if obj.is_locked:  # a lock ties nested tensordicts to their parents, so the two must share none
            nested = {key: child for key, child in children.items() if not isinstance(child, torch.Tensor)}
            new._tensordict.update({key: child.clone(False) for key, child in nested.items()})
        state = vars(new)
        for name in [name for name in state if "lock" in name or name in ("_cache", "_consolidated", "_last_op")]:
            del state[name]
        if obj.is_shared() or obj.is_memmap():
            state.update(_is_shared=False, _is_memmap=False)
        if obj.device is not None:
            devices = {child.device for child in children.values() if not _holds_no_tensor(child)}
            state["_device"] = devices.pop() if len(devices) == 1 else None
        return new.lock_() if obj.is_locked else new


def _holds_no_tensor(child: Any) -> bool:
    return not isinstance(child, torch.Tensor) and next(iter(child.values(True, True)), None) is None


class LazyStack(_Collection):
    """Its children are the tensordicts that it stacks."""

    def flatten(self, obj: Any) -> Children:
        return dict(enumerate(obj.tensordicts))

    def rebuild(self, obj: Any, children: Children) -> Any:
        return object_state.clone(obj, tensordicts=list(children.values()), _cache=None)


class TensorClass(_Collection):
    """Its children are the entries of the tensordict inside, and its fields that are no tensors."""

    name = "tensorclass"

    def flatten(self, obj: Any) -> Children:
        inner = vars(obj)["_tensordict"]
        return {**_handler(inner).flatten(inner), **vars(obj)["_non_tensordict"]}

    def rebuild(self, obj: Any, children: Children) -> Any:
        inner, others = vars(obj)["_tensordict"], vars(obj)["_non_tensordict"]
        handler = _handler(inner)
        inner = handler.rebuild(inner, {key: children[key] for key in handler.flatten(inner)})
        return object_state.clone(obj, _tensordict=inner, _non_tensordict={key: children[key] for key in others})


def _handler(inner: Any) -> ExtendedHandler:
    return LazyStack() if "tensordicts" in vars(inner) else TensorDict()


def _is_tensorclass(cls: type) -> bool:
    """They have no common base. Each is given a `.to`, unless its author wrote one, which we then leave to it."""
    return "_is_tensorclass" in vars(cls) and library_of(vars(cls).get("to")) in ("tensordict", "")


INTEGRATION = Integration(
    handlers={
        "tensordict._td.TensorDict": lambda cls: TensorDict(),
        "tensordict._lazy.LazyStackedTensorDict": lambda cls: LazyStack(),
        _is_tensorclass: lambda cls: TensorClass(),
    }
)
