"""Turn the table of nodes back into a batch."""

import enum
import pickle
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from types import MappingProxyType, SimpleNamespace
from typing import Any

from batchmove._core import object_state
from batchmove._core.paths import Path, escape, show
from batchmove._diagnostics.saved import classes, values
from batchmove._diagnostics.saved.values import Node
from batchmove._integrations.torchtext.dataset_view import DatasetView

_BASES = {
    base.__name__: base
    for base in (OrderedDict, defaultdict, dict, MappingProxyType, deque, list, tuple, set, frozenset)
}


class Decoder:
    def __init__(self, nodes: list[Node], trust: bool) -> None:
        self._nodes, self._trust = nodes, trust
        self._built: dict[int, Any] = {}
        self.losses: dict[str, str] = {}
        """For each class that did not come back, a phrase that says what is in its place."""
        self.lacks_classes = False
        """Whether importing some class would have helped."""

    def build(self, number: int, path: Path) -> Any:
        if number not in self._built:
            node = self._nodes[number]
            is_object = node["kind"] == "object"
            self._built[number] = self._object(node, number, path) if is_object else self._closed(node, path)
        return self._built[number]

    def _lose(self, node: Node, path: Path, instead: str) -> None:
        name = escape(node["class"][-1])
        self.lacks_classes |= node["kind"] in ("object", "enum")
        self.losses.setdefault(name, f"each {name}, such as {show(path)}, is {instead}")

    def _closed(self, node: Node, path: Path) -> Any:
        kind = node["kind"]
        if kind in values.DECODERS:
            return values.DECODERS[kind](node)
        if kind == "weak":
            target = self.build(node["to"], path)
            return weakref.ref(target) if type(target).__weakrefoffset__ else None
        if kind == "dataset":
            return DatasetView(None, self.build(node["fields"], path))
        if kind == "pickle" and self._trust:
            return pickle.loads(values.data_of(node))
        if (named := self._class_or_member(node)) is None:
            self._lose(node, path, "None")
        return named

    def _class_or_member(self, node: Node) -> Any:
        cls = classes.find(node["class"], self._trust)
        if node["kind"] == "enum" and cls is not None and issubclass(cls, enum.Enum):
            return cls.__members__.get(node["name"])
        return cls if node["kind"] == "class" and (self._trust or node["class"][0] in classes.HARMLESS) else None

    def _object(self, node: Node, number: int, path: Path) -> Any:
        own_class = self._own_class(node)
        cls = own_class or self._substitute(node, path)
        settings = {name: self.build(value, path) for name, value in node["settings"].items()} if own_class else {}
        is_mutable = object_state.container_base(cls) not in object_state.IMMUTABLE
        if is_mutable:
            self._built[number] = object_state.blank(cls, settings)  # now, since a child may point back at it
        for key, child in self._children(node, path):
            self.build(child, (*path, key))
        items, attributes = self._contents(node)
        if cls is SimpleNamespace:
            attributes |= dict(zip(node["fields"], items, strict=False))
        elif not own_class:
            attributes = {}  # a built-in container has none
        if is_mutable:
            return object_state.fill(self._built[number], items, attributes)
        # A tuple that holds a list that holds the tuple has been built by now, on the way through the list.
        return self._built.get(number) or object_state.make(cls, settings, items, attributes)

    def _own_class(self, node: Node) -> Any:
        """The class that the object had, if it is at hand and safe to make."""
        base = node["base"] and _BASES[node["base"]]
        if base and node["class"] == [object_state.full_name(base)]:
            return base
        cls = classes.find(node["class"], self._trust)
        return cls if cls and object_state.container_base(cls) is base and classes.is_transparent(cls) else None

    def _substitute(self, node: Node, path: Path) -> type:
        cls = SimpleNamespace if node["base"] is None or node["fields"] else _BASES[node["base"]]
        self._lose(node, path, f"a {cls.__name__}")
        return cls

    def _children(self, node: Node, path: Path) -> Iterator[tuple[Any, int]]:
        """Each item's and attribute's key, with the number of its node."""
        keys = range(len(node["items"])) if node["keys"] is None else [self.build(key, path) for key in node["keys"]]
        yield from zip(keys, node["items"], strict=True)
        yield from node["attributes"].items()

    def _contents(self, node: Node) -> tuple[Any, dict[str, Any]]:
        """The items and the attributes, once all of them are built."""
        items: Any = [self._built[number] for number in node["items"]]
        if node["keys"] is not None:
            items = dict(zip((self._built[number] for number in node["keys"]), items, strict=True))
        return items, {name: self._built[number] for name, number in node["attributes"].items()}
