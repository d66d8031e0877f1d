"""Warnings about work that every move repeats for nothing. Each is given once."""

import weakref
from typing import Any

import torch

from batchmove._core.errors import warn
from batchmove._core.inspect import places_in, tensors_in
from batchmove._core.paths import Path, as_pattern, show, type_name
from batchmove._core.routes import Routes

_OFTEN = 3
"""How many times something must happen before it counts as happening on every step."""
_MEMORY = 1024


def _how_to_skip(batch: Any, path: Path, routes: Routes) -> str:
    for place in places_in(batch, routes, enter=lambda place: place.path == path[: len(place.path)] != path):
        if place.path == path[: len(place.path)] != path and routes[type(place.obj)].call is not None:
            name = type_name(place.obj)
            return f"It is copied to shield it from {name}.to. Register Fields(...) for {name} instead."
    return f"Skip it with keep=[{as_pattern(path)}]."


class RepeatedWaste:
    """What one `Mover` has seen happen again and again."""

    def __init__(self) -> None:
        self._walked: dict[tuple[Path, type, int], int] = {}
        self._uploaded: dict[Path, tuple[weakref.ref[torch.Tensor], int]] = {}

    def walked_in_vain(self, batch: Any, parts: list[tuple[Path, Any, int]], routes: Routes) -> None:
        if len(self._walked) > _MEMORY:
            self._walked = {key: times for key, times in self._walked.items() if times >= _OFTEN}
        named: list[Path] = []
        for path, obj, items in reversed(parts):  # outermost first
            # Not by identity: a batch from a DataLoader worker brings a new copy of the object each time.
            key = path, type(obj), items
            times = self._walked[key] = self._walked.get(key, 0) + 1
            if not path or times != _OFTEN or any(path[: len(outer)] == outer for outer in named):
                continue
            if next(tensors_in(obj, routes), None) is None:
                named.append(path)
                warn(
                    f"every move walks {show(path)}, a {type_name(obj)} of {items:,} items with no tensor in it. "
                    f"{_how_to_skip(batch, path, routes)}"
                )

    def uploaded(self, tensors: list[tuple[Path, torch.Tensor]]) -> None:
        if len(self._uploaded) > _MEMORY:
            self._uploaded.clear()
        for path, tensor in tensors:
            last, times = self._uploaded.get(path, (None, 0))
            times = times + 1 if last is not None and last() is tensor else 1
            self._uploaded[path] = weakref.ref(tensor), times
            if times == _OFTEN:
                warn(
                    f"every move copies the same tensor again: {show(path)}, of "
                    f"{tensor.numel() * tensor.itemsize / 2**20:.1f} MiB. If it is no part of the batch, leave "
                    f"it with keep=[{as_pattern(path)}], or move it once beforehand."
                )
