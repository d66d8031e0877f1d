"""Keep an in-place `.to` away from the caller's object."""

from typing import Any

import torch

from batchmove._core.inspect import places_in
from batchmove._core.paths import Path
from batchmove._core.patterns import Rule
from batchmove._core.routes import Route
from batchmove._core.walk import HUGE, Walk
from batchmove._handlers.plain_objects import Resource
from batchmove._integrations import BUILT_IN_ROUTES


class _Rebuild(Walk):
    """A walk that leaves the tensors alone, and sees objects as Python stores them."""

    verb = "copy"

    def __init__(self) -> None:
        super().__init__(BUILT_IN_ROUTES, lambda tensor, dtype=None: tensor)

    def left_behind(self, reason: str) -> None:
        pass


class Shield(_Rebuild):
    """`copy` has new containers and objects all the way down, around the same tensors and shared state."""

    copies_all = True

    def __init__(self, obj: Any) -> None:
        super().__init__()
        self._obj = obj
        self._originals: dict[int, Any] = {}
        self.large_parts: list[tuple[Path, Any, int]] = []
        self.copy = self.run(obj, None)

    def open(self, obj: Any, route: Route, rule: Rule | None, ident: int) -> Any:
        before = self.items_seen
        self._originals[id(obj)] = obj
        new = super().open(obj, route, rule, ident)
        if self.items_seen - before > HUGE:
            self.large_parts.append((self.path, obj, self.items_seen - before))
        return new

    def restore(self, result: Any) -> Any:
        """`result`, with the originals in place of the copies that nothing was done to."""
        pairs = {id(self.built[key]): (self.built[key], old) for key, old in self._originals.items()}
        if type(result) is type(self._obj) and id(self._obj) in self._originals:
            pairs[id(result)] = result, self._obj
        while changed := [key for key, (new, old) in pairs.items() if not self._same(new, old, pairs)]:
            for key in changed:
                del pairs[key]
        if not pairs:
            return result
        walk = _Rebuild()
        walk.already = {key: old for key, (_, old) in pairs.items()}
        return walk.run(result, None)

    def _same(self, new: Any, old: Any, unchanged: dict[int, tuple[Any, Any]]) -> bool:
        handler = self.routes[type(old)].handler
        now, before = handler.flatten(new), handler.flatten(old)
        return list(now) == list(before) and all(
            a is b or (id(a) in unchanged and unchanged[id(a)][1] is b)
            for a, b in zip(now.values(), before.values(), strict=True)
        )


def can_shield(obj: Any) -> bool:
    """Whether the copy would share nothing that a `.to` could move in place."""
    places = places_in(obj, BUILT_IN_ROUTES)
    return not any(isinstance(p.obj, torch.nn.Module) or isinstance(p.route.handler, Resource) for p in places)
