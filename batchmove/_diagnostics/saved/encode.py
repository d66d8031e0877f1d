"""Turn a batch into the table of nodes."""

import contextlib
import enum
import io
import weakref
from collections.abc import Mapping
from typing import Any

from batchmove._core import object_state
from batchmove._core.handler import Children, ExtendedHandler
from batchmove._core.inspect import places_in
from batchmove._core.routes import VALUE, Routes, opened_by
from batchmove._diagnostics.saved import classes, values
from batchmove._diagnostics.saved.values import Node
from batchmove._integrations.torchtext.dataset_view import DatasetView
from batchmove._mover import PLAIN
from batchmove._spawn import Pickler, libraries

Numbers = Mapping[int, int]
"""Each part's place in the table, by its id."""


class _Whole(ExtendedHandler):
    """Shows all that an object stores, and not only its data. A child's key is `(section, name or position)`."""

    def __init__(self) -> None:
        self.sections: dict[int, dict[str, Mapping[Any, Any]]] = {}
        """For each object that was opened, by its id."""

    def flatten(self, obj: Any) -> Children:
        sections = self.sections[id(obj)] = _sections(obj)
        return {(section, key): child for section, part in sections.items() for key, child in part.items()}


def _sections(obj: Any) -> dict[str, Mapping[Any, Any]]:
    if type(obj) is DatasetView:
        return {"dataset": {"fields": obj.layout()}}
    sections = {"settings": object_state.settings(obj), "attributes": libraries.state_of(obj)}
    items = object_state.contents(obj)
    if isinstance(items, dict):
        return sections | {"keys": dict(enumerate(items)), "items": dict(enumerate(items.values()))}
    return sections | {"items": dict(enumerate(items or ()))}


def _is_opened(cls: type) -> bool:
    return cls is DatasetView or (not values.is_value(cls) and classes.is_transparent(cls))


def encode(batch: Any) -> list[Node]:
    handler = _Whole()
    routes = Routes(lambda cls: opened_by(handler) if _is_opened(cls) else VALUE)
    parts = {id(place.obj): place.obj for place in places_in(batch, routes, verb="save")}
    numbers = {ident: number for number, ident in enumerate(parts)}
    return [
        _opened(obj, handler.sections[ident], numbers) if ident in handler.sections else _closed(obj, numbers)
        for ident, obj in parts.items()
    ]


def _opened(obj: Any, sections: Mapping[str, Mapping[Any, Any]], numbers: Numbers) -> Node:
    numbered = {name: {key: numbers[id(child)] for key, child in part.items()} for name, part in sections.items()}
    if "dataset" in numbered:
        return {"kind": "dataset", **numbered["dataset"]}
    base = object_state.container_base(type(obj))
    return {
        "kind": "object",
        "class": classes.names_of(type(obj)),
        "base": base and base.__name__,
        "fields": list(getattr(type(obj), "_fields", ())) if base is tuple else [],
        "settings": numbered["settings"],
        "attributes": numbered["attributes"],
        "keys": list(numbered["keys"].values()) if "keys" in numbered else None,
        "items": list(numbered["items"].values()),
    }


def _closed(obj: Any, numbers: Numbers) -> Node:
    cls = type(obj)
    if node := values.encode_value(obj):
        return node
    if isinstance(obj, enum.Enum):
        return {"kind": "enum", "class": classes.names_of(cls), "name": obj.name}
    if isinstance(obj, type):
        return {"kind": "class", "class": classes.names_of(obj)}
    if cls is weakref.ref and obj() is not None and id(obj()) in numbers:
        return {"kind": "weak", "to": numbers[id(obj())]}
    if not classes.is_shared_state(cls):
        with contextlib.suppress(Exception):
            Pickler(file := io.BytesIO()).dump(PLAIN.move(obj, "cpu") if object_state.has_attributes(cls) else obj)
            return {"kind": "pickle", "class": classes.names_of(cls), "data": values.as_data(file.getvalue())}
    return {"kind": "left out", "class": classes.names_of(cls)}
