"""TensorDict and tensorclass. Nothing here imports tensordict."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.patterns import Rule
from batchmove._core.routes import Bounds, Children, Opener


class _Collection(Opener):
    """Cutting and joining are tensordict's own, which keep `batch_size` and the names right."""

    name = "tensordict"

    def count(self, obj: Any, axis: int) -> int | None:
        return int(obj.batch_size[axis]) if -len(obj.batch_size) <= axis < len(obj.batch_size) else None

    def cut(self, obj: Any, bounds: Bounds, axis: int, rule: Rule | None) -> Sequence[Any]:
        if rule is not None and any(set(p.steps[used:]) - {"**"} and p.steps[used] != "**" for p, used in rule.cursors):
            raise Refusal(
                "a dims pattern points inside it, but its entries are cut together. Take that entry out of it."
            )
        before = (slice(None),) * (axis % len(obj.batch_size))
        return [obj[(*before, slice(a, b))] for a, b in itertools.pairwise(bounds)]

    def join(self, shards: Sequence[Any], axis: int, rule: Rule | None) -> Any:
        return torch.cat(list(shards), axis)


class TensorDict(_Collection):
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
    def flatten(self, obj: Any) -> Children:
        return dict(enumerate(obj.tensordicts))

    def rebuild(self, obj: Any, children: Children) -> Any:
        return object_state.clone(obj, tensordicts=list(children.values()), _cache=None)


class TensorClass(_Collection):
    name = "tensorclass"

    def flatten(self, obj: Any) -> Children:
        inner = vars(obj)["_tensordict"]
        return {**_opener(inner).flatten(inner), **vars(obj)["_non_tensordict"]}

    def rebuild(self, obj: Any, children: Children) -> Any:
        inner, others = vars(obj)["_tensordict"], vars(obj)["_non_tensordict"]
        opener = _opener(inner)
        inner = opener.rebuild(inner, {key: children[key] for key in opener.flatten(inner)})
        return object_state.clone(obj, _tensordict=inner, _non_tensordict={key: children[key] for key in others})


def _opener(inner: Any) -> Opener:
    return LazyStack() if "tensordicts" in vars(inner) else TensorDict()
