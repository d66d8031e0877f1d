"""Read a batch into a tree of its parts, each with a remark on what a move would do with it.

The remark that matters most is "stays", since a tensor that is left on the host fails much later, in the model. A
`keep` rule is the plain reason. `_Stays` and `_unnamed_attributes` find the others: a class's own `.to` that forgets a
tensor, a handler that does not name it, or an object that must not be copied.
"""

import collections
import contextlib
import dataclasses
from typing import Any

import torch

from batchmove import _torch_compat
from batchmove._core import object_state
from batchmove._core.inspect import LARGEST_KEPT, Place, places_in
from batchmove._core.paths import MAX_DEPTH, Path, dotted, type_name
from batchmove._core.patterns import Rule
from batchmove._core.routes import Kind, Routes
from batchmove._diagnostics.describe.guarded import GuardedRoutes, attempt, is_tensor, one_line
from batchmove._handlers.plain_objects import Resource
from batchmove._handlers.user import Call, UserHandler
from batchmove._move.own_to import moved_in_a_trial, reach_of

_MOST_PARTS = 200_000
"""Past this many, nothing more is opened: a property can make new objects for ever."""
_ALWAYS_STAYS = {
    Kind.SHARED: "stays: shared state, which is never entered",
    Kind.ARRAY: "stays: NumPy arrays are left on the host",
}


@dataclasses.dataclass
class Node:
    """One part of the batch, which becomes one line."""

    place: Place
    remark: str
    is_opened: bool = False
    children: list["Node"] = dataclasses.field(default_factory=list)
    kinds: set[Any] = dataclasses.field(default_factory=set)
    """The devices, dtypes and remarks of the tensors below here. An item with new ones is not folded away."""


class Tree:
    """A batch's parts under `root`, and the totals over its tensors. Making it reads the batch."""

    def __init__(self, batch: Any, routes: Routes, rule: Rule | None, shows_content: bool) -> None:
        self.shows_content = shows_content
        """Whether values, errors' messages and keys that may be data are to be shown."""
        self.bytes_by_device: collections.Counter[str] = collections.Counter()
        self.tensors: dict[int, Any] = {}
        """By id, so that each counts once."""
        self.is_whole = True
        """False if a limit left some part unopened, so that the totals may be too low."""
        self._routes = GuardedRoutes(routes)
        self._stays = _Stays(self._routes)
        self._branch: list[Node] = []  # from the root down to the latest part
        self._parts = 0
        # The traversal yields a part before it asks whether to enter it, so `_read` has decided that by then.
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
            for name, value in attempt(lambda: _unnamed_attributes(place, self._routes), {}).items():
                route = self._routes[type(value)]
                unnamed = Place((*place.path, name), value, route, rule=None, kept=False, first_seen=None)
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
            node.is_opened = not place.kept or len(children) <= LARGEST_KEPT
            if (error := self._routes.failure(obj)) and not place.kept:
                node.remark += f"; could not look into it: {one_line(error, self.shows_content)}"

    def _limit_reached(self, place: Place) -> str | None:
        if self._parts > _MOST_PARTS:
            return f"the batch has over {_MOST_PARTS:,} parts"
        if len(place.path) < MAX_DEPTH:
            return None
        # Plain containers that go too deep are refused, as by every operation. Objects that link on just end here.
        is_plain = all(type(node.place.obj) in (dict, list, tuple) for node in self._branch)
        return None if is_plain else f"it is over {MAX_DEPTH} levels deep"

    def _remark(self, place: Place) -> str:
        obj, route = place.obj, self._routes.for_moving(type(place.obj))
        if route.kind is Kind.VALUE:
            return ""
        if place.kept:
            return "stays: a keep rule"
        if self._stays.reasons and place.path in self._stays.reasons:  # a path is hashed only if it must be
            return self._stays.reasons[place.path]
        if place.first_seen is not None:
            if not self.shows_content:
                return "the same object as one above"
            return f"the same object as {attempt(lambda: dotted(place.first_seen or ()), '?') or 'batch'}"
        if route.kind is Kind.TENSOR:
            is_cast = attempt(lambda: place.dtype_after_move is not obj.dtype)
            return f"cast to {str(place.asked_dtype).removeprefix('torch.')}" if is_cast else ""
        return _ALWAYS_STAYS.get(route.kind) or f"handler: {route.name}"


def nbytes(tensor: torch.Tensor) -> int:
    """The bytes that a tensor's values take, in any layout."""
    if tensor.layout is torch.sparse_coo:
        return sum(part.nbytes for part in _torch_compat.coo_parts(tensor))
    stored = tensor if tensor.layout is torch.strided or tensor.is_mkldnn else tensor.values()
    return stored.numel() * tensor.itemsize


class _Stays:
    """Finds the tensors that a move would leave on the host although no rule says so.

    It is shown each part of the batch, parents first, so a tensor's reason is known by the time that it is reached.
    """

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
        if self._owner is None:
            return False
        above = self._owner.path
        return len(place.path) > len(above) and place.path[: len(above)] == above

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
        """The object's own tensors, without those of the other samples that it links to."""
        _, beyond_reach = reach_of(obj)
        return list(self._routes.tensors_in(obj, skip=beyond_reach))


def _unnamed_attributes(place: Place, routes: GuardedRoutes) -> dict[str, Any]:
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
