"""Remake a batch around new tensors, copying only what has to change: the traversal behind every move.

For `{"x": x, "meta": {"id": 7}}`, the result is a new dict with the new `x`, and with the very same `meta`. A tensor
that appears twice is converted once, so what was one object stays one.

A cycle needs more. In `batch["me"] = batch`, the copy must point at the copy, which does not exist yet when its
children are made. So the children get an empty stand-in, which is filled in afterwards: see `StandIns` and `Cycles`.
"""

import itertools
from collections.abc import Callable, Container, Hashable
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import CannotRebuild, warn
from batchmove._core.handler import Children, ExtendedHandler
from batchmove._core.inspect import tensors_in
from batchmove._core.paths import MAX_DEPTH, Path, as_pattern, check_depth, reraise, show
from batchmove._core.patterns import Rule, merge
from batchmove._core.routes import Kind, Route, Routes


def can_fill_later(obj: Any) -> bool:
    """Whether a copy of the object can be made empty first, which that of a tuple cannot."""
    return object_state.container_base(type(obj)) not in object_state.IMMUTABLE


class StandIns(dict[Hashable, Any]):
    """The copies that children already point at, by any key that tells the copies apart."""

    def point_at(self, key: Hashable, obj: Any) -> Any:
        """What a child should hold in place of its ancestor `obj`."""
        if key not in self:
            self[key] = object_state.shell(obj)
        return self[key]

    def close(self, key: Hashable, handler: ExtendedHandler, rebuilt: Any) -> Any:
        """The finished copy: the stand-in, filled from `rebuilt`, if any child points at one."""
        if key not in self:
            return rebuilt
        stand_in = self.pop(key)
        if can_fill_later(stand_in):
            handler.rebuild_into(stand_in, rebuilt)
        return stand_in


class Cycles:
    """Finds out which cycles need copying, for a walk that copies only what changes.

    A cycle with no moved tensor in it is left as it is. So the walk first takes every ancestor that is pointed
    at to be unchanged. If one does change, it goes into `changing`, and the walk makes another pass.
    """

    def __init__(self) -> None:
        self.stand_ins = StandIns()
        self.changing: set[int] = set()
        self.between: dict[int, set[int]] = {}
        """For each ancestor that is taken to be unchanged, the objects on the way down to what points at it."""

    def found_changing(self, ident: int) -> None:
        pending = [ident]
        while pending:
            self.changing.add(pending[-1])
            pending += self.between.pop(pending.pop(), ())


Convert = Callable[..., torch.Tensor]
"""`convert(tensor)` or `convert(tensor, dtype)`. It returns the tensor itself to leave it alone."""

HUGE = 10_000
"""Items in a part, above which walking it for nothing is worth a warning."""

# Looked up once, for the hot loop.
_OPEN, _TENSOR, _VALUE, _SHARED = Kind.OPEN, Kind.TENSOR, Kind.VALUE, Kind.SHARED
_new, _set = object.__new__, object.__setattr__


