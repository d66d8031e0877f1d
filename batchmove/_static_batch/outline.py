"""Whatever is at "labels" in this batch must fill the fixed tensor that was made for "labels".

A move goes by which tensor is which, so its walk cannot do that. An `Outline` notes the structure of the example
batch, and matches each later batch to it place by place.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch

from batchmove._core.errors import BatchMoveError, Refusal
from batchmove._core.handler import Children, ExtendedHandler
from batchmove._core.inspect import places_in
from batchmove._core.paths import Path, as_pattern, check_depth, reraise, show, type_name
from batchmove._core.patterns import Rule, merge
from batchmove._core.routes import Kind, Route, Routes
from batchmove._core.walk import StandIns, Walk, can_fill_later

Call = Callable[[Any, Path], Any]
"""Moves the part at a path with its registered function or its own `.to`."""

AfterRebuild = Callable[[Path, Any, Children, Any], Any]
"""Given a path, the object there, its new children and what its handler has built, gives what to use."""


class FixedSlot(NamedTuple):
    """A place that holds a tensor, with the example's, and the dtype that the rules give it."""

    path: Path
    tensor: torch.Tensor
    dtype: torch.dtype


@dataclass(eq=False)
class _Holder:
    """A container of the example that leads to a slot."""

    path: Path
    cls: type
    handler: ExtendedHandler
    keys: set[Hashable]
    rule: Rule | None = None
    tensor_keys: list[Hashable] = field(default_factory=list)
    slots: slice = field(default_factory=lambda: slice(0))
    """Where the slots of `tensor_keys` are among all."""
    holders: dict[Hashable, "_Holder"] = field(default_factory=dict)
    ancestors: dict[Hashable, "_Holder"] = field(default_factory=dict)
    """Children that point back at a container further out."""
    links: dict[Hashable, "_Holder"] = field(default_factory=dict)
    """Children that are also in an earlier place, where they have their outline."""
    called: list[Hashable] = field(default_factory=list)
    others: dict[Hashable, Rule | None] = field(default_factory=dict)
    """Children with no tensor to move."""


Opened = dict[_Holder, tuple[Any, Children]]


_BE_ALIKE = (
    "A StaticBatch takes only batches like its example. Pad this one or drop it, make a StaticBatch for each form"
)


def refuse(path: Path, difference: str, cure: str = _BE_ALIKE) -> NoReturn:
    raise BatchMoveError(
        f"cannot load this batch: {show(path)} {difference}.\n"
        f"{cure}, or leave the part out with keep=[{as_pattern(path)}]."
    )


def refuse_two(path: Path, other: Path, things: str, duplicate: str) -> NoReturn:
    raise BatchMoveError(
        f"cannot load this batch: {show(path)} and {show(other)} are two {things} here, but "
        f"one in the StaticBatch's example.\nGive the example a {duplicate} for one of them."
    )


