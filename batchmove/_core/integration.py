"""`Integration`: what one library, or Python itself, tells dispatch about its types."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from batchmove._core import object_state
from batchmove._core.handler import ExtendedHandler
from batchmove._core.pickling_help import PicklingHelp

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
    pytree: Callable[[type], ExtendedHandler | None] | None = None
    """Looks a class up among the registrations that users made with another library."""
    pickling: PicklingHelp | None = None
    """For a library whose objects the standard pickler fails on."""


def passes(cls: type, test: ClassTest) -> bool:
    return object_state.full_name(cls) == test if isinstance(test, str) else test(cls)


def library_of(thing: object) -> str:
    """The top-level package that defines a class or a function."""
    return str(getattr(thing, "__module__", "")).partition(".")[0]
