"""Turn a batch into plain data, and back.

The data is a table of nodes that refer to each other by number, with the batch at 0, so that shared parts and cycles
come back as they were. `[x, x]` is a node for the list with `"items": [1, 1]`, and a node for `x`. Each has a "kind":

- "value", "bytes", "array", "nested" and "path" need no class and refer to no other node.
- "object" is the name of a class and what Python stores for the instance. Loading calls none of the class's methods.
- "enum" and "class" are names, "weak" is a weak reference to a node, and "dataset" is a torchtext batch's fields.
- "pickle" is anything else, and is loaded only with `trust`. "left out" is shared state, or what would not pickle.

Users keep these files, so a change to a node needs a new version of the format.
"""

import contextlib
import enum
import importlib
import io
import pathlib
import pickle
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.handler import Children, ExtendedHandler
from batchmove._core.inspect import places_in
from batchmove._core.paths import Path, escape, show
from batchmove._core.routes import VALUE, Kind, Routes, opened_by
from batchmove._integrations import BUILT_IN_ROUTES
from batchmove._mover import PLAIN
from batchmove._spawn.pickler import dumps, state_of
from batchmove._torchtext.batch import DatasetView

SavedNode = dict[str, Any]
Numbers = Mapping[int, int]
"""Each part's place in the table, by its id."""

_AS_THEY_ARE = (type(None), bool, float, complex, str, torch.dtype, torch.device, torch.Size)
_MOST_BITS = 1024
"""`weights_only=True` reads no longer integer."""
_BASES = {base.__name__: base for base in object_state.CONTAINERS}


def encode(batch: Any) -> list[SavedNode]:
    """The table of nodes. A part that refers to others is "opened", and any other is "closed"."""
    handler = _Whole()
    routes = Routes(lambda cls: opened_by(handler) if _is_opened(cls) else VALUE)
    parts = {id(place.obj): place.obj for place in places_in(batch, routes, verb="save")}
    numbers = {ident: number for number, ident in enumerate(parts)}
    return [
        _opened(obj, handler.sections[ident], numbers) if ident in handler.sections else _closed(obj, numbers)
        for ident, obj in parts.items()
    ]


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
    sections = {"settings": object_state.settings(obj), "attributes": state_of(obj)}
    items = object_state.contents(obj)
    if isinstance(items, dict):
        return sections | {"keys": dict(enumerate(items)), "items": dict(enumerate(items.values()))}
    return sections | {"items": dict(enumerate(items or ()))}


def _is_opened(cls: type) -> bool:
    return cls is DatasetView or (not _is_value(cls) and _is_transparent(cls))


def _opened(obj: Any, sections: Mapping[str, Mapping[Any, Any]], numbers: Numbers) -> SavedNode:
    numbered = {name: {key: numbers[id(child)] for key, child in part.items()} for name, part in sections.items()}
    if "dataset" in numbered:
        return {"kind": "dataset", **numbered["dataset"]}
    base = object_state.container_base(type(obj))
    return {
        "kind": "object",
        "class": _names_of(type(obj)),
        "base": base and base.__name__,
        "fields": list(getattr(type(obj), "_fields", ())) if base is tuple else [],
        "settings": numbered["settings"],
        "attributes": numbered["attributes"],
        "keys": list(numbered["keys"].values()) if "keys" in numbered else None,
        "items": list(numbered["items"].values()),
    }


def _closed(obj: Any, numbers: Numbers) -> SavedNode:
    cls = type(obj)
    if node := _encode_value(obj):
        return node
    if isinstance(obj, enum.Enum):
        return {"kind": "enum", "class": _names_of(cls), "name": obj.name}
    if isinstance(obj, type):
        return {"kind": "class", "class": _names_of(obj)}
    if cls is weakref.ref and obj() is not None and id(obj()) in numbers:
        return {"kind": "weak", "to": numbers[id(obj())]}
    if not _is_shared_state(cls):
        with contextlib.suppress(Exception):
            on_host = PLAIN.move(obj, "cpu") if object_state.has_attributes(cls) else obj
            return {"kind": "pickle", "class": _names_of(cls), "data": _as_data(dumps(on_host))}
    return {"kind": "left out", "class": _names_of(cls)}


