"""Find the torchmetrics objects that a run may update.

Only a Metric that is logged must be a submodule. One that is computed by hand may be anywhere: in a plain dict on the
module, on a callback, or in a global variable. So the search goes a few levels into whatever those can reach.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from batchmove.lightning import _compat
from batchmove.lightning._replacing import Replacement
from batchmove.lightning._run import Run

MODULES_OWN = frozenset(vars(nn.Module()))
_LEAVES = frozenset({type(None), bool, int, float, str, torch.Tensor})
_DEPTH = 4
"""How many containers and plain objects may lie between a module or a callback and its Metric."""
_LONG = 64
"""A container with more items than this is taken for data, unless its first item holds a Metric."""


def torchmetrics() -> Any:
    return sys.modules["torchmetrics"]  # Lightning has imported it


def is_metric(obj: object) -> bool:
    """Lightning keeps each logged value in a Metric of its own, which is none of the user's."""
    kinds = torchmetrics().Metric, torchmetrics().MetricCollection
    return issubclass(type(obj), kinds) and not _compat.is_lightnings(type(obj))


def find(run: Run) -> dict[str, Any]:
    """The Metrics and MetricCollections that the module, the DataModule and the callbacks can reach.

    Each is under a path that is the same on every rank.
    """
    search = _Search(run.trainer)
    owners = [("module", run.module), ("datamodule", run.datamodule)]
    owners += [(type(callback).__name__, callback) for callback in run.trainer.callbacks]
    for name, owner in owners:
        search.visit(name, owner, _DEPTH)
    for name, owner in owners:
        for variable, value in _named_in_code(type(owner)):
            search.visit(f"{name}:{variable}", value, _DEPTH)
    return search.found


class _Search:
    def __init__(self, trainer: Any) -> None:
        self.found: dict[str, Any] = {}
        self._seen = {id(trainer): _DEPTH}  # how deep each object has been searched

    def visit(self, path: str, obj: object, depth: int) -> None:
        is_new = id(obj) not in self._seen
        if self._seen.get(id(obj), -1) >= depth:
            return
        self._seen[id(obj)] = depth
        if is_new and is_metric(obj):
            while path in self.found:  # two callbacks of one class
                path += "'"
            self.found[path] = obj
        is_module = issubclass(type(obj), nn.Module)
        found_before = len(self.found)
        for number, (key, member) in enumerate(_members(obj)):
            if number == 1 and _is_long(obj) and len(self.found) == found_before:
                return
            if type(member) not in _LEAVES:
                self.visit(f"{path}.{key}", member, _DEPTH if is_module else depth - 1)


def _is_long(obj: Any) -> bool:
    return issubclass(type(obj), dict | list | tuple) and len(obj) > _LONG


def _members(obj: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(obj)
    if issubclass(kind, nn.Module):
        attributes = [(name, value) for name, value in vars(obj).items() if name not in MODULES_OWN]
        return [*obj.named_children(), *attributes]
    if issubclass(kind, dict):
        return dict.items(obj) if _is_long(obj) else list(dict.items(obj))
    if issubclass(kind, list | tuple):
        return enumerate(obj)
    if issubclass(kind, type | torch.Tensor | Replacement) or kind is type(sys):
        return ()
    try:
        return list(object.__getattribute__(obj, "__dict__").items())
    except AttributeError:
        return ()


def _named_in_code(cls: type) -> Iterator[tuple[str, Any]]:
    """A user's class attributes, and the global and enclosing variables that the methods mention."""
    for base in cls.__mro__:
        if _compat.is_lightnings(base) or base.__module__.partition(".")[0] in ("torch", "batchmove", "builtins"):
            continue
        for name, member in vars(base).items():
            yield name, member
            if inspect.isfunction(member):
                with contextlib.suppress(ValueError, TypeError):  # an enclosing variable has no value yet
                    variables = inspect.getclosurevars(inspect.unwrap(member))
                    yield from (*variables.nonlocals.items(), *variables.globals.items())
