"""The inspecting traversal: every part of a batch with its path, for checks and messages. It is not built for speed.

A check often needs no more than "each tensor, and where it is". For `{"x": [t]}`, `places_in` gives the dict, the list
at `x` and the tensor at `x.0`. It rebuilds nothing, and calls no `.to`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from batchmove._core.paths import Path, check_depth, reraise
from batchmove._core.patterns import Rule, merge
from batchmove._core.routes import Kind, Route, Routes

LARGEST_KEPT = 1024
"""Items in a kept container, above which it is taken to be kept so as not to be walked, as a vocabulary is."""


class Place(NamedTuple):
    """One part of a batch, with what the `keep` and `dtype` rules say about it.

    Whoever needs to know what a move does to a tensor asks here: it stays if it is `kept`, and otherwise it goes to the
    device, as `dtype_after_move`.
    """

    path: Path
    obj: Any
    route: Route
    rule: Rule | None
    kept: bool
    """Whether a `keep` rule matches here or above."""
    first_seen: Path | None
    """For a container met before, where that was. It is not entered again."""

    @property
    def is_ruled(self) -> bool:
        """Whether any rule speaks for this part, if only to say that it is not to be cast."""
        return self.kept or (self.rule is not None and bool(self.rule.matched))

    @property
    def asked_dtype(self) -> torch.dtype | None:
        """The dtype that a rule gives floating tensors here, or `None`. A kept part is never cast."""
        return None if self.kept or self.rule is None else self.rule.dtype

    @property
    def dtype_after_move(self) -> torch.dtype:
        """For a tensor: what it is cast to, or else its own dtype."""
        cast = None if self.kept or self.rule is None else self.rule.cast_of(self.obj)
        return cast or self.obj.dtype

    @property
    def is_large_and_kept(self) -> bool:
        """Whether opening this part would cost the time that its `keep` rule is there to save."""
        return self.kept and isinstance(self.obj, dict | list | tuple) and len(self.obj) > LARGEST_KEPT


def places_in(
    batch: Any,
    routes: Routes,
    rule: Rule | None = None,
    *,
    enter: Callable[[Place], bool] = lambda place: True,
    prefix: Path = (),
    verb: str = "read",
) -> Iterator[Place]:
    """Every part of the batch, parents first.

    Args:
        enter: Says whether to go into a container, after that has been yielded. By default all are entered.
        prefix: The path of `batch`, if it is part of a larger one.
        verb: What an error says was being done.
    """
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
        is_new_container = route.kind is Kind.OPEN and earlier is None
        if not is_new_container or not enter(place):
            continue
        check_depth(verb, path)
        seen[id(obj), rule] = place
        try:
            children = list(route.handler.flatten(obj).items())
        except Exception as error:
            reraise(error, verb, path)
        rule = merge(rule, route.handler.traits.keep)
        stack += [((*path, key), child, rule and rule.step(key), kept) for key, child in reversed(children)]


def tensors_in(batch: Any, routes: Routes, rule: Rule | None = None) -> Iterator[Place]:
    """Every tensor, kept or not, once for each place where it is."""
    return (place for place in places_in(batch, routes, rule) if isinstance(place.obj, torch.Tensor))


def moved_places(batch: Any, routes: Routes, rule: Rule | None) -> Iterator[Place]:
    """The parts that no `keep` rule covers."""
    return (place for place in places_in(batch, routes, rule, enter=lambda place: not place.kept) if not place.kept)
