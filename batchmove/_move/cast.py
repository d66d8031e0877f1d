"""The walk that applies `dtype` rules and leaves every tensor on its device."""

import torch

from batchmove._core import walk
from batchmove._core.paths import Path
from batchmove._core.routes import Routes


def cast_tensor(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor if dtype is None else tensor.to(dtype)


class Cast(walk.Walk):
    verb = "cast"

    def __init__(self, routes: Routes, prefix: Path = ()) -> None:
        super().__init__(routes.opening, cast_tensor, prefix)
