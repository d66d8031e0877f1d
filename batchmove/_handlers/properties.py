"""Rebuild an object whose children are read through properties.

A property `x` may have no setter, and read `self._data[0]`. To give a copy a new `x`, the old value is looked for in
what the object stores, and replaced there.
"""

import copy
from collections.abc import Mapping
from typing import Any

from batchmove._core import object_state
from batchmove._core.patterns import Rule
from batchmove._core.routes import Route
from batchmove._core.walk import Walk
from batchmove._handlers.storage import STORAGE_ROUTES

_DEPTH = 5
"""What a property reads is usually stored in an attribute, or a little way down in one."""


class _Swap(Walk):
    """Puts new objects in place of old ones, which are given by their ids."""

    def __init__(self, swaps: Mapping[int, Any]) -> None:
        super().__init__(STORAGE_ROUTES, lambda tensor, dtype=None: swaps.get(id(tensor), tensor))
        self._swaps = swaps

    def open(self, obj: Any, route: Route, rule: Rule | None, ident: int) -> Any:
        if id(obj) in self._swaps or len(self.path) >= _DEPTH:
            return self.leave(obj)
        return super().open(obj, route, rule, ident)

    def leave(self, obj: Any) -> Any:
        return self._swaps.get(id(obj), obj)

    def left_behind(self, reason: str) -> None:
        """The caller checks what each property gives afterwards."""


def rebuild_through_properties(
    obj: Any, items: Any, stored: dict[str, Any], properties: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    """A copy of `obj` in which each property gives its new value, and the names for which that failed."""
    changed = {name: (getattr(obj, name), child) for name, child in properties.items()}
    swaps = {id(old): child for old, child in changed.values() if old is not child}
    if swaps:
        ours = set(map(id, object_state.attributes(obj).values()))
        stored = _Swap(swaps).run(stored, None)
        # A setter may write into an attribute that held no old value, and must not reach the original's.
        stored = stored | {
            name: copy.copy(value) for name, value in stored.items() if type(value) is dict and id(value) in ours
        }
    if items is None:
        new = object_state.assign(object_state.shell(obj), stored)
    else:
        new = object_state.make(type(obj), object_state.settings(obj), items, stored)
    stuck = []
    for name, (old, child) in changed.items():
        if old is not child and getattr(new, name) is not child:
            try:
                object.__setattr__(new, name, child)
            except AttributeError:
                stuck.append(name)
    return new, stuck
