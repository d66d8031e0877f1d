"""Users' handlers, functions and `.to` methods, adapted to what the traversals call.

A mistake in such code, like a `rebuild` that returns nothing, would show up far from its cause. So what it returns is
checked here, where the message can name it.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Children, ExtendedHandler, Handler, Samples, Traits, defines
from batchmove._core.paths import type_name

Call = Callable[[Any, torch.device, bool], Any]


class UserHandler(ExtendedHandler):
    """Adapts a user's `Handler`, and checks what it returns."""

    traits = Traits(rebuild_reads_values=True)

    def __init__(self, handler: Handler[Any]) -> None:
        self.handler = handler
        self.name = f"{type_name(handler)} handler"
        self._samples = Samples.OWN if defines(handler, "size") else Samples.IN_CHILDREN

    def flatten(self, obj: Any) -> Children:
        children = self.handler.flatten(obj)
        if not isinstance(children, Mapping):
            raise Refusal(f"flatten of its {self.name} must return a dict, not a {type_name(children)}.")
        return children

    def rebuild(self, obj: Any, children: Children) -> Any:
        new = self.handler.rebuild(obj, children)
        if new is None or new is obj:
            raise Refusal(f"rebuild of its {self.name} must return a new object, and leave the old one alone.")
        return new

    def samples(self, obj: Any, along: Along) -> Samples:
        return self._samples

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return int(self.handler.size(obj))

    def take(self, obj: Any, start: int, stop: int, along: Along = FIRST_AXIS) -> Any:
        return self.handler.take(obj, start, stop)

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        return self.handler.concat(shards)


def call_function(function: Callable[[Any, Any], Any]) -> Call:
    def call(obj: Any, device: torch.device, non_blocking: bool) -> Any:
        moved = function(obj, device)
        if moved is None:
            raise Refusal(f"the function registered for {type_name(obj)} returned None. Return the moved object.")
        return moved

    return call


def owner_of_to(cls: type) -> type | None:
    """The class that gives `cls` a method `to`. A field that happens to have the name does not count."""
    owner = object_state.definer(cls, "to")
    return owner if callable(getattr(owner, "to", None)) else None


def call_own_to(cls: Any) -> Call:
    """Call `.to` in the way that its signature accepts."""
    try:
        parameters = dict(inspect.signature(cls.to).parameters)
    except (TypeError, ValueError):
        parameters = {}
    by_name = "device" in parameters and parameters["device"].kind is not inspect.Parameter.POSITIONAL_ONLY
    takes_flag = "non_blocking" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def call(obj: Any, device: torch.device, non_blocking: bool) -> Any:
        flag = {"non_blocking": True} if non_blocking and takes_flag else {}
        moved = obj.to(device=device, **flag) if by_name else obj.to(device, **flag)
        return obj if moved is None else moved

    return call
