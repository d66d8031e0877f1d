"""Records, whose children are their attributes: dataclasses, attrs, pydantic, msgspec and namespaces.

Their constructors may validate or convert, and many are frozen. So a record is rebuilt as an empty instance that is
given the new attributes.
"""

from types import SimpleNamespace
from typing import Any

from batchmove._core import object_state
from batchmove._core.errors import CannotRebuild
from batchmove._core.handler import Children, ExtendedHandler, Traits
from batchmove._core.paths import type_name

REGISTER = "Register a function that moves it: batchmove.register({}, lambda obj, device: ...)."


def empty_copy(obj: Any) -> Any:
    """An instance like `obj` to fill in. If there can be none, its tensors are left behind with a warning."""
    try:
        return object_state.shell(obj)
    except TypeError as error:
        raise CannotRebuild(f"{type_name(obj)} cannot be copied ({error}). {REGISTER.format(type_name(obj))}") from None


class RecordHandler(ExtendedHandler):
    """Every attribute is a child, whether the class declares it or not."""

    def __init__(self, name: str, cls: Any) -> None:
        self.name = name
        is_just_its_dict = cls.__new__ is object.__new__ and not object_state.slots(cls)
        self.traits = Traits(inline=object if is_just_its_dict else None)

    def flatten(self, obj: Any) -> Children:
        return object_state.attributes(obj)

    def rebuild(self, obj: Any, children: Children) -> Any:
        return object_state.assign(empty_copy(obj), children)


class SomeAttributes(ExtendedHandler):
    """For a library's class of which we know where the tensors are. Its other attributes are carried over."""

    def __init__(self, name: str, *attributes: str) -> None:
        self.name, self._attributes = name, attributes

    def flatten(self, obj: Any) -> Children:
        return {name: value for name, value in vars(obj).items() if name in self._attributes}

    def rebuild(self, obj: Any, children: Children) -> Any:
        new = object.__new__(type(obj))
        vars(new).update(vars(obj), **children)
        return new


class Pydantic(ExtendedHandler):
    """A model's extra and private attributes, which it stores in two dicts, are children beside its fields."""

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
        return object_state.assign(empty_copy(obj), values)


_MARKS = {"__dataclass_fields__": "dataclass", "__attrs_attrs__": "attrs", "__struct_fields__": "msgspec"}


def record_handler(cls: type) -> ExtendedHandler | None:
    """The handler for a record of any of these kinds, or else `None`."""
    if not object_state.has_attributes(cls):
        return None
    if "__pydantic_fields_set__" in object_state.slots(cls):
        return Pydantic()
    if name := next((name for mark, name in _MARKS.items() if object_state.definer(cls, mark)), None):
        return RecordHandler(name, cls)
    return RecordHandler("namespace", cls) if issubclass(cls, SimpleNamespace) else None
