"""Save a failing batch, and load it again without running code from the file.

The file is `torch.save` of plain data, which `weights_only=True` accepts: a table of nodes that refer to
each other by number. An object is stored as the name of its class and what Python stores for it. Loading
looks the class up among the modules that are already imported, and calls none of its methods.
"""

import contextlib
import enum
import importlib
import io
import os
import pathlib
import pickle
import sys
import tempfile
import weakref
from collections import OrderedDict, defaultdict, deque
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, warn
from batchmove._core.paths import Path, escape, show
from batchmove._core.routes import SHARED
from batchmove._integrations import BUILT_IN_ROUTES
from batchmove._integrations.torchtext.dataset_view import DatasetView
from batchmove._mover import PLAIN
from batchmove._pickles import public
from batchmove._spawn import Pickler, libraries

FORMAT = "batchmove.batch"
VERSION = 1

_BASES = {
    base.__name__: base
    for base in (OrderedDict, defaultdict, dict, MappingProxyType, deque, list, tuple, set, frozenset)
}
_PYG_BATCH = "torch_geometric.data.batch.Batch"
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
# A class stored as a value can be called by whatever holds it, so without `trust` only these are restored.
_HARMLESS = {
    *(f"builtins.{name}" for name in ("list", "dict", "set", "int", "float", "str")),
    "torch_geometric.data.data.DataTensorAttr",
    "torch_geometric.data.data.DataEdgeAttr",
    "torch_geometric.data.feature_store.TensorAttr",
    "torch_geometric.data.graph_store.EdgeAttr",
}


