"""The inspecting traversal: every part of a batch with its path, for checks and messages. It is not built for speed.

A check often needs no more than "each tensor, and where it is". For `{"x": [t]}`, `places_in` gives the dict, the list
at `x` and the tensor at `x.0`. It rebuilds nothing, and calls no `.to`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from batchmove._core.paths import MAX_DEPTH, Path, reraise, too_deep
from batchmove._core.patterns import Rule, merge
from batchmove._core.routes import Kind, Route, Routes


class Place(NamedTuple):
    path: Path
    obj: Any
    route: Route
    rule: Rule | None
    kept: bool
    """Whether a `keep` rule matches here or above."""
    first_seen: Path | None
    """For a container met before, where that was. It is not entered again."""


def places_in(
    batch: Any,
    routes: Routes,
    rule: Rule | None = None,
    *,
    enter: Callable[[Place], bool] | None = None,
    prefix: Path = (),
    verb: str = "read",
) -> Iterator[Place]:
    """Every part of the batch, parents first, entering those that `enter` accepts."""
    routes = routes.opening
    seen: dict[tuple[int, Rule | None], Place] = {}
    stack = [(prefix, batch, rule, False)]
    while stack:
        path, obj, rule, kept = stack.pop()
        route = routes[type(obj)]
        earlier = seen.get((id(obj), rule))
        kept = kept or (rule is not None and rule.keep)
        place = Place(path, obj, route, rule, kept, None if earlier is None else earlier.path)
        yield place
        if route.kind is not Kind.OPEN or earlier is not None or (enter is not None and not enter(place)):
            continue
        if len(path) >= MAX_DEPTH:
            raise too_deep(verb, path)
        seen[id(obj), rule] = place
        try:
            children = list(route.handler.flatten(obj).items())
        except Exception as error:
            reraise(error, verb, path)
        rule = merge(rule, route.handler.traits.keep)
        stack += [((*path, key), child, rule and rule.step(key), kept) for key, child in reversed(children)]


def tensors_in(batch: Any, routes: Routes, rule: Rule | None = None) -> Iterator[Place]:
    return (place for place in places_in(batch, routes, rule) if isinstance(place.obj, torch.Tensor))
