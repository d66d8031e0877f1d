"""Registrations that the user made with torch's pytree or with optree.

Whoever has told `torch.export` how their class comes apart should not have to tell us again. Both registries are only
read, and each entry is adapted to a handler.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from batchmove import _torch_compat
from batchmove._core import object_state
from batchmove._core.handler import Children, ExtendedHandler, Traits
from batchmove._core.integration import Integration, library_of

_Flatten = Callable[[Any], tuple[Sequence[Any], Any, Sequence[Hashable] | None]]


class Pytree(ExtendedHandler):
    name = "pytree"
    traits = Traits(rebuild_reads_values=True)

    def __init__(self, flatten: _Flatten, unflatten: Callable[[list[Any], Any], Any]) -> None:
        self._flatten, self._unflatten = flatten, unflatten

    def flatten(self, obj: Any) -> Children:
        children, _, keys = self._flatten(obj)
        if keys is None:  # the registration gives no names, but the object may
            names = {id(value): name for name, value in object_state.attributes(obj).items()}
            keys = [names.pop(id(child), index) for index, child in enumerate(children)]
        return dict(zip(keys, children, strict=True))

    def rebuild(self, obj: Any, children: Children) -> Any:
        return self._unflatten(list(children.values()), self._flatten(obj)[1])


def _registered(cls: type) -> ExtendedHandler | None:
    if library_of(cls) in ("builtins", "collections", "torch"):
        return None  # the libraries' own registrations, which lose state that ours keep
    return _from_torch(cls) or _from_optree(cls)


def _from_torch(cls: type) -> ExtendedHandler | None:
    node = _torch_compat.pytree_node(cls)
    if node is None:
        return None

    def flatten(obj: Any) -> tuple[Sequence[Any], Any, Sequence[Hashable] | None]:
        if node.flatten_with_keys_fn is None:
            children, context = node.flatten_fn(obj)
            return children, context, None
        pairs, context = node.flatten_with_keys_fn(obj)
        keys = [next(iter(object_state.attributes(key).values()), key) for key, _ in pairs]
        return [child for _, child in pairs], context, keys

    return Pytree(flatten, node.unflatten_fn)


def _from_optree(cls: type) -> ExtendedHandler | None:
    # optree's public lookup needs the namespace, which only the user knows.
    nodes = getattr(sys.modules.get("optree.registry"), "_NODETYPE_REGISTRY", {})
    node = next((node for node in list(nodes.values()) if node.type is cls), None)
    if node is None:
        return None

    def flatten(obj: Any) -> tuple[Sequence[Any], Any, Sequence[Hashable] | None]:
        children, context, *keys = node.flatten_func(obj)
        return list(children), context, list(keys[0]) if keys and keys[0] is not None else None

    return Pytree(flatten, lambda children, context: node.unflatten_func(context, children))


INTEGRATION = Integration(pytree=_registered)
