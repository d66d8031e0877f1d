"""Pin or cast samples that link to their whole corpus, as far as their own `.to` would go and no further."""

from collections.abc import Callable
from typing import Any

from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import places_in
from batchmove._core.patterns import Rule
from batchmove._core.routes import Kind, Routes
from batchmove._core.walk import Walk
from batchmove._move.own_to.calling import moved_in_a_trial, reach_of


def run_within_reach(make_walk: Callable[[], Walk], batch: Any, rule: Rule | None, routes: Routes) -> Any:
    """Run a walk that opens objects without calling their `.to`. If links lead it too deep, run it without them."""
    try:
        return make_walk().run(batch, rule)
    except BatchMoveError:
        if not (far := _out_of_reach(batch, routes)):
            raise
    walk = make_walk()
    walk.skipped = far
    return walk.run(batch, rule)


def _out_of_reach(batch: Any, routes: Routes) -> set[int]:
    """The ids of the nearest parts that a trial shows no sample's `.to` to use."""
    near: set[int] = set()
    far: set[int] = set()
    for place in places_in(batch, routes, enter=lambda place: routes[type(place.obj)].kind is not Kind.OWN_TO):
        route = routes[type(place.obj)]
        near.add(id(place.obj))
        if route.kind is Kind.OWN_TO and route.call and moved_in_a_trial(route.call, place.obj) is not None:
            copied, left_out = reach_of(place.obj)
            near |= copied
            far |= left_out
    return far - near