def _is_value(cls: type) -> bool:
    return cls in _AS_THEY_ARE or issubclass(cls, (torch.Tensor, np.ndarray, pathlib.PurePath))


def _as_data(raw: bytes) -> torch.Tensor:
    """Bytes are stored as a tensor, which every version of torch loads."""
    return torch.from_numpy(np.frombuffer(raw, np.uint8).copy())


def _data_of(node: SavedNode) -> bytes:
    return bytes(node["data"].numpy())


def _encode_value(obj: Any) -> SavedNode | None:
    cls = type(obj)
    if cls in _AS_THEY_ARE or (cls is int and obj.bit_length() < _MOST_BITS):
        return {"kind": "value", "value": obj}
    if cls is bytes:
        return {"kind": "bytes", "data": _as_data(obj)}
    if isinstance(obj, torch.Tensor):
        return _encode_tensor(obj)
    is_masked = isinstance(obj, np.ma.MaskedArray)  # NumPy's format has no place for the mask
    if isinstance(obj, np.ndarray | np.generic) and not (obj.dtype.hasobject or is_masked):
        np.save(file := io.BytesIO(), obj, allow_pickle=False)
        return {"kind": "array", "data": _as_data(file.getvalue()), "scalar": isinstance(obj, np.generic)}
    return {"kind": "path", "value": str(obj)} if isinstance(obj, pathlib.PurePath) else None


def _encode_tensor(original: torch.Tensor) -> SavedNode:
    tensor: Any = original.detach().to("cpu", copy=True)  # a copy, since a view would bring its whole storage
    if tensor.is_nested:
        rows = [row.clone() for row in tensor.unbind()]
        return {"kind": "nested", "rows": rows, "jagged": tensor.layout is torch.jagged}
    if type(tensor) is not torch.Tensor:  # `weights_only=True` loads no subclass
        has_own_way = object_state.definer(type(tensor), "as_tensor")
        tensor = tensor.as_tensor() if has_own_way else tensor.as_subclass(torch.Tensor)
    return {"kind": "value", "value": tensor.requires_grad_(original.requires_grad)}


class Decoder:
    """Builds the nodes of one table, each once, and notes what could not come back as it was."""

    def __init__(self, nodes: list[SavedNode], trust: bool) -> None:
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

    def _lose(self, node: SavedNode, path: Path, instead: str) -> None:
        name = escape(node["class"][-1])
        self.lacks_classes |= node["kind"] in ("object", "enum")
        self.losses.setdefault(name, f"each {name}, such as {show(path)}, is {instead}")

    def _closed(self, node: SavedNode, path: Path) -> Any:
        match node["kind"]:
            case "value":
                return node["value"]
            case "bytes":
                return _data_of(node)
            case "array":
                array = np.load(io.BytesIO(_data_of(node)), allow_pickle=False)
                return array[()] if node["scalar"] else array
            case "nested":
                layout = torch.jagged if node["jagged"] else torch.strided
                return torch.nested.nested_tensor(node["rows"], layout=layout)
            case "path":
                return pathlib.Path(node["value"])
            case "weak":
                target = self.build(node["to"], path)
                return weakref.ref(target) if type(target).__weakrefoffset__ else None  # a substitute may allow none
            case "dataset":
                return DatasetView(None, self.build(node["fields"], path))
            case "pickle" if self._trust:
                return pickle.loads(_data_of(node))
        if (named := self._class_or_member(node)) is None:
            self._lose(node, path, "None")
        return named

    def _class_or_member(self, node: SavedNode) -> Any:
        cls = _find_class(node["class"], self._trust)
        if node["kind"] == "enum" and cls is not None and issubclass(cls, enum.Enum):
            return cls.__members__.get(node["name"])
        is_safe_to_hand_out = self._trust or node["class"][0] in _HARMLESS
        return cls if node["kind"] == "class" and is_safe_to_hand_out else None

    def _object(self, node: SavedNode, number: int, path: Path) -> Any:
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

    def _own_class(self, node: SavedNode) -> Any:
        """The class that the object had, if it is at hand and safe to make."""
        base = node["base"] and _BASES[node["base"]]
        if base and node["class"] == [object_state.full_name(base)]:
            return base
        cls = _find_class(node["class"], self._trust)
        if cls is None or object_state.container_base(cls) is not base:  # it has gone, or changed since
            return None
        return cls if _is_transparent(cls) else None

    def _substitute(self, node: SavedNode, path: Path) -> type:
        """The plain class that stands in for a missing one. A named tuple's fields become attributes."""
        cls = SimpleNamespace if node["base"] is None or node["fields"] else _BASES[node["base"]]
        self._lose(node, path, f"a {cls.__name__}")
        return cls

    def _children(self, node: SavedNode, path: Path) -> Iterator[tuple[Any, int]]:
        """Each item's and attribute's key, with the number of its node."""
        keys = range(len(node["items"])) if node["keys"] is None else [self.build(key, path) for key in node["keys"]]
        yield from zip(keys, node["items"], strict=True)
        yield from node["attributes"].items()

    def _contents(self, node: SavedNode) -> tuple[Any, dict[str, Any]]:
        """The items and the attributes, once all of them are built."""
        items: Any = [self._built[number] for number in node["items"]]
        if node["keys"] is not None:
            items = dict(zip((self._built[number] for number in node["keys"]), items, strict=True))
        return items, {name: self._built[number] for name, number in node["attributes"].items()}


