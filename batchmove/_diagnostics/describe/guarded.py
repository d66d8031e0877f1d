"""Open any object without raising.

People reach for `describe` when a batch is broken: a property raises, or a handler names an attribute that has gone.
The usual traversal stops at the first such error. With `GuardedRoutes` in place of the usual routes it goes on, and the
error is kept to be shown on that object's line.
"""

import functools
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch

from batchmove._core import object_state
from batchmove._core.handler import Children, ExtendedHandler
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import MAX_DEPTH, escape, type_name
from batchmove._core.routes import Kind, Route, Routes
from batchmove._handlers.storage import STORAGE_ROUTES


def is_tensor(obj: Any) -> bool:
    """`isinstance` would ask the object for its `__class__`, which a proxy may fail to give."""
    return issubclass(type(obj), torch.Tensor)


def attempt(read: Callable[[], Any], otherwise: Any = None) -> Any:
    """What `read()` returns, or `otherwise` if it raises."""
    try:
        return read()
    except Exception:
        return otherwise


def one_line(error: Exception, shows_content: bool) -> str:
    """The error's type, and the start of its message."""
    if not shows_content:
        return type_name(error)  # its message may quote a sample, as a KeyError's does
    message = attempt(lambda: str(error), "").strip().partition("\n")[0]
    return f"{type_name(error)}: {escape(message[:120])}" if message else type_name(error)


class _OpenedOnce(NamedTuple):
    obj: Any
    """Held so that its id is not used again."""
    children: Children
    error: Exception | None


class GuardedRoutes(Routes):
    """The routes for opening a batch. Where a handler raises, the object is shown as Python stores it."""

    def __init__(self, routes: Routes) -> None:
        self.moving = routes
        self._opened: dict[int, _OpenedOnce] = {}
        # Nothing in the routes points back at us: that cycle would hold the batch.
        super().__init__(functools.partial(_guarded_route, routes, self._opened))

    def for_moving(self, cls: type) -> Route:
        return attempt(lambda: self.moving[cls]) or self[cls]

    def failure(self, obj: Any) -> Exception | None:
        """What opening `obj` raised, if it has been opened."""
        return self._opened[id(obj)].error if id(obj) in self._opened else None

    def tensors_in(self, obj: Any, skip: Container[int] = ()) -> Iterator[Place]:
        """`skip` has the ids of parts that are not to be entered."""

        def enter(place: Place) -> bool:
            return len(place.path) < MAX_DEPTH and id(place.obj) not in skip

        return (place for place in places_in(obj, self, enter=enter) if is_tensor(place.obj))


def _stored(obj: Any) -> Children:
    route = STORAGE_ROUTES[type(obj)]
    return route.handler.flatten(obj) if route.kind is Kind.OPEN else object_state.attributes(obj)


def _guarded_route(routes: Routes, opened: dict[int, _OpenedOnce], cls: type) -> Route:
    route: Route = attempt(lambda: routes.opening[cls]) or STORAGE_ROUTES[cls]
    return Route(Kind.OPEN, route.name, _Guarded(route.handler, opened)) if route.kind is Kind.OPEN else route


class _Guarded(ExtendedHandler):
    def __init__(self, handler: ExtendedHandler, opened: dict[int, _OpenedOnce]) -> None:
        self._handler, self._opened, self.traits = handler, opened, handler.traits

    def flatten(self, obj: Any) -> Children:
        """Each object is asked once, since a property may give new children each time."""
        if id(obj) not in self._opened:
            try:
                self._opened[id(obj)] = _OpenedOnce(obj, dict(self._handler.flatten(obj).items()), None)
            except Exception as error:
                error.__traceback__ = error.__context__ = error.__cause__ = None  # they lead to this frame
                self._opened[id(obj)] = _OpenedOnce(obj, attempt(lambda: _stored(obj), {}), error)
        return self._opened[id(obj)].children