class Walk:
    """One traversal. Subclasses add to it through `call`, `leave`, `share`, `rebuild` and `guessed_at`.

    A batch takes one pass, unless a cycle in it turns out to need copying. Converted tensors are remembered, so
    the next pass does not convert them again.
    """

    verb = "move"
    skipped: Container[Any] | None = None
    """The ids of containers to leave as they are."""
    items_seen = 0
    _again = False  # whether another pass will follow this one
    _cycles: Cycles | None = None
    _left_behind: dict[Path, str] | None = None

    def __init__(
        self,
        routes: Routes,
        convert: Convert,
        prefix: Path = (),
        device: torch.device | None = None,
        non_blocking: bool = False,
    ) -> None:
        self.routes = routes
        self.converted: dict[Hashable, Any] = {}
        """What each tensor has become, by its id; or by `(id, dtype)` if a rule casts it."""
        self.huge: list[tuple[Path, Any, int]] = []
        """Large parts in which nothing changed, innermost first."""
        self._convert = convert
        # Given if `convert(tensor)` is `tensor.to(device, non_blocking=non_blocking)`, to save the call.
        self._device, self._non_blocking = device, non_blocking
        self._prefix = prefix
        self._quick_type = routes.plain_tensor
        """The type that `open` converts itself. It is `None` inside an object that was opened by a guess, so that
        those tensors go through `visit`, which tells `guessed_at`."""
        self.built: dict[Hashable, Any] = {}
        """What each opened object has become, by its id."""
        self._trail: dict[int, Hashable] = {}  # the open objects by id, each with the key being visited
        self.flattened: dict[int, Children] = {}
        """What handlers gave for each object, by its id. It keeps computed children alive, so that ids stay unique."""

    @property
    def path(self) -> Path:
        return (*self._prefix, *self._trail.values())

    def run(self, batch: Any, rule: Rule | None) -> Any:
        """The remade batch. An error gains the path at which it was raised."""
        try:
            while True:
                out = self.visit(batch, self.routes[type(batch)], rule)
                if not self._again:
                    break
                self._again = False
                self.built.clear()
                if self._cycles:
                    self._cycles.stand_ins.clear()
        except Exception as error:
            reraise(error, self.verb, self.path)
        if self._left_behind:
            for path, reason in self._left_behind.items():
                warn(
                    f"cannot {self.verb} the tensors in {show(path)}: {reason}\n"
                    f"If they are meant to stay, pass keep=[{as_pattern(path)}]."
                )
        return out

    def call(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        """Deal with an object that has a function handler or its own `.to`, or that nothing can open."""
        return obj

    def leave(self, obj: Any) -> Any:
        """Deal with a kept part or a NumPy array."""
        return obj

    def share(self, obj: Any) -> None:
        """Hear of shared state, such as a Module, which the result points at too."""

    def guessed_at(self, tensor: torch.Tensor) -> None:
        """Hear of a converted tensor that was found by opening a plain object."""

    def left_behind(self, reason: str) -> None:
        self._left_behind = self._left_behind or {}
        self._left_behind[self.path] = reason

    def visit(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        """What one part becomes, whatever its kind."""
        if rule is not None and rule.keep:
            return self.leave(obj)
        kind = route.kind
        if kind is _OPEN:
            return self.open(obj, route, rule, id(obj))
        key: Hashable
        if kind is _TENSOR:
            dtype = None if rule is None else rule.cast_of(obj)
            key = id(obj) if dtype is None else (id(obj), dtype)
            if key not in self.converted:
                self.converted[key] = self._convert(obj, dtype)
            if self._quick_type is None and self.converted[key] is not obj:
                self.guessed_at(obj)
        elif kind is _VALUE:
            return obj
        elif kind is _SHARED:
            self.share(obj)
            return obj
        else:
            key = id(obj) if rule is None else (id(obj), rule)
            if key not in self.converted:
                self.converted[key] = self._array(obj) if kind is Kind.ARRAY else self.call(obj, route, rule)
        return self.converted[key]

    def _array(self, array: Any) -> Any:
        is_mixed = array.dtype == object and not self.routes.holds_only_values(array.flat)
        if is_mixed and next(tensors_in(list(array.flat), self.routes), None):
            self.left_behind("NumPy arrays stay on the host, and this one holds tensors. Use a list instead.")
        return self.leave(array)

    def open(self, obj: Any, route: Route, rule: Rule | None, ident: int) -> Any:  # noqa: C901
        """Convert the children of a container, and rebuild it if any has changed. `ident` is its id.

        This is the hot loop, and the one stack frame that a level of nesting costs, so it is not cut into functions.
        """
        built, trail, leaves = self.built, self._trail, self.routes.leaves
        memo_key = ident if rule is None else (ident, rule)
        if memo_key in built:
            return built[memo_key]
        if ident in trail:
            return self._loop_back(obj, route, rule)
        if self.skipped and ident in self.skipped:
            return obj
        if len(trail) >= MAX_DEPTH:  # the path is made only if it is needed
            check_depth(self.verb, self.path)

        inline, outer_quick_type = route.inline, self._quick_type
        pairs: Any
        if inline is dict:
            children, pairs = obj, obj.items()
        elif inline is object:
            children = obj.__dict__
            pairs = children.items()
        elif inline is not None:
            children = obj
            holds_only_values = obj and type(obj[0]) in leaves and leaves.issuperset(map(type, obj))
            pairs = () if holds_only_values else enumerate(obj)
        else:
            children = self.flattened.get(ident)
            if children is None:
                children = self.flattened[ident] = route.handler.flatten(obj)
            pairs = children.items()
            rule = merge(rule, route.handler.traits.keep)
            if route.handler.traits.is_guess:
                self._quick_type = None
        before = self.items_seen
        self.items_seen = before + len(children)

        new: Any = None  # the children of the copy, from the first one that changes
        quick_type = self._quick_type
        converted, device = self.converted, self._device
        key = routed_type = None  # `inner` is the route of `routed_type`, kept for a run of like children
        try:
            for key, child in pairs:
                cls = type(child)
                if cls is quick_type and (rule is None or rule.step(key) is None):
                    child_id = id(child)
                    if child_id in converted:
                        out = converted[child_id]
                    elif device is None:
                        out = converted[child_id] = self._convert(child)
                    elif self._non_blocking:
                        out = converted[child_id] = child.to(device, None, True)
                    else:
                        out = converted[child_id] = child.to(device)
                elif cls in leaves:
                    continue
                else:
                    trail[ident] = key
                    if cls is not routed_type:
                        routed_type, inner = cls, self.routes[cls]
                    below = None if rule is None else rule.step(key)
                    if inner.kind is _OPEN and (below is None or not below.keep):
                        out = self.open(child, inner, below, id(child))
                    else:
                        out = self.visit(child, inner, below)
                if out is not child:
                    if new is None:
                        new = [*obj] if inline is list or inline is tuple else {**children}
                    new[key] = out
        except Exception:
            trail[ident] = key
            raise
        if routed_type is not None:  # only then was the object put on the trail
            del trail[ident]
        if inline is None:
            self._quick_type = outer_quick_type

        if new is None:
            new = obj
            if self.items_seen - before > HUGE:
                self.huge += [(self.path, obj, self.items_seen - before)]
        elif inline is tuple:
            new = tuple(new)
        elif inline is object:
            state, new = new, _new(type(obj))
            _set(new, "__dict__", state)
        elif inline is None:
            new = self.rebuild(obj, route.handler, new)
        if self._cycles is not None:
            new = self._close_cycle(obj, route.handler, new, ident)
        built[memo_key] = new
        return new

    def rebuild(self, obj: Any, handler: ExtendedHandler, children: Children) -> Any:
        try:
            return handler.rebuild(obj, children)
        except CannotRebuild as error:
            self.left_behind(str(error))
            return obj if error.result is None else error.result

    def _loop_back(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        """What a child should point at, in place of an ancestor that is still open."""
        cycles = self._cycles = self._cycles or Cycles()
        ident = id(obj)
        if ident not in cycles.changing:
            between = itertools.takewhile(lambda other: other != ident, reversed(self._trail))
            cycles.between.setdefault(ident, set()).update(between)
            return obj
        if ident not in cycles.stand_ins and not can_fill_later(obj):
            # In `pair = ([x],); pair[0].append(pair)`, the tuple cannot be made empty and filled later. So it is
            # opened a second time, under an id that no object has. That ends at the list, which gets a stand-in.
            inner = -len(self._trail)
            cycles.stand_ins.setdefault(ident, self.open(obj, route, rule, inner))
            self.flattened.pop(inner, None)
            self.built.pop(inner if rule is None else (inner, rule))
        return cycles.stand_ins.point_at(ident, obj)

    def _close_cycle(self, obj: Any, handler: ExtendedHandler, new: Any, ident: int) -> Any:
        cycles = self._cycles
        assert cycles is not None
        if ident in cycles.stand_ins:
            rebuilt = handler.rebuild(obj, handler.flatten(obj)) if new is obj else new
            return cycles.stand_ins.close(ident, handler, rebuilt)
        if new is not obj and ident in cycles.between:
            cycles.found_changing(ident)
            self._again = True
        return new