# Which classes a saved batch may name, and how they are found again
#
# Importing a module runs its code, and so can making or dropping an instance. A stranger's file must cause neither. So
# a class is looked for only among the modules that are already imported, and is used only if it is transparent.


_PYG_BATCH = "torch_geometric.data.batch.Batch"

_HARMLESS = {
    *(f"builtins.{name}" for name in ("list", "dict", "set", "int", "float", "str")),
    "torch_geometric.data.data.DataTensorAttr",
    "torch_geometric.data.data.DataEdgeAttr",
    "torch_geometric.data.feature_store.TensorAttr",
    "torch_geometric.data.graph_store.EdgeAttr",
}
"""A class that is stored as a value can be called by whatever holds it. Without `trust`, only these are restored."""


def _is_shared_state(cls: type) -> bool:
    return BUILT_IN_ROUTES[cls].kind is Kind.SHARED


def _is_transparent(cls: Any) -> bool:
    """Whether an instance is nothing but its items and attributes, and harmless to make and to drop."""
    if object_state.definer(cls, "__del__") or _is_shared_state(cls):
        return False
    if object_state.container_base(cls) is not None:
        return True
    try:
        object_state.blank(cls, {})
    except TypeError:
        return False
    return object_state.has_attributes(cls)


def _names_of(cls: type) -> list[str]:
    """One name; or two for a PyG batch, whose class is made at run time from `Batch` and its graphs' class."""
    is_pyg_batch = len(cls.__bases__) == 2 and object_state.full_name(cls.__bases__[0]) == _PYG_BATCH
    return [object_state.full_name(named) for named in (cls.__bases__ if is_pyg_batch else [cls])]


def _find_class(names: list[str], may_import: bool) -> Any:
    """The class that `_names_of` named, or `None`."""
    classes = [_find_one(name, may_import) for name in names]
    if None in classes:
        return None
    if len(classes) == 1:
        return classes[0]
    batch, graph = classes
    is_batch_of_graphs = names[0] == _PYG_BATCH and hasattr(graph, "__cat_dim__")
    return type(batch(_base_cls=graph)) if is_batch_of_graphs else None


def _find_one(name: str, may_import: bool) -> Any:
    """In "a.b.C.D" the module may be `a.b.C`, `a.b` or `a`."""
    steps = name.split(".")
    for split in range(len(steps) - 1, 0, -1):
        module = ".".join(steps[:split])
        if may_import:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        found: Any = sys.modules.get(module)
        for step in steps[split:]:
            found = getattr(found, "__dict__", {}).get(step)  # not getattr: a lazy module would import
        if isinstance(found, type):
            return found
    return None
