"""Compare two batches part by part, with nothing of batchmove."""

import collections
import enum
import re
import types

import numpy as np
import torch

Leaf = collections.namedtuple("Leaf", "kind device dtype shape values pinned")
_OPAQUE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType, enum.Enum)


def _leaf(tensor):
    kind, device = type(tensor).__name__, tensor.device.type
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.is_nested:
            if device == "meta":
                return Leaf(kind, device, tensor.dtype, None, None, False)
            inner, offsets = tensor._values, tensor._offsets.cpu().tolist()
            return Leaf(
                kind, device, tensor.dtype, tuple(offsets), inner.detach().cpu().double().tolist(), inner.is_pinned()
            )
        plain = tensor.as_tensor() if kind == "EdgeIndex" else tensor
        values = None if device == "meta" else plain.detach().cpu().double().tolist()
        return Leaf(
            kind,
            device,
            tensor.dtype,
            tuple(tensor.shape),
            values,
            device == "cpu" and (not plain.numel() or plain.is_pinned()),
        )


def snap(obj, path="", out=None, above=()):
    """Every part of a batch, by path."""
    out = {} if out is None else out
    if id(obj) in above:
        out[path] = "<cycle>"
        return out
    children = {}
    if isinstance(obj, torch.Tensor):
        out[path] = _leaf(obj)
        children = {} if obj.is_nested else dict(vars(obj))
    elif isinstance(obj, np.ndarray):
        out[path] = f"array {obj.dtype} {obj.tolist()}"
    elif isinstance(obj, set | frozenset):
        out[path] = repr(sorted(map(repr, obj)))
    elif isinstance(obj, (str, int, float, *_OPAQUE)) or type(obj).__module__.startswith("pandas"):
        out[path] = repr(obj)
    else:
        if isinstance(obj, dict):
            children = {str(key): value for key, value in dict.items(obj)}
        elif isinstance(obj, list | tuple):
            children = dict(enumerate(obj))
        children |= {f"@{name}": value for name, value in getattr(obj, "__dict__", {}).items()}
        is_box = children or isinstance(obj, dict | list | tuple) or hasattr(obj, "__dict__")
        out[path] = f"<{type(obj).__name__}>" if is_box else repr(obj)
    for key, child in children.items():
        snap(child, f"{path}.{key}", out, (*above, id(obj)))
    return out


def differences(case, got, want, *, device=None, dtype=None, pinned=False):
    found = []
    for path in dict.fromkeys([*want, *got]):
        a, b = got.get(path, "<absent>"), want.get(path, "<absent>")
        if re.search(case.ignore, path) or (a == b and not isinstance(a, Leaf)):
            continue
        if not (isinstance(a, Leaf) and isinstance(b, Leaf)):
            found.append(f"{path}: {str(a)[:50]} for {str(b)[:50]}")
            continue
        stays = re.search(case.host, path)
        cast = dtype if dtype and b.dtype.is_floating_point and not stays else b.dtype
        if a.kind != b.kind:
            found.append(f"{path}: a {a.kind} for a {b.kind}")
        elif a.device != (device or b.device) and not stays:
            found.append(f"{path}: on {a.device}")
        elif pinned and not a.pinned and not stays:
            found.append(f"{path}: not pinned")
        elif a.dtype != cast:
            found.append(f"{path}: {a.dtype} for {cast}")
        elif a.shape != b.shape and a.shape is not None:
            found.append(f"{path}: shape {a.shape} for {b.shape}")
        elif a.values is not None and not np.allclose(
            a.values, b.values, rtol=1e-2 if dtype else 0, atol=1e-3 if dtype else 0, equal_nan=True
        ):
            found.append(f"{path}: values {str(a.values)[:40]} for {str(b.values)[:40]}")
    return found
