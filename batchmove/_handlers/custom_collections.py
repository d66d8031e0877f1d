"""Mappings and sequences that do not inherit from a built-in container.

There is no general way to make such a class from its items. Most keep them in an attribute, as `UserDict` does, so the
handler looks for that attribute, and replaces it in a copy.
"""

from collections.abc import Mapping, MappingView, Sequence
from typing import Any

from batchmove._core import object_state
from batchmove._core.errors import CannotRebuild
from batchmove._core.handler import Children, ExtendedHandler, Traits
from batchmove._core.paths import type_name
from batchmove._handlers.containers import new_attributes, with_attributes
from batchmove._handlers.plain_objects import placement
from batchmove._handlers.records import REGISTER, empty_copy


class Wrapper(ExtendedHandler):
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
        """For a class that stores its items in no attribute: those of them that may hold a tensor."""
        items = obj.items() if self._keyed else enumerate(obj)
        return {key: item for key, item in items if placement(item) is not None}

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
        if any(placement(item) != placement(children[key]) for key, item in self._computed(new).items()):
            raise CannotRebuild(f"its items are not stored in its attributes. {REGISTER.format(type_name(obj))}", new)
        return new

    def _around(self, obj: Any, store: str | None, items: Any, values: dict[str, Any]) -> Any:
        """A copy of `obj` with `items` in the attribute `store`, and with the new attributes in `values`."""
        values = object_state.attributes(obj) | values
        if store is not None:
            values[store] = object_state.remake(values[store], items)
        return object_state.assign(empty_copy(obj), values)

    def items(self, obj: Any) -> list[Any] | None:
        store, items, _ = (None, {}, {}) if self._keyed else self._parts(obj)
        return None if store is None else list(items.values())

    def with_items(self, obj: Any, items: list[Any]) -> Any:
        return self._around(obj, self._parts(obj)[0], items, {})


class Foreign(ExtendedHandler):
    """A mapping or sequence written in C, which only its constructor can rebuild."""

    name = "collection"
    traits = Traits(rebuild_reads_values=True)

    def flatten(self, obj: Any) -> Children:
        return dict(obj.items() if isinstance(obj, Mapping) else enumerate(obj))

    def rebuild(self, obj: Any, children: Children) -> Any:
        try:
            return type(obj)(dict(children) if isinstance(obj, Mapping) else list(children.values()))
        except TypeError:
            raise CannotRebuild(f"a {type_name(obj)} cannot be rebuilt. Put its items in a list or a dict.") from None


def collection_handler(cls: type) -> ExtendedHandler | None:
    """The handler for any other `Mapping` or `Sequence`, or else `None`."""
    if issubclass(cls, MappingView):
        return Foreign()
    if issubclass(cls, Mapping | Sequence):
        return Wrapper(cls) if object_state.has_attributes(cls) else Foreign()
    return None