def save_batch(batch: Any, path: pathlib.Path, context: dict[str, Any]) -> None:
    """Write the file whole, or not at all."""
    encoder = _Encoder()
    encoder.number(batch)
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            torch.save({"format": FORMAT, "version": VERSION, "context": context, "nodes": encoder.nodes}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        pathlib.Path(partial).unlink(missing_ok=True)


def _class_name(cls: type) -> list[str]:
    if len(cls.__bases__) == 2 and object_state.full_name(cls.__bases__[0]) == _PYG_BATCH:
        return [object_state.full_name(base) for base in cls.__bases__]  # made at run time, from these two
    return [object_state.full_name(cls)]


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _plain_tensor(tensor: Any) -> torch.Tensor:
    """Subclasses are not among the types that `weights_only=True` loads."""
    plain: torch.Tensor = (
        tensor.as_tensor() if object_state.definer(type(tensor), "as_tensor") else tensor.as_subclass(torch.Tensor)
    )
    return plain


class _Encoder:
    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self._numbers: dict[int, tuple[int, Any]] = {}

    def number(self, obj: Any) -> int:
        if id(obj) not in self._numbers:
            self._numbers[id(obj)] = len(self.nodes), obj
            self.nodes.append(node := {})
            node.update(self._leaf(obj) or self._object(obj))
        return self._numbers[id(obj)][0]

    def _leaf(self, obj: Any) -> dict[str, Any] | None:
        cls = type(obj)
        if cls in _PLAIN and (cls is not int or obj.bit_length() < 1024):  # `weights_only` reads no longer ones
            return {"kind": "value", "value": obj}
        if cls is bytes:
            return {"kind": "bytes", "data": _as_tensor(obj)}
        if isinstance(obj, torch.Tensor):
            tensor = obj.detach().to("cpu", copy=True)  # a copy, since a view would bring its whole storage
            if tensor.is_nested:
                return {
                    "kind": "nested",
                    "rows": [row.clone() for row in tensor.unbind()],
                    "jagged": tensor.layout is torch.jagged,
                }
            plain = tensor if type(tensor) is torch.Tensor else _plain_tensor(tensor)
            return {"kind": "value", "value": plain.requires_grad_(obj.requires_grad)}
        if isinstance(obj, np.ndarray | np.generic) and not obj.dtype.hasobject:
            np.save(file := io.BytesIO(), obj, allow_pickle=False)
            return {"kind": "array", "data": _as_tensor(file.getvalue()), "scalar": isinstance(obj, np.generic)}
        if isinstance(obj, pathlib.PurePath):
            return {"kind": "path", "value": str(obj)}
        if isinstance(obj, enum.Enum):
            return {"kind": "enum", "class": _class_name(cls), "name": obj.name}
        if isinstance(obj, type):
            return {"kind": "class", "class": _class_name(obj)}
        if cls is weakref.ref and id(obj()) in self._numbers:
            return {"kind": "weak", "to": self.number(obj())}
        if cls is DatasetView:
            return {"kind": "dataset", "fields": self.number(obj.layout())}
        if BUILT_IN_ROUTES[cls] is SHARED:
            return {"kind": "left out", "class": _class_name(cls)}
        return None if _is_transparent(cls) else _pickled(obj)

    def _object(self, obj: Any) -> dict[str, Any]:
        base, items = object_state.container_base(type(obj)), object_state.contents(obj)
        values = libraries.state_of(obj)
        node = {"kind": "object", "class": _class_name(type(obj)), "base": base and base.__name__}
        node["fields"] = list(getattr(type(obj), "_fields", ())) if base is tuple else []
        for part, members in (("settings", object_state.settings(obj)), ("attributes", values)):
            node[part] = named = {}
            for name, value in members.items():
                named[name] = self.number(value)
        node["keys"] = list(map(self.number, items)) if isinstance(items, dict) else None
        node["items"] = list(map(self.number, items.values() if isinstance(items, dict) else items or ()))
        return node


def _is_transparent(cls: Any) -> bool:
    """Whether an instance is nothing but its items and attributes, and harmless to make and to drop."""
    if object_state.definer(cls, "__del__") or BUILT_IN_ROUTES[cls] is SHARED:
        return False
    if object_state.container_base(cls) is not None:
        return True
    try:
        object_state.blank(cls, {})
    except TypeError:
        return False
    return object_state.has_attributes(cls)


def _pickled(obj: Any) -> dict[str, Any]:
    node = {"kind": "left out", "class": _class_name(type(obj))}
    with contextlib.suppress(Exception):
        Pickler(file := io.BytesIO()).dump(PLAIN.move(obj, "cpu") if object_state.has_attributes(type(obj)) else obj)
        return node | {"kind": "pickle", "data": _as_tensor(file.getvalue())}
    return node


@public
def load_batch(path: str | os.PathLike[str], *, trust: bool = False) -> Any:
    """Load a batch that the mixin saved in `failed_batch_dir`, on the CPU.

    An object gets its own class back if that class is already imported; otherwise it becomes a plain
    container or a `SimpleNamespace`, with a warning.

    Args:
        trust: Allow importing the modules that the file names, and unpickling the parts that are not plain
            data. Both can run any code, so pass it only for a file of your own.
    """
    name = repr(os.fspath(path))
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise BatchMoveError(f"cannot read {name}: {error.strerror or error}. Check the path.") from error
    except Exception as error:
        raise BatchMoveError(
            f"{name} is not a saved batch, or is damaged. Give a file from failed_batch_dir."
        ) from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise BatchMoveError(f"{name} is not a saved batch. Give a file from failed_batch_dir.")
    if saved.get("version") != VERSION:
        raise BatchMoveError(
            f"{name} has format version {saved.get('version')!r}, and this batchmove reads {VERSION}. "
            "Upgrade batchmove."
        )
    try:
        decoder = _Decoder(saved["nodes"], trust)
        batch = decoder.build(0, ())
    except Exception as error:
        raise BatchMoveError(f"{name} is damaged ({error!r:.200}).") from error
    if decoder.losses:
        cure = " Import their classes first." * decoder.lacks_classes
        cure += "" if trust else " If the file is your own, trust=True restores all that was saved."
        warn(f"parts of {name} are not as they were: {'; '.join(list(decoder.losses.values())[:8])}.{cure}")
    return batch


class _Decoder:
    def __init__(self, nodes: list[dict[str, Any]], trust: bool) -> None:
        self._nodes, self._trust = nodes, trust
        self._built: dict[int, Any] = {}
        self.losses: dict[str, str] = {}
        self.lacks_classes = False

    def _find(self, name: str) -> Any:
        steps = name.split(".")
        for split in range(len(steps) - 1, 0, -1):
            module = ".".join(steps[:split])
            if self._trust:
                with contextlib.suppress(ImportError):
                    importlib.import_module(module)
            found: Any = sys.modules.get(module)
            for step in steps[split:]:
                found = getattr(found, "__dict__", {}).get(step)  # not getattr: a lazy module would import
            if isinstance(found, type):
                return found
        return None

    def _class(self, node: dict[str, Any]) -> Any:
        classes = [self._find(name) for name in node["class"]]
        if len(classes) == 1 or None in classes:
            return None if None in classes else classes[0]
        batch, base = classes
        if node["class"][0] != _PYG_BATCH or not hasattr(base, "__cat_dim__"):
            return None
        return type(batch(_base_cls=base))

    def _lose(self, node: dict[str, Any], path: Path, instead: str) -> None:
        name = escape(node["class"][-1])
        self.lacks_classes |= node["kind"] in ("object", "enum")
        self.losses.setdefault(name, f"each {name}, such as {show(path)}, is {instead}")

    def build(self, number: int, path: Path) -> Any:
        if number not in self._built:
            node = self._nodes[number]
            self._built[number] = (
                self._object(node, number, path) if node["kind"] == "object" else self._leaf(node, path)
            )
        return self._built[number]

    def _leaf(self, node: dict[str, Any], path: Path) -> Any:
        kind = node["kind"]
        data = node["data"].numpy().tobytes() if "data" in node else b""
        if kind == "value":
            return node["value"]
        if kind == "bytes":
            return data
        if kind == "nested":
            return torch.nested.nested_tensor(node["rows"], layout=torch.jagged if node["jagged"] else torch.strided)
        if kind == "array":
            array = np.load(io.BytesIO(data), allow_pickle=False)
            return array[()] if node["scalar"] else array
        if kind == "path":
            return pathlib.Path(node["value"])
        if kind == "weak":
            target = self.build(node["to"], path)
            return weakref.ref(target) if type(target).__weakrefoffset__ else None
        if kind == "dataset":
            return DatasetView(None, self.build(node["fields"], path))
        if kind == "pickle" and self._trust:
            return pickle.loads(data)
        cls = self._class(node)
        if kind == "enum" and cls is not None and issubclass(cls, enum.Enum) and node["name"] in cls.__members__:
            return cls.__members__[node["name"]]
        if kind == "class" and cls is not None and (self._trust or node["class"][0] in _HARMLESS):
            return cls
        self._lose(node, path, "None")
        return None

    def _object(self, node: dict[str, Any], number: int, path: Path) -> Any:
        base = node["base"] and _BASES[node["base"]]
        cls = base if node["class"] == [base and object_state.full_name(base)] else self._class(node)
        known = cls is not None and object_state.container_base(cls) is base and _is_transparent(cls)
        if not known:
            cls = SimpleNamespace if base is None or node["fields"] else base
            self._lose(node, path, f"a {cls.__name__}")
        settings = {name: self.build(value, path) for name, value in node["settings"].items()}
        mutable = object_state.container_base(cls) not in object_state.IMMUTABLE
        if mutable:
            self._built[number] = object_state.blank(cls, settings if known else {})
        keys = None if node["keys"] is None else [self.build(key, path) for key in node["keys"]]
        items: Any = []
        for key, item in zip(keys or range(len(node["items"])), node["items"], strict=True):
            items.append(self.build(item, (*path, key)))
        values = {}
        for name, value in node["attributes"].items():
            values[name] = self.build(value, (*path, name))
        if keys is not None:
            items = dict(zip(keys, items, strict=True))
        if not known:
            values = values | dict(zip(node["fields"], items, strict=False)) if cls is SimpleNamespace else {}
        if mutable:
            return object_state.fill(self._built[number], items, values)
        return self._built.get(number) or object_state.make(cls, settings, items, values)
