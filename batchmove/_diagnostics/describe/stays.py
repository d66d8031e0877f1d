"""Find the parts that a move would leave on the host although no rule says so, each with the reason."""

from typing import Any

from batchmove._core import object_state
from batchmove._core.inspect import Place
from batchmove._core.paths import Path, type_name
from batchmove._core.routes import Kind
from batchmove._diagnostics.describe.guarded import GuardedRoutes
from batchmove._handlers.plain_objects import Resource
from batchmove._handlers.user import Call, UserHandler
from batchmove._move.own_to import moved_in_a_trial, reach_of


class Stays:
    """Hears of each part of a batch, parents first."""

    def __init__(self, routes: GuardedRoutes) -> None:
        self._routes = routes
        self.reasons: dict[Path, str] = {}
        self._owner: Place | None = None  # the latest object whose own `.to` has shown what it moves
        self._moved_below: set[Path] = set()  # the paths that lead to a tensor that it moves

    def look_at(self, place: Place) -> None:
        obj, route = place.obj, self._routes.for_moving(type(place.obj))
        if isinstance(route.handler, Resource):
            reason = f"stays: {type_name(obj)} has __del__, so it is not copied; register a function for it"
            self.reasons |= {(*place.path, *inner.path): reason for inner in self._routes.tensors_in(obj)}
        elif route.kind is Kind.OWN_TO and route.call is not None and not self._is_owned(place):
            self._try_own_to(place, route.call)

    def is_link(self, place: Place) -> bool:
        """Whether this is another sample that a `.to` leaves alone, such as a sentence's next sentence."""
        is_alike = self._owner is not None and type(place.obj) is type(self._owner.obj)
        return is_alike and self._is_owned(place) and place.path not in self._moved_below

    def _is_owned(self, place: Place) -> bool:
        above = None if self._owner is None else self._owner.path
        return above is not None and len(place.path) > len(above) and place.path[: len(above)] == above

    def _try_own_to(self, place: Place, call: Call) -> None:
        """An object that has been moved shows what its `.to` chose. For one on the host, only a trial does."""
        moved = place.obj
        if all(inner.obj.is_cpu for inner in self._near_tensors(moved)):
            moved = moved_in_a_trial(call, place.obj)
        if moved is None:
            return
        self._owner, self._moved_below = place, set()
        for inner in self._near_tensors(moved):
            path = (*place.path, *inner.path)
            if inner.obj.is_cpu:
                self.reasons[path] = f"stays: {type_name(place.obj)}.to leaves it on the host"
            else:
                self._moved_below.update(path[:depth] for depth in range(len(path) + 1))

    def _near_tensors(self, obj: Any) -> list[Place]:
        return list(self._routes.tensors_in(obj, skip=reach_of(obj)[1]))


def unnamed_attributes(place: Place, routes: GuardedRoutes) -> dict[str, Any]:
    """Attributes that hold tensors, but that the user's handler does not show."""
    if not isinstance(routes.moving.opening[type(place.obj)].handler, UserHandler):
        return {}
    children = dict(place.route.handler.flatten(place.obj))
    shown = {id(inner.obj) for inner in routes.tensors_in(children)}
    return {
        name: value
        for name, value in object_state.attributes(place.obj).items()
        if name not in children and any(id(inner.obj) not in shown for inner in routes.tensors_in(value))
    }
