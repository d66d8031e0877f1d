"""The nodes that need no class and refer to no other node: numbers, text, tensors, arrays and paths."""

import io
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state

Node = dict[str, Any]

_AS_THEY_ARE = (type(None), bool, float, complex, str, torch.dtype, torch.device, torch.Size)
_MOST_BITS = 1024
"""`weights_only=True` reads no longer integer."""


def is_value(cls: type) -> bool:
    return cls in _AS_THEY_ARE or issubclass(cls, (torch.Tensor, np.ndarray, pathlib.PurePath))


def as_data(raw: bytes) -> torch.Tensor:
    """Bytes are stored as a tensor, which every version of torch loads."""
    return torch.from_numpy(np.frombuffer(raw, np.uint8).copy())


def data_of(node: Node) -> bytes:
    return bytes(node["data"].numpy())


def encode_value(obj: Any) -> Node | None:
    cls = type(obj)
    if cls in _AS_THEY_ARE or (cls is int and obj.bit_length() < _MOST_BITS):
        return {"kind": "value", "value": obj}
    if cls is bytes:
        return {"kind": "bytes", "data": as_data(obj)}
    if isinstance(obj, torch.Tensor):
        return _encode_tensor(obj)
    if isinstance(obj, np.ndarray | np.generic) and not obj.dtype.hasobject:
        np.save(file := io.BytesIO(), obj, allow_pickle=False)
        return {"kind": "array", "data": as_data(file.getvalue()), "scalar": isinstance(obj, np.generic)}
    return {"kind": "path", "value": str(obj)} if isinstance(obj, pathlib.PurePath) else None


def _encode_tensor(original: torch.Tensor) -> Node:
    tensor: Any = original.detach().to("cpu", copy=True)  # a copy, since a view would bring its whole storage
    if tensor.is_nested:
        rows = [row.clone() for row in tensor.unbind()]
        return {"kind": "nested", "rows": rows, "jagged": tensor.layout is torch.jagged}
    if type(tensor) is not torch.Tensor:  # `weights_only=True` loads no subclass
        has_own_way = object_state.definer(type(tensor), "as_tensor")
        tensor = tensor.as_tensor() if has_own_way else tensor.as_subclass(torch.Tensor)
    return {"kind": "value", "value": tensor.requires_grad_(original.requires_grad)}


def _decode_array(node: Node) -> Any:
    array = np.load(io.BytesIO(data_of(node)), allow_pickle=False)
    return array[()] if node["scalar"] else array


def _decode_nested(node: Node) -> torch.Tensor:
    return torch.nested.nested_tensor(node["rows"], layout=torch.jagged if node["jagged"] else torch.strided)


DECODERS: dict[str, Callable[[Node], Any]] = {
    "value": lambda node: node["value"],
    "bytes": data_of,
    "array": _decode_array,
    "nested": _decode_nested,
    "path": lambda node: pathlib.Path(node["value"]),
}
