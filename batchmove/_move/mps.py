"""Explain a move that fails because MPS has no float64."""

from typing import Any

import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import places_in
from batchmove._core.paths import as_pattern, show
from batchmove._core.patterns import Rule
from batchmove._core.routes import Routes


def refuse_float64(batch: Any, routes: Routes, rule: Rule | None, cause: Exception) -> None:
    """Explain a failed move to MPS, if a float64 tensor is the reason."""
    for place in places_in(batch, routes, rule, enter=lambda place: not place.kept):
        if isinstance(place.obj, torch.Tensor) and not place.kept:
            cast = place.rule.dtype if place.rule and place.obj.is_floating_point() else None
            if (cast or place.obj.dtype) is torch.float64:
                pattern = as_pattern(place.path)
                raise BatchMoveError(
                    f"cannot move {show(place.path)} to MPS, which has no float64.\n"
                    f"Cast it with dtype={{{pattern}: torch.float32}}, or leave it with keep=[{pattern}]."
                ) from cause
