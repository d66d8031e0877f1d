"""Objects that nothing else applies to, opened by `__dict__` and `__slots__`.

A user's own batch class should move with no registration. Opening it is a guess, though, so this is the last thing that
dispatch tries, and an object with `__del__` is never copied.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import CannotRebuild
from batchmove._core.handler import Children, ExtendedHandler, Traits
from batchmove._core.paths import type_name
from batchmove._handlers.properties import rebuild_through_properties
from batchmove._handlers.records import REGISTER, empty_copy


def placement(value: Any) -> Any:
    """Where the tensors of a computed value are, to tell whether it followed the object that computes it."""
    if isinstance(value, torch.Tensor):
        return value.device
    if isinstance(value, list | tuple | dict):
        return [placement(item) for item in (value.values() if isinstance(value, dict) else value)]
    return None


class _Rest(dict[Any, Any]):
    """The entries of a dict or list attribute that back no property."""


def _without(value: Any, backing: set[int]) -> Any:
    if not backing or type(value) not in (dict, list, tuple):
        return value
    entries = value.items() if type(value) is dict else enumerate(value)
    rest = _Rest({key: item for key, item in entries if id(item) not in backing})
    return value if len(rest) == len(value) else rest


def _restored(value: Any, child: Any) -> Any:
    if type(child) is not _Rest:
        return child
    return value | child if type(value) is dict else type(value)(child.get(i, item) for i, item in enumerate(value))


class PlainObject(ExtendedHandler):
    """Any other object. What its `fields` names is read even through properties."""

    def __init__(self, cls: type) -> None:
        computes = object_state.definer(cls, "__getattr__") is not None or any(
            isinstance(value, property) for base in cls.__mro__ for value in vars(base).values()
        )
        self._class_fields = object_state.definer(cls, "fields") is not None
        self.traits = Traits(is_guess=True, rebuild_reads_values=computes)

    def _properties(self, obj: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
        names = getattr(obj, "fields", None) if self._class_fields else stored.get("fields")
        if not isinstance(names, Collection) or isinstance(names, str | torch.Tensor):
            return {}
        named = (name for name in names if isinstance(name, str) and name not in stored)
        return {name: value for name in named if (value := getattr(obj, name, None)) is not None}

    def flatten(self, obj: Any) -> Children:
        stored = object_state.attributes(obj)
        properties = self._properties(obj, stored)
        # An attribute that only backs a property goes by the property's name, so that one rule covers both.
        backing = {id(value) for value in properties.values() if placement(value) is not None}
        children = properties | {
            name: _without(value, backing) for name, value in stored.items() if id(value) not in backing
        }
        if isinstance(children.get("fields"), list | tuple) and all(type(n) is str for n in children["fields"]):
            del children["fields"]  # names, never one item per sample
        return children

    def rebuild(self, obj: Any, children: Children) -> Any:
        stored = object_state.attributes(obj)
        properties = {name: child for name, child in children.items() if name not in stored}
        stored = {name: _restored(value, children.get(name, value)) for name, value in stored.items()}
        if not properties:
            return object_state.assign(empty_copy(obj), stored)
        new, failed = rebuild_through_properties(obj, None, stored, properties)
        if stuck := [name for name in failed if placement(getattr(new, name)) != placement(children[name])]:
            raise CannotRebuild(f"{stuck[0]!r} is a read-only property. {REGISTER.format(type_name(obj))}", new)
        return new


class Resource(ExtendedHandler):
    """An object with `__del__`. It is read but never copied, since both copies would release the resource."""

    def __init__(self, handler: ExtendedHandler) -> None:
        self._handler = handler
        self.name = "owns a resource"

    def flatten(self, obj: Any) -> Children:
        return self._handler.flatten(obj)

    def rebuild(self, obj: Any, children: Children) -> Any:
        name = type_name(obj)
        raise CannotRebuild(f"{name} owns a resource (it has __del__), so it is not copied. {REGISTER.format(name)}")
