"""Records and plain objects, opened by `__dict__` and `__slots__`."""

from collections.abc import Collection, Mapping, MappingView, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.handler import rebuild_through_properties
from batchmove._core.paths import type_name
from batchmove._core.routes import Children, Opener, Stuck
from batchmove._handlers.containers import new_attributes, with_attributes

_REGISTER = "Register a function that moves it: batchmove.register({}, lambda obj, device: ...)."


def _shell(obj: Any) -> Any:
    try:
        return object_state.shell(obj)
    except TypeError as error:
        raise Stuck(f"{type_name(obj)} cannot be copied ({error}). {_REGISTER.format(type_name(obj))}") from None


class Record(Opener):
    def __init__(self, name: str, cls: Any) -> None:
        self.name = name
        self.inline = object if cls.__new__ is object.__new__ and not object_state.slots(cls) else None

    def flatten(self, obj: Any) -> Children:
        return object_state.attributes(obj)

    def rebuild(self, obj: Any, children: Children) -> Any:
        return object_state.assign(_shell(obj), children)


class Pydantic(Opener):
    name = "pydantic"
    _STORES = ("__pydantic_extra__", "__pydantic_private__")

    def flatten(self, obj: Any) -> Children:
        children = object_state.attributes(obj)
        children.pop("__pydantic_fields_set__", None)
        for store in self._STORES:
            children |= children.pop(store, None) or {}
        return children

    def rebuild(self, obj: Any, children: Children) -> Any:
        values = {name: children.get(name, value) for name, value in object_state.attributes(obj).items()}
        for store in self._STORES:
            if values.get(store) is not None:
                values[store] = {name: children[name] for name in values[store]}
        values["__pydantic_fields_set__"] = set(obj.__pydantic_fields_set__)
        return object_state.assign(_shell(obj), values)


def _placement(value: Any) -> Any:
    """Where the tensors of a computed value are, to tell whether it followed the object that computes it."""
    if isinstance(value, torch.Tensor):
        return value.device
    if isinstance(value, list | tuple | dict):
        return [_placement(item) for item in (value.values() if isinstance(value, dict) else value)]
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


class Plain(Opener):
    """Any other object. What its `fields` names is read even through properties."""

    guessed = True

    def __init__(self, cls: type) -> None:
        self._computes = object_state.definer(cls, "__getattr__") is not None or any(
            isinstance(value, property) for base in cls.__mro__ for value in vars(base).values()
        )
        self._class_fields = object_state.definer(cls, "fields") is not None
        self.inert = not self._computes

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
        backing = {id(value) for value in properties.values() if _placement(value) is not None}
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
            return object_state.assign(_shell(obj), stored)
        new, failed = rebuild_through_properties(obj, None, stored, properties)
        if stuck := [name for name in failed if _placement(getattr(new, name)) != _placement(children[name])]:
            raise Stuck(f"{stuck[0]!r} is a read-only property. {_REGISTER.format(type_name(obj))}", new)
        return new


class Wrapper(Opener):
    """A mapping or sequence class that keeps its items in an attribute, as UserDict and UserList do."""

    def __init__(self, cls: type, carried: tuple[str, ...] = ()) -> None:
        self._keyed = issubclass(cls, Mapping)
        self._carried = carried
        self.name = "mapping" if self._keyed else "sequence"

    def _parts(self, obj: Any) -> tuple[str | None, dict[Any, Any], dict[str, Any]]:
        """The attribute that stores the items, if one does; the items; and the other attributes."""
        values = {name: value for name, value in object_state.attributes(obj).items() if name not in self._carried}
        for name, store in values.items():
            if not isinstance(store, dict if self._keyed else list | tuple) or len(store) != len(obj):
                continue
            items = object_state.contents(store) if self._keyed else dict(enumerate(object_state.contents(store)))
            same_keys = not self._keyed or items.keys() == set(obj)
            if same_keys and all(obj[key] is item for key, item in items.items()):
                del values[name]
                return name, items, values
        return None, {}, values

    def _computed(self, obj: Any) -> dict[Any, Any]:
        items = obj.items() if self._keyed else enumerate(obj)
        return {key: item for key, item in items if _placement(item) is not None}

    def flatten(self, obj: Any) -> Children:
        store, items, values = self._parts(obj)
        return with_attributes(self._computed(obj) if store is None else items, values)

    def rebuild(self, obj: Any, children: Children) -> Any:
        store, items, values = self._parts(obj)
        values = new_attributes(values, children)
        if store is not None:
            new = {key: children[key] for key in items}
            return self._around(obj, store, new if self._keyed else list(new.values()), values)
        new = self._around(obj, None, None, values)
        if any(_placement(item) != _placement(children[key]) for key, item in self._computed(new).items()):
            raise Stuck(f"its items are not stored in its attributes. {_REGISTER.format(type_name(obj))}", new)
        return new

    def _around(self, obj: Any, store: str | None, items: Any, values: dict[str, Any]) -> Any:
        values = object_state.attributes(obj) | values
        if store is not None:
            old = values[store]
            values[store] = object_state.make(
                type(old), object_state.settings(old), items, object_state.attributes(old)
            )
        return object_state.assign(_shell(obj), values)

    def items(self, obj: Any) -> list[Any] | None:
        store, items, _ = (None, {}, {}) if self._keyed else self._parts(obj)
        return None if store is None else list(items.values())

    def with_items(self, obj: Any, items: list[Any]) -> Any:
        return self._around(obj, self._parts(obj)[0], items, {})


class Foreign(Opener):
    """A mapping or sequence written in C, which only its constructor can rebuild."""

    name = "collection"
    inert = False

    def flatten(self, obj: Any) -> Children:
        return dict(obj.items() if isinstance(obj, Mapping) else enumerate(obj))

    def rebuild(self, obj: Any, children: Children) -> Any:
        try:
            return type(obj)(dict(children) if isinstance(obj, Mapping) else list(children.values()))
        except TypeError:
            raise Stuck(f"a {type_name(obj)} cannot be rebuilt. Put its items in a list or a dict.") from None


class Resource(Opener):
    """An object with `__del__`. It is read but never copied, since both copies would release the resource."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self.name = "owns a resource"

    def flatten(self, obj: Any) -> Children:
        return self._opener.flatten(obj)

    def rebuild(self, obj: Any, children: Children) -> Any:
        name = type_name(obj)
        raise Stuck(f"{name} owns a resource (it has __del__), so it is not copied. {_REGISTER.format(name)}")


_RECORD_MARKS = {"__dataclass_fields__": "dataclass", "__attrs_attrs__": "attrs", "__struct_fields__": "msgspec"}


def object_opener(cls: type) -> Opener | None:
    has_attributes = object_state.has_attributes(cls)
    if issubclass(cls, MappingView):
        return Foreign()
    if issubclass(cls, Mapping | Sequence):
        return Wrapper(cls) if has_attributes else Foreign()
    if not has_attributes:
        return None
    if "__pydantic_fields_set__" in object_state.slots(cls):
        return Pydantic()
    name = next((name for mark, name in _RECORD_MARKS.items() if object_state.definer(cls, mark)), None)
    if name is None and not issubclass(cls, SimpleNamespace):
        return Plain(cls)
    return Record(name or "namespace", cls)
