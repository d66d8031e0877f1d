"""Decide which parts of a sealed value stay outside its bytes, for the outer pickler to deal with."""

from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._spawn import libraries
from batchmove._spawn.members import members

_SEARCH_DEPTH = 6


class SealsItself:
    """Marks a class whose instances seal their own attributes, under any pickler."""


@object_state.per_class
def stays_outside(cls: type) -> bool:
    """Whether a copy inside the bytes would be wrong.

    A parameter must stay the one that the model and its optimizer hold, and only multiprocessing's own pickler
    can send a queue or shared memory.
    """
    homes = [str(base.__module__) for base in cls.__mro__]
    return (
        issubclass(cls, torch.Tensor | torch.nn.Module | torch.optim.Optimizer | np.ndarray | SealsItself)
        or libraries.needs_help(cls)
        or libraries.is_shared(cls)
        or any(home.startswith("multiprocessing.") or home.endswith(".trainer.trainer") for home in homes)
    )


def needs_stand_in(obj: Any) -> bool:
    """Whether the outer pickler would fail on a part that stays outside."""
    return libraries.needs_help(type(obj)) or (isinstance(obj, torch.nn.Module) and _holds_helped_object(obj))


def _holds_helped_object(module: torch.nn.Module) -> bool:
    """Look among the attributes of the module and its submodules, and a few levels below those."""
    level: list[Any] = [] if isinstance(module, SealsItself) else list(module.modules())
    for _ in range(_SEARCH_DEPTH):
        level = [member for obj in level for _, member in members(obj) if _is_worth_searching(type(member))]
        level = list({id(obj): obj for obj in level}.values())
        if any(libraries.needs_help(type(obj)) for obj in level):
            return True
    return False


@object_state.per_class
def _is_worth_searching(cls: type) -> bool:
    if issubclass(cls, type | FunctionType | ModuleType) or (stays_outside(cls) and not libraries.needs_help(cls)):
        return False
    return object_state.has_attributes(cls) or object_state.container_base(cls) is not None
