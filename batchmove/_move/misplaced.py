"""Warnings about parts that a move leaves alone, but that are not where the user would expect. Each is given once.

A Module in a batch is shared state and is not moved, so it may be on another device than the tensors beside it. A part
under `keep` may have been moved by something else already. Either would fail later, far from the cause.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from batchmove._core.errors import Seen, warn
from batchmove._core.inspect import places_in
from batchmove._core.paths import Path, as_pattern, show, type_name
from batchmove._core.patterns import Rule, step_along
from batchmove._handlers.storage import STORAGE_ROUTES

Parts = Iterable[tuple[Path, Any]]

_LOOKS = 200
"""The most parts of a kept container to look at. It may be a vocabulary, kept so as not to be walked."""


class Misplaced:
    """What one `Mover` has warned about or looked at. The items of a list count as one place."""

    def __init__(self, rule: Rule | None) -> None:
        self._rule = rule
        self._settled = Seen()

    def check_modules(self, modules: Parts, device: torch.device, is_shard: bool) -> None:
        """Warn if a Module in the batch is not on `device`, or is not of the dtype that a rule gives it."""
        for path, module in modules:
            key = "module", _place(path), type(module)
            if key not in self._settled and (fault := self._fault_of(module, path, device, is_shard)):
                self._settled.count(key)
                warn(
                    f"{show(path)} is a Module ({type_name(module)}) {fault[0]}. A Module is shared state, and is "
                    f"left as it is.\nCall its .to({fault[1]}) yourself; or, if each batch has its own, "
                    f"batchmove.register({type_name(module)}, lambda module, device: copy.deepcopy(module).to(device))."
                    f" If it is meant to stay, pass keep=[{as_pattern(path)}]."
                )

    def check_unpinned(self, modules: Parts) -> None:
        for path, module in modules:
            key = "unpinned", _place(path), type(module)
            if key not in self._settled and any(t.is_cpu and not t.is_pinned() for t in _tensors_of(module)):
                self._settled.count(key)
                warn(
                    f"{show(path)} is a Module ({type_name(module)}), which is shared state, so it is not pinned. If "
                    f"each batch has its own, register a Handler for it. If not, pass keep=[{as_pattern(path)}]."
                )

    def _fault_of(self, module: nn.Module, path: Path, device: torch.device, is_shard: bool) -> tuple[str, str] | None:
        """What is wrong with the module, and the argument of `.to` that would put it right."""
        rule = step_along(self._rule, path)
        for tensor in _tensors_of(module):
            # Shards go to every device and come back, while a Module can be on only one.
            if not _is_on(tensor, device) and (tensor.is_cpu or not is_shard):
                return f"with tensors on {tensor.device}, not {device}", repr(str(device))
            if rule is not None and (dtype := rule.cast_of(tensor)):
                return f"with tensors of {tensor.dtype}, not {dtype}", str(dtype)
        return None

    def check_kept(self, parts: Parts, device: torch.device) -> None:
        """Warn if a part that `keep` should hold on the host was on the accelerator `device` before the move."""
        for path, part in parts:
            key = "kept", _place(path), type(part)
            if key in self._settled:
                continue
            rule = step_along(self._rule, path)
            is_late = rule is not None and rule.keep and _holds_tensor_on(part, device)  # not a type's own rule
            if is_late or not isinstance(part, torch.Tensor):  # a container is looked into only once
                self._settled.count(key)
            if is_late:
                warn(
                    f"keep comes too late for {show(path)}: it is on {device} already, because something moved it "
                    "first.\nLet batchmove make the first move: with accelerate, for example, prepare the loader with "
                    "device_placement=False. If it belongs on the device, drop the keep rule."
                )


def _place(path: Path) -> Path:
    return tuple("*" if type(step) is int else step for step in path)


def _tensors_of(module: nn.Module) -> Iterable[torch.Tensor]:
    loose = (value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor))
    return itertools.islice(itertools.chain(module.parameters(), module.buffers(), loose), 16)


def _is_on(tensor: torch.Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and (device.index is None or tensor.device.index in (None, device.index))


def _holds_tensor_on(part: Any, device: torch.device) -> bool:
    """It looks at what Python stores, so that no handler, and no code of the user's, runs on a kept part."""

    def is_near(place: Any) -> bool:
        return len(place.path) < 8 and not (isinstance(place.obj, dict | list | tuple) and len(place.obj) > 10_000)

    places = itertools.islice(places_in(part, STORAGE_ROUTES, enter=is_near), _LOOKS)
    return any(isinstance(place.obj, torch.Tensor) and _is_on(place.obj, device) for place in places)
