"""What one library tells batchmove about its types, without batchmove ever importing that library.

A `PackedSequence` must be opened in its own way, and a vocabulary not at all. Each file in `_integrations` says such
things in one `Integration`, which dispatch reads. Its `PicklingHelp` is for objects that the standard pickler fails on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any

from batchmove._core import object_state
from batchmove._core.handler import ExtendedHandler

Resumption = tuple[Callable[[Any], Any], Any]
"""A function and its one argument, which together make a generator that is at the same place."""


@dataclass(frozen=True)
class PicklingHelp:
    """How to pickle one library's objects."""

    needs_help: Callable[[type], bool]
    """Whether plain pickling fails on a class's instances, always or in some states."""
    state_of: Callable[[Any], Any]
    """What to pickle for such an instance, in place of `__getstate__()`."""
    is_shared: Callable[[type], bool]
    """Whether instances pickle well, but must stay one object for all their owners, as a vocabulary must."""
    resumption: Callable[["GeneratorType[Any, Any, Any]"], Resumption | None]
    """How to copy a running generator, if it is one of this library's."""


ClassTest = str | Callable[[type], bool]
"""Picks out one class: by its full name, so that its library is never imported, or by a function."""


@dataclass(frozen=True)
class Integration:
    """Each entry holds for a class and its subclasses."""

    handlers: Mapping[ClassTest, Callable[[type], ExtendedHandler]] = field(default_factory=dict)
    """Registrations. Each makes the handler for the class that it is given."""
    splitters: Mapping[ClassTest, Callable[[ExtendedHandler], ExtendedHandler]] = field(default_factory=dict)
    """For types that move rightly as they are, but whose samples are not the rows of their tensors.
    Each wraps the handler that dispatch would otherwise use."""
    shared: Sequence[ClassTest] = ()
    """Types that a batch may point at, but that are no part of it, such as a vocabulary."""
    host_only: Sequence[ClassTest] = ()
    """Types whose own code needs the NumPy arrays in them. A move does not open them, so no function converts those."""
    pytree: Callable[[type], ExtendedHandler | None] | None = None
    """Looks a class up among the registrations that users made with another library."""
    pickling: PicklingHelp | None = None
    """For a library whose objects the standard pickler fails on."""


def named(library: str, *names: str) -> ClassTest:
    """Picks out classes by their bare names, for a library that moves them between its modules."""
    return lambda cls: cls.__name__ in names and library_of(cls) == library


def passes(cls: type, test: ClassTest) -> bool:
    return object_state.full_name(cls) == test if isinstance(test, str) else test(cls)


def library_of(thing: object) -> str:
    """The top-level package that defines a class or a function."""
    return str(getattr(thing, "__module__", "")).partition(".")[0]
