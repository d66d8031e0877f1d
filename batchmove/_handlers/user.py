"""Users' handlers, functions and `.to` methods, adapted to what the traversals call."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.handler import Fields, Handler
from batchmove._core.paths import type_name
from batchmove._core.patterns import Rule, compile_rule
from batchmove._core.routes import Bounds, Children, Opener
from batchmove._registry import defines

Call = Callable[[Any, torch.device, bool], Any]


class Registered(Opener):
    inert = False

    def __init__(self, handler: Handler[Any], cls: type) -> None:
        self.handler = handler
        self.name = f"{type_name(handler)} handler"
        self._counts = defines(handler, "size")
        self._axes: Rule | None = None
        if isinstance(handler, Fields):
            self.keeps, self._axes = compile_rule(handler._keep), compile_rule(handler._dims)
            properties = any(isinstance(getattr(cls, name, None), property) for name in handler._names)
            self.inert = type(handler) is Fields and not properties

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

    def axes(self, obj: Any) -> Rule | None:
        return self._axes

    def count(self, obj: Any, axis: int) -> int | None:
        return int(self.handler.size(obj)) if self._counts else None

    def cut(self, obj: Any, bounds: Bounds, axis: int, rule: Rule | None) -> Sequence[Any]:
        return [self.handler.take(obj, start, stop) for start, stop in itertools.pairwise(bounds)]

    def join(self, shards: Sequence[Any], axis: int, rule: Rule | None) -> Any:
        return self.handler.concat(shards)


def call_function(function: Callable[[Any, Any], Any]) -> Call:
    def call(obj: Any, device: torch.device, non_blocking: bool) -> Any:
        moved = function(obj, device)
        if moved is None:
            raise Refusal(f"the function registered for {type_name(obj)} returned None. Return the moved object.")
        return moved

    return call


def has_own_to(cls: type) -> bool:
    """Whether `to` is a method, and not a field that happens to have the name."""
    owner = object_state.definer(cls, "to")
    return owner is not None and callable(getattr(owner, "to", None))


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
