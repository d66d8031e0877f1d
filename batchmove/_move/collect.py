"""The walk that finds the tensors which a move will copy, so that they can be sent together."""

from collections.abc import Hashable
from typing import Any

import torch

from batchmove._core.paths import Path
from batchmove._core.patterns import Rule
from batchmove._core.routes import Kind, Route, Routes
from batchmove._core.walk import Walk


def _itself(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor


class Collect(Walk):
    """It changes nothing and rebuilds nothing. Afterwards `converted` holds the tensors themselves."""

    def __init__(self, routes: Routes, prefix: Path = ()) -> None:
        super().__init__(routes, _itself, prefix)

    def visit(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        return super().visit(obj, route, rule) if route.kind in (Kind.OPEN, Kind.TENSOR) else obj


def casts_of(found: dict[Hashable, Any]) -> list[torch.dtype | None] | None:
    """The dtype that a rule gives each of the collected tensors, or `None` if no rule gives any."""
    return [key[1] if type(key) is tuple else None for key in found] if tuple in map(type, found) else None
