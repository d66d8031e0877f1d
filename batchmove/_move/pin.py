"""The walk that puts a batch in pinned memory."""

from typing import Any

import torch

from batchmove._core import walk
from batchmove._core.errors import Refusal
from batchmove._core.paths import Path, as_pattern, type_name
from batchmove._core.patterns import Rule
from batchmove._core.routes import Route, Routes
from batchmove._move import packing
from batchmove._move.cast import cast_tensor
from batchmove._torch_compat import is_wrapper


def _pin(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    if not tensor.is_cpu:
        return cast_tensor(tensor, dtype)
    if tensor.is_quantized or tensor.is_mkldnn:
        return tensor  # torch cannot pin these
    if not packing.is_packable(tensor):
        is_expanded = tensor.layout is torch.strided and not tensor.is_nested and 0 in tensor.stride()
        tensor = cast_tensor(tensor.contiguous() if is_expanded else tensor, dtype)
        try:
            return tensor.pin_memory()
        except Exception:
            if is_wrapper(tensor):  # it lacks the operator, as DTensor does, and each says so in its own way
                return tensor
            raise
    if dtype is None and (not tensor.numel() or tensor.is_pinned()):
        return tensor
    return torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)  # pin_memory() fails if expanded


class Pin(walk.Walk):
    verb = "pin"

    def __init__(self, routes: Routes, modules: list[tuple[Path, Any]]) -> None:
        """The Modules that it meets are added to `modules`."""
        super().__init__(routes.opening, _pin)
        self._modules = modules

    def share(self, obj: Any) -> None:
        if isinstance(obj, torch.nn.Module):
            self._modules.append((self.path, obj))

    def call(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        raise Refusal(
            f"nothing can open a {type_name(obj)}. Register a Handler for it, "
            f"or skip it with keep=[{as_pattern(self.path)}]."
        )
