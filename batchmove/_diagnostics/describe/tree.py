"""Read a batch into a tree of its parts, each with a remark on what a move would do with it."""

import collections
import contextlib
import dataclasses
from typing import Any

from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import MAX_DEPTH, dotted
from batchmove._core.patterns import Rule
from batchmove._core.routes import Kind, Routes
from batchmove._diagnostics.describe.guarded import GuardedRoutes, attempt, is_tensor, one_line
from batchmove._diagnostics.describe.stays import Stays, unnamed_attributes
from batchmove._diagnostics.describe.summary import nbytes

_MOST_PARTS = 200_000
"""Past this many, nothing more is opened: a property can make new objects for ever."""
_MOST_KEPT_ITEMS = 1000
"""A kept part with more items than this, such as a vocabulary, is not opened."""


@dataclasses.dataclass
class Node:
    place: Place
    remark: str
    is_opened: bool = False
    children: list["Node"] = dataclasses.field(default_factory=list)
    kinds: set[Any] = dataclasses.field(default_factory=set)
    """The devices, dtypes and remarks of the tensors below here. An item with new ones is not folded away."""


class Tree:
    def __init__(self, batch: Any, routes: Routes, rule: Rule | None, shows_content: bool) -> None:
        self.shows_content = shows_content
        """Whether values, errors' messages and keys that may be data are to be shown."""
        self.bytes_by_device: collections.Counter[str] = collections.Counter()
        self.tensors: dict[int, Any] = {}
        """By id, so that each counts once."""
        self.is_whole = True
        self._routes = GuardedRoutes(routes)
        self._stays = Stays(self._routes)
        self._branch: list[Node] = []  # from the root down to the latest part
        self._parts = 0
        for place in places_in(batch, self._routes, rule, enter=lambda _: self._latest.is_opened, verb="describe"):
            self._latest = self._read(place)
        self.root = self._branch[0]

    def _read(self, place: Place) -> Node:
        is_new = not place.kept and place.first_seen is None
        if is_new:
            with contextlib.suppress(Exception):  # these remarks are extras, and come from running users' code
                self._stays.look_at(place)
        node = self._add(place, self._remark(place))
        if place.route.kind is Kind.OPEN and place.first_seen is None:
            self._open(node)
        if is_new and node.is_opened:
            for name, value in attempt(lambda: unnamed_attributes(place, self._routes), {}).items():
                unnamed = Place((*place.path, name), value, self._routes[type(value)], None, False, None)
                self._add(unnamed, f"stays: not named by its {place.route.name}")
        return node

    def _add(self, place: Place, remark: str) -> Node:
        node, obj = Node(place, remark), place.obj
        self._parts += 1
        del self._branch[len(place.path) :]
        if self._branch:
            self._branch[-1].children.append(node)
        self._branch.append(node)
        if is_tensor(obj):
            device, dtype = attempt(lambda: (str(obj.device), obj.dtype), ("an unknown device", None))
            for above in self._branch:
                above.kinds.add((device, dtype, remark))
            if id(obj) not in self.tensors:
                self.tensors[id(obj)] = obj
                self.bytes_by_device[device] += attempt(lambda: nbytes(obj), 0)
        return node

    def _open(self, node: Node) -> None:
        """Decide whether to show the children of a container, and say why if not."""
        place, obj = node.place, node.place.obj
        if type(obj) in (list, tuple) and self._routes.holds_only_values(obj):
            return
        if self._stays.is_link(place):
            node.remark = "not opened: the .to above it moves nothing in here"
        elif limit := self._limit_reached(place):
            node.remark, self.is_whole = f"not opened: {limit}", False
        else:
            children = place.route.handler.flatten(obj)
            node.is_opened = not place.kept or len(children) <= _MOST_KEPT_ITEMS
            if (error := self._routes.failure(obj)) and not place.kept:
                node.remark += f"; could not look into it: {one_line(error, self.shows_content)}"

    def _limit_reached(self, place: Place) -> str | None:
        if self._parts > _MOST_PARTS:
            return f"the batch has over {_MOST_PARTS:,} parts"
        # Plain containers that go too deep are refused, as by every operation. Objects that link on just end here.
        if len(place.path) >= MAX_DEPTH and any(type(n.place.obj) not in (dict, list, tuple) for n in self._branch):
            return f"it is over {MAX_DEPTH} levels deep"
        return None

    def _remark(self, place: Place) -> str:
        obj, route = place.obj, self._routes.for_moving(type(place.obj))
        if route.kind is Kind.VALUE:
            return ""
        if place.kept:
            return "stays: a keep rule"
        if reason := self._stays.reasons and self._stays.reasons.get(place.path):
            return reason
        if place.first_seen is not None:
            if not self.shows_content:
                return "the same object as one above"
            return f"the same object as {attempt(lambda: dotted(place.first_seen or ()), '?') or 'batch'}"
        if route.kind is Kind.TENSOR:
            dtype = place.rule and place.rule.dtype
            casts = dtype and attempt(lambda: obj.is_floating_point() and dtype is not obj.dtype)
            return f"cast to {str(dtype).removeprefix('torch.')}" if casts else ""
        return _ALWAYS_STAYS.get(route.kind) or f"handler: {route.name}"


_ALWAYS_STAYS = {
    Kind.SHARED: "stays: shared state, which is never entered",
    Kind.ARRAY: "stays: NumPy arrays are left on the host",
}
