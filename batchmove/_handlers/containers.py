"""Dicts, lists, tuples, sets and their relatives, subclasses included.

A subclass may have a constructor of its own, and attributes beside its items. `type(obj)(items)` would fail on the one
and lose the other, so these handlers carry both over.
"""

from collections import ChainMap
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from batchmove._core import object_state
from batchmove._core.handler import Children, ExtendedHandler, Traits


class Attribute(NamedTuple):
    """The key of an attribute that has the same name as one of the container's items."""

    name: str


def with_attributes(items: dict[Any, Any], values: Mapping[str, Any]) -> dict[Any, Any]:
    """Add attributes to the items, except those that mirror an item, as in EasyDict and ModelOutput."""
    for name, value in values.items():
        if name not in items:
            items[name] = value
        elif items[name] is not value:
            items[Attribute(name)] = value
    return items


def new_attributes(values: Mapping[str, Any], children: Children) -> dict[str, Any]:
    """Undo `with_attributes`: the new value for each of the attributes in `values`."""
    return {name: children[Attribute(name) if Attribute(name) in children else name] for name in values}


class DictHandler(ExtendedHandler):
    """Exactly `dict`."""

    name = "dict"
    traits = Traits(inline=dict)

    def flatten(self, obj: Any) -> Children:
        return obj  # type: ignore[no-any-return]

    def rebuild(self, obj: Any, children: Children) -> Any:
        return dict(children)


class DictLike(ExtendedHandler):
    """A subclass of `dict`, or one of its relatives in `collections`: its items, and then its attributes."""

    name = "mapping"

    def flatten(self, obj: Any) -> Children:
        return with_attributes(object_state.contents(obj), object_state.attributes(obj))

    def rebuild(self, obj: Any, children: Children) -> Any:
        items = {key: children[key] for key in object_state.contents(obj)}
        values = new_attributes(object_state.attributes(obj), children)
        return object_state.remake(obj, items, values)


class ChainMapHandler(ExtendedHandler):
    """A ChainMap, by its visible keys. An entry that an earlier map hides is under `(position, key)`."""

    name = "mapping"

    def _keys(self, obj: Any) -> list[dict[Any, Any]]:
        """For each of its maps, the child's key for each key of that map."""
        owners = {key: position for position, part in reversed(list(enumerate(obj.maps))) for key in part}
        return [{key: key if owners[key] == n else (n, key) for key in part} for n, part in enumerate(obj.maps)]

    def flatten(self, obj: Any) -> Children:
        maps = zip(obj.maps, self._keys(obj), strict=True)
        items = {name: part[key] for part, names in maps for key, name in names.items()}
        return with_attributes(items, self._others(obj))

    def _others(self, obj: Any) -> dict[str, Any]:
        return {name: value for name, value in object_state.attributes(obj).items() if name != "maps"}

    def rebuild(self, obj: Any, children: Children) -> Any:
        maps = []
        for part, names in zip(obj.maps, self._keys(obj), strict=True):
            items = {key: children[name] for key, name in names.items()}
            maps.append(object_state.remake(part, items) if isinstance(part, dict) else items)
        return object_state.clone(obj, maps=maps, **new_attributes(self._others(obj), children))


class SequenceHandler(ExtendedHandler):
    """A list, a tuple, a deque or a subclass of one: its items by position, and then its attributes."""

    def __init__(self, name: str = "sequence", inline: type | None = None) -> None:
        self.name, self.traits = name, Traits(inline=inline)

    def _keyed(self, obj: Any) -> dict[Hashable, Any]:
        return dict(enumerate(object_state.contents(obj)))

    def flatten(self, obj: Any) -> Children:
        return with_attributes(self._keyed(obj), object_state.attributes(obj))

    def rebuild(self, obj: Any, children: Children) -> Any:
        items = [children[key] for key in self._keyed(obj)]
        values = new_attributes(object_state.attributes(obj), children)
        return object_state.remake(obj, items, values)

    def items(self, obj: Any) -> list[Any] | None:
        return object_state.contents(obj)  # type: ignore[no-any-return]

    def with_items(self, obj: Any, items: list[Any]) -> Any:
        options = object_state.settings(obj)
        if options.get("maxlen") is not None:
            options["maxlen"] = max(options["maxlen"], len(items))  # a full deque would drop samples
        return object_state.make(type(obj), options, items, object_state.attributes(obj))


ITEMS = object()
"""The key under which a list subclass shows its items, beside its attributes."""


class ItemsAndAttributes(ExtendedHandler):
    """Opens a list subclass that has attributes, since each of those may or may not be per sample."""

    def __init__(self, handler: ExtendedHandler) -> None:
        self._handler = handler

    def flatten(self, obj: Any) -> Children:
        others = {key: child for key, child in self._handler.flatten(obj).items() if type(key) is not int}
        return {ITEMS: self._handler.items(obj), **others}

    def rebuild(self, obj: Any, children: Children) -> Any:
        resized = self._handler.with_items(obj, children[ITEMS])
        others = {key: child for key, child in children.items() if key is not ITEMS}
        return self._handler.rebuild(resized, {**self._handler.flatten(resized), **others})


class NamedTupleLike(SequenceHandler):
    """Its items go by their names, and are never samples."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        super().__init__("named tuple")
        self._fields = fields

    def _keyed(self, obj: Any) -> dict[Hashable, Any]:
        items = object_state.contents(obj)
        return dict(zip(self._fields, items, strict=True) if len(items) == len(self._fields) else enumerate(items))

    def items(self, obj: Any) -> None:
        return None


class SetHandler(SequenceHandler):
    """Its members go by their position in a fixed order, and are never samples."""

    def __init__(self) -> None:
        self.name, self.traits = "set", Traits(rebuild_reads_values=True)  # members are hashed

    def _keyed(self, obj: Any) -> dict[Hashable, Any]:
        return dict(enumerate(sorted(object_state.contents(obj), key=_set_order)))

    def items(self, obj: Any) -> None:
        return None


def _set_order(item: Any) -> tuple[Any, ...]:
    """Tensors hash by address. This order is the same in every shard, so that `concat` can pair them."""
    if type(item) is torch.Tensor and item.layout is torch.strided and not item.is_nested:
        return str(item.dtype), tuple(item.shape[1:]), item.untyped_storage().data_ptr()
    return ()


def container_handler(cls: type) -> ExtendedHandler | None:
    """The handler for a class that inherits from a built-in container, or else `None`."""
    base = object_state.container_base(cls)
    if base is None:
        return ChainMapHandler() if issubclass(cls, ChainMap) else None
    if cls is dict:
        return DictHandler()
    if cls is list or cls is tuple:
        return SequenceHandler(cls.__name__, cls)
    if issubclass(base, Mapping):
        return DictLike()
    if base in (set, frozenset):
        return SetHandler()
    for names in ("_fields", "__match_args__"):  # the second is for C types, such as torch.return_types
        if base is tuple and object_state.definer(cls, names):
            return NamedTupleLike(tuple(getattr(cls, names)))
    return SequenceHandler()
