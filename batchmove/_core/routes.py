"""Routes: what dispatch has decided to do with each type, cached for the traversals.

Deciding how to handle a type means searching its MRO and every integration, which is too slow to do for each object. A
traversal asks `routes[type(obj)]`, which is a dict look-up from the second time on.
"""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from batchmove._core.class_caches import ClassCache
from batchmove._core.handler import ExtendedHandler


class SharedState:
    """Marks the package's own classes that a traversal must never enter."""

    __slots__ = ()


class Kind(enum.Enum):
    """What a traversal does with an object."""

    VALUE = enum.auto()  # holds no tensor
    SHARED = enum.auto()  # never entered
    TENSOR = enum.auto()
    ARRAY = enum.auto()  # NumPy's, which is cut like a tensor but stays on the host
    OPEN = enum.auto()  # its handler gives its children
    FUNCTION = enum.auto()  # moved by a function that the user registered
    OWN_TO = enum.auto()  # moved by its own `.to`
    OPAQUE = enum.auto()  # can be moved, but nothing can open it


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    """How one type is handled. `name` is what `describe` shows."""

    kind: Kind
    name: str
    handler: ExtendedHandler = ExtendedHandler()  # noqa: RUF009 - stateless
    call: Callable[..., Any] | None = None
    """For FUNCTION and OWN_TO: `call(obj, device, non_blocking)`."""
    inline: type | None = None
    """The handler's `traits.inline`, where the walker can read it quickest."""


VALUE = Route(Kind.VALUE, "value")
SHARED = Route(Kind.SHARED, "shared state")
TENSOR = Route(Kind.TENSOR, "tensor")
ARRAY = Route(Kind.ARRAY, "array")


class Routes(ClassCache[Route]):
    """A cache from type to route, for one state of one registry."""

    def __init__(self, resolve: Callable[[type], Route], opening: "Routes | None" = None) -> None:
        super().__init__(resolve)
        self._opening = opening
        self.leaves: set[type] = set()
        """The types seen so far that hold no tensor, for checking a long list in one call."""
        self.plain_tensor = torch.Tensor if self[torch.Tensor] is TENSOR else None
        """`torch.Tensor`, unless the user has registered something for it."""

    @property
    def opening(self) -> "Routes":
        """The routes for every operation but moving: they pass over functions and a class's own `.to`."""
        return self if self._opening is None else self._opening

    def holds_only_values(self, items: Iterable[Any]) -> bool:
        return all(self[cls] is VALUE for cls in set(map(type, items)))

    def __missing__(self, cls: type) -> Route:
        route = super().__missing__(cls)
        if route is VALUE:
            self.leaves.add(cls)
        return route

    def forget(self, cls: type) -> None:
        super().forget(cls)
        self.leaves.discard(cls)


class CurrentRoutes:
    """The routes of one registry. Registering replaces them whole, so readers need no lock."""

    __slots__ = ("routes",)

    def __init__(self, routes: Routes) -> None:
        self.routes = routes


def opened_by(handler: ExtendedHandler) -> Route:
    return Route(Kind.OPEN, handler.name, handler, inline=handler.traits.inline)
