"""One line on a tensor, an array or a plain value."""

from typing import Any

import numpy as np
import torch

from batchmove import _torch_compat
from batchmove._core.paths import escape
from batchmove._diagnostics.describe.guarded import is_tensor, one_line

_LONGEST_TEXT = 60


def summary(obj: Any, shows_content: bool) -> str:
    """Empty for any other object, and for a plain value unless it `shows_content`. It calls no user's `repr`."""
    cls = type(obj)
    try:
        if is_tensor(obj):
            return _tensor_summary(obj)
        if issubclass(cls, np.ndarray):
            return f"{list(obj.shape)} {escape(str(obj.dtype))}  {size(obj.nbytes)}"
    except Exception as error:
        return f"reading it raises {one_line(error, shows_content)}"
    if not shows_content:
        return ""
    if cls in (str, bytes):
        return escape(repr(obj[:_LONGEST_TEXT])) + ("..." if len(obj) > _LONGEST_TEXT else "")
    is_short = obj is None or cls in (bool, float) or (cls is int and abs(obj) < 10**_LONGEST_TEXT)
    return repr(obj) if is_short else ""


def _tensor_summary(tensor: torch.Tensor) -> str:
    shape = f"[{tensor.size(0)}, ...] nested" if tensor.is_nested else str(list(tensor.shape))
    words = [shape, str(tensor.dtype), str(tensor.device)]
    if tensor.layout is not torch.strided or tensor.is_nested:
        words.append(str(tensor.layout))
    elif tensor.is_cpu and tensor.is_pinned():
        words.append("pinned")
    if tensor.requires_grad:
        words.append("requires_grad")
    return f"{' '.join(word.removeprefix('torch.') for word in words)}  {size(nbytes(tensor))}"


def nbytes(tensor: torch.Tensor) -> int:
    if tensor.layout is torch.sparse_coo:
        return sum(part.nbytes for part in _torch_compat.coo_parts(tensor))
    stored = tensor if tensor.layout is torch.strided or tensor.is_mkldnn else tensor.values()
    return stored.numel() * tensor.itemsize


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
