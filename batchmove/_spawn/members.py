"""What pickling an object would pickle next."""

from types import FunctionType
from typing import Any

from batchmove._core import object_state
from batchmove._spawn import libraries


def members(value: Any) -> list[tuple[Any, Any]]:
    """Items and attributes, each with its key. For a function, the variables that it uses from outside."""
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        used = ((name, value.__globals__[name]) for name in value.__code__.co_names if name in value.__globals__)
        return [*((name, cell.cell_contents) for name, cell in cells), *used]
    if isinstance(value, type):
        return []
    items = object_state.contents(value) or {}
    return [*(items.items() if isinstance(items, dict) else enumerate(items)), *libraries.state_of(value).items()]
