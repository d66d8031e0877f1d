"""Objects that nothing else applies to, opened by `__dict__` and `__slots__`.

A user's own batch class should move with no registration. Opening it is a guess, though, so this is the last thing that
dispatch tries, and an object with `__del__` is never copied.

Some classes list their data in `fields`, and give it through properties. A property `x` may have no setter, and read
`self._data[0]`. To give a copy a new `x`, the old value is looked for in what the object stores, and replaced there.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import CannotRebuild
from batchmove._core.handler import Children, ExtendedHandler, Traits
from batchmove._core.paths import type_name
from batchmove._core.patterns import Rule
from batchmove._core.routes import Route
from batchmove._core.walk import Walk
from batchmove._handlers.records import REGISTER, empty_copy
from batchmove._handlers.storage import STORAGE_ROUTES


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
    """The attribute `value`, less the entries whose ids are in `backing`."""
    if not backing or type(value) not in (dict, list, tuple):
        return value
    entries = value.items() if type(value) is dict else enumerate(value)
    rest = _Rest({key: item for key, item in entries if id(item) not in backing})
    return value if len(rest) == len(value) else rest


def _restored(value: Any, child: Any) -> Any:
    """Undo `_without`: the attribute `value`, with the new entries in `child`."""
    if type(child) is not _Rest:
        return child
    return value | child if type(value) is dict else type(value)(child.get(i, item) for i, item in enumerate(value))


class PlainObject(ExtendedHandler):
    """Any other object. What its `fields` names is read even through properties."""

    def __init__(self, cls: type) -> None:
        has_properties = any(isinstance(value, property) for base in cls.__mro__ for value in vars(base).values())
        computes = has_properties or object_state.definer(cls, "__getattr__") is not None
        self._class_fields = object_state.definer(cls, "fields") is not None
        self.traits = Traits(is_guess=True, rebuild_reads_values=computes)

    def _properties(self, obj: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
        """What `fields` names that is not stored under that name."""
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


# Rebuilding an object whose children are read through properties


_DEPTH = 5
"""What a property reads is usually stored in an attribute, or a little way down in one."""


class _ReplaceById(Walk):
    """Puts new objects in place of old ones, which are given by their ids."""

    def __init__(self, swaps: Mapping[int, Any]) -> None:
        super().__init__(STORAGE_ROUTES, lambda tensor, dtype=None: swaps.get(id(tensor), tensor))
        self._swaps = swaps

    def open(self, obj: Any, route: Route, rule: Rule | None, ident: int) -> Any:
        if id(obj) in self._swaps or len(self.path) >= _DEPTH:
            return self.leave(obj)
        return super().open(obj, route, rule, ident)

    def leave(self, obj: Any) -> Any:
        return self._swaps.get(id(obj), obj)

    def left_behind(self, reason: str) -> None:
        """The caller checks what each property gives afterwards."""


def rebuild_through_properties(
    obj: Any, items: Any, stored: dict[str, Any], properties: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    """A copy of `obj` in which each property gives its new value, and the names for which that failed."""
    changed = {name: (getattr(obj, name), child) for name, child in properties.items()}
    swaps = {id(old): child for old, child in changed.values() if old is not child}
    if swaps:
        ours = set(map(id, object_state.attributes(obj).values()))
        stored = _ReplaceById(swaps).run(stored, None)
        # A setter may write into an attribute that held no old value, and must not reach the original's.
        stored = stored | {
            name: copy.copy(value) for name, value in stored.items() if type(value) is dict and id(value) in ours
        }
    if items is None:
        new = object_state.assign(object_state.shell(obj), stored)
    else:
        new = object_state.remake(obj, items, stored)
    stuck = []
    for name, (old, child) in changed.items():
        if old is not child and getattr(new, name) is not child:
            try:
                object.__setattr__(new, name, child)
            except AttributeError:
                stuck.append(name)
    return new, stuck