class _NoTensor(Walk):
    """Checks that a part in which the example had no tensor has none in this batch either."""

    verb = "load"

    def __init__(self, routes: Routes, path: Path, checked: dict[Hashable, Any]) -> None:
        """`checked` has the containers that have passed, by id, since many samples may share one."""
        super().__init__(routes, _refuse_part, path)
        self.skipped = self._checked = checked

    def run(self, batch: Any, rule: Rule | None) -> None:
        super().run(batch, rule)
        self._checked.update(self.built)

    def passes(self, obj: Any, rule: Rule | None) -> bool:
        try:
            self.run(obj, rule)
        except BatchMoveError:
            return False
        return True

    def call(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        _refuse_part(obj)


def _refuse_part(obj: Any, dtype: torch.dtype | None = None) -> NoReturn:
    raise Refusal(f"it is a {type_name(obj)}, but the StaticBatch's example has nothing to move there.")


class _Root:
    """Holds the batch, so that a batch that is a bare tensor needs no case of its own."""


class _RootHandler(ExtendedHandler):
    def flatten(self, obj: Any) -> Children:
        return {_Root: obj}

    def rebuild(self, obj: Any, children: Children) -> Any:
        return children[_Root]


def _below(path: Path, key: Hashable) -> Path:
    return path if key is _Root else (*path, key)


class Outline:
    def __init__(self, example: Any, routes: Routes, rule: Rule | None, call: Call, device: torch.device) -> None:
        self._routes, self._call, self._device = routes, call, device
        self.slots: list[FixedSlot] = []
        """They hold the example's tensors, so clear the list after use."""
        self._called: list[tuple[_Holder, Hashable]] = []
        self._root = _Holder((), object, _RootHandler(), {_Root})
        self.computes = False
        """Whether a handler's `rebuild` may compute tensors, or raise."""
        self._outlined: dict[Hashable, tuple[Any, _Holder]] = {}  # with each container, so that its id stays its own
        self._checked: dict[Hashable, Any] = {}
        self._note_children(self._root, {_Root: example}, rule, routes, {})
        del self._outlined, self._checked  # they hold the example

    def _note_children(
        self, holder: _Holder, children: Children, rule: Rule | None, routes: Routes, around: dict[int, _Holder]
    ) -> None:
        """`around` has the containers that lead here, by id. Slots are listed as `open` lists tensors."""
        own = []
        for key, child in children.items():
            path, inner_routes = _below(holder.path, key), routes
            below = rule if key is _Root or rule is None else rule.step(key)
            if below is not None and below.keep:
                continue
            if routes[type(child)].call is not None:
                holder.called.append(key)
                self._called.append((holder, key))
                child, inner_routes, below = self._call(child, path), routes.opening, None
            route = inner_routes[type(child)]
            if route.kind is Kind.TENSOR:
                was_left_by_a_call = inner_routes is not self._routes and child.device.type != self._device.type
                if not was_left_by_a_call:
                    cast = None if below is None else below.cast_of(child)
                    own.append((key, FixedSlot(path, child, cast or child.dtype)))
            elif id(child) in around:
                holder.ancestors[key] = around[id(child)]
            elif (identity := (id(child), below, id(inner_routes))) in self._outlined:
                holder.links[key] = self._outlined[identity][1]
            elif inner := self._holder(child, path, below, inner_routes, around):
                holder.holders[key] = inner
                self._outlined[identity] = child, inner
            elif inner_routes is self._routes:
                holder.others[key] = below
        holder.tensor_keys, holder.slots = [key for key, _ in own], slice(len(self.slots), len(self.slots) + len(own))
        self.slots += [slot for _, slot in own]

    def _holder(
        self, obj: Any, path: Path, rule: Rule | None, routes: Routes, around: dict[int, _Holder]
    ) -> _Holder | None:
        """The outline of a part, or `None` if there is nothing in it to move."""
        route = routes[type(obj)]
        if route.kind is Kind.OPAQUE:
            raise BatchMoveError(f"cannot open {show(path)}, a {type_name(obj)}. Register a Handler for it.")
        if route.kind is not Kind.OPEN or _NoTensor(routes, path, self._checked).passes(obj, rule):
            return None
        check_depth("load", path)
        children, rule = route.handler.flatten(obj), merge(rule, route.handler.traits.keep)
        holder = _Holder(path, type(obj), route.handler, set(children), rule)
        self._note_children(holder, children, rule, routes, around | {id(obj): holder})
        leads_to_a_slot = any((holder.tensor_keys, holder.holders, holder.called, holder.ancestors, holder.links))
        self.computes |= leads_to_a_slot and route.handler.traits.rebuild_reads_values
        return holder if leads_to_a_slot else None

    def open(self, batch: Any) -> tuple[list[Any], Opened]:
        """What the batch has in each slot, and its containers for `rebuild`. It refuses another structure."""
        found: list[Any] = []
        opened: Opened = {}
        self._open(self._root, batch, found, opened, {})
        if self._called:
            self._check_called(found, opened)
        return found, opened

    def _open(self, holder: _Holder, obj: Any, found: list[Any], opened: Opened, checked: dict[Hashable, Any]) -> None:
        children = holder.handler.flatten(obj)
        if children.keys() != holder.keys:
            _check_keys(holder, children)
        if holder.called:
            moved = {key: self._call(children[key], _below(holder.path, key)) for key in holder.called}
            children = {**children, **moved}
        opened[holder] = obj, children
        for key, rule in holder.others.items():
            if type(children[key]) not in self._routes.leaves:
                _NoTensor(self._routes, _below(holder.path, key), checked).run(children[key], rule)
        for key, ancestor in holder.ancestors.items():
            if children[key] is not opened[ancestor][0] or not can_fill_later(children[key]):
                refuse((*holder.path, key), f"must point back at {show(ancestor.path)}, which must not be a tuple")
        for key, inner in holder.holders.items():
            if type(children[key]) is not inner.cls:
                refuse(inner.path, f"is a {type_name(children[key])}, but the example's is a {inner.cls.__name__}")
            self._open(inner, children[key], found, opened, checked)
        for key, earlier in holder.links.items():
            if children[key] is not opened[earlier][0]:
                refuse_two((*holder.path, key), earlier.path, "objects", "deep copy")
        found += map(children.__getitem__, holder.tensor_keys)

    def _check_called(self, found: list[Any], opened: Opened) -> None:
        """Whatever a function or a `.to` has moved needs a slot, or a graph would not see it."""
        in_slots = set(map(id, found))
        for holder, key in self._called:
            path = _below(holder.path, key)
            for place in places_in(opened[holder][1][key], self._routes, prefix=path, verb="load"):
                is_moved = place.route.kind is Kind.TENSOR and place.obj.device.type == self._device.type
                if is_moved and not place.kept and id(place.obj) not in in_slots:
                    refuse(path, f"has a tensor at {show(place.path)}, but the example has none to move there")


class Rebuilding:
    """Puts one batch back together, with `tensors` in its slots."""

    def __init__(self, opened: Opened, tensors: list[torch.Tensor], after_computing: AfterRebuild) -> None:
        self._opened, self._tensors, self._after_computing = opened, tensors, after_computing
        self._built: dict[_Holder, Any] = {}
        self._stand_ins = StandIns()

    def batch(self) -> Any:
        return self._rebuild(next(iter(self._opened)))

    def _rebuild(self, holder: _Holder) -> Any:
        obj, old = self._opened[holder]
        children = {**old}
        children.update(zip(holder.tensor_keys, self._tensors[holder.slots], strict=True))
        for key, inner in holder.holders.items():
            children[key] = self._built[inner] = self._rebuild(inner)
        for key, earlier in holder.links.items():
            children[key] = self._built[earlier]
        for key, ancestor in holder.ancestors.items():
            children[key] = self._stand_ins.point_at(ancestor, old[key])
        try:
            new = holder.handler.rebuild(obj, children)
        except Exception as error:
            reraise(error, "load", holder.path)
        if holder.handler.traits.rebuild_reads_values:
            new = self._after_computing(holder.path, obj, children, new)
        return self._stand_ins.close(holder, holder.handler, new) if self._stand_ins else new


def _check_keys(holder: _Holder, children: Children) -> None:
    """Only a part that is kept may come and go."""
    new = [key for key in children if key not in holder.keys]
    for key in [*new, *sorted(holder.keys - children.keys(), key=str)]:
        if (below := holder.rule and holder.rule.step(key)) is None or not below.keep:
            refuse((*holder.path, key), "is not in the example" if key in children else "is missing")
