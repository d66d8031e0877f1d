"""`PicklingHelp`: what a library's integration says about objects that the standard pickler cannot handle."""

from collections.abc import Callable
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

Resumption = tuple[Callable[[Any], Any], Any]
"""A function and its one argument, which together make a generator that is at the same place."""


@dataclass(frozen=True)
class PicklingHelp:
    needs_help: Callable[[type], bool]
    """Whether plain pickling fails on a class's instances, always or in some states."""
    state_of: Callable[[Any], Any]
    """What to pickle for such an instance, in place of `__getstate__()`."""
    is_shared: Callable[[type], bool]
    """Whether instances pickle well, but must stay one object for all their owners, as a vocabulary must."""
    resumption: Callable[["GeneratorType[Any, Any, Any]"], Resumption | None]
    """How to copy a running generator, if it is one of this library's."""
