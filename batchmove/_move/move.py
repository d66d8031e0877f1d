"""The walk that moves a batch to a device."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from batchmove._core import walk
from batchmove._core.errors import Refusal
from batchmove._core.inspect import places_in
from batchmove._core.paths import Path, reraise, show, type_name
from batchmove._core.patterns import Rule
from batchmove._core.routes import Kind, Route, Routes
from batchmove._move import results, upload
from batchmove._move.cast import Cast
from batchmove._move.collect import Collect, casts_of
from batchmove._move.devices import Target
from batchmove._move.own_to import call_shielded, run_within_reach

LARGE = 1 << 20
"""Bytes in a tensor, from which uploading it needlessly on every step is worth a warning."""

_OPEN = Kind.OPEN  # looking a member up in an enum is slow


class Move(walk.Walk):
    large: list[tuple[Path, torch.Tensor]] | None = None
    """Large tensors that were found by opening plain objects, and copied."""
    modules: list[tuple[Path, Any]] | None = None
    kept: list[tuple[Path, Any]] | None = None
    """Kept parts that may be on an accelerator."""
    moved_before: Container[int] = ()
    """The ids of what functions and `.to` methods gave in an earlier move. They are not called on those again."""

    def __init__(
        self, routes: Routes, target: Target, non_blocking: bool, pack: bool | None, prefix: Path = ()
    ) -> None:
        self.target, self.pack = target, pack
        non_blocking = non_blocking and target.streams
        convert = target.non_blocking if non_blocking else target.blocking
        walk.Walk.__init__(self, routes, convert, prefix, target.device, non_blocking)

    def send_ahead(self, batch: Any, rule: Rule | None) -> None:
        """Before the walk, send the tensors that are best sent together. The walk then finds them converted."""
        if not self._may_hold_many(batch):
            return
        collect = Collect(self.routes, self._prefix)
        collect.flattened = self.flattened  # so that both walks see the same computed children
        collect.run(batch, rule)
        found = collect.converted
        if not self.pack and len(found) < upload.FEW:
            return
        keys, tensors = list(found), list(found.values())
        try:
            others = self.send(tensors, casts_of(found))
        except Exception as error:
            reraise(error, self.verb, self._prefix)
        self.converted = dict(zip(keys, tensors, strict=True))
        for index in others:
            del self.converted[keys[index]]

    def _may_hold_many(self, batch: Any) -> bool:
        """A quick count of the items in plain containers, which saves a small batch the search for its tensors."""
        if self.pack:
            return True
        items, routes = [batch], self.routes
        for item in items:  # which grows
            route = routes[type(item)]
            if route.kind is _OPEN:
                children = vars(item) if route.inline is object else item
                if route.inline is None or len(items) + len(children) > upload.FEW:
                    return True
                items += children.values() if type(children) is dict else children
        return False

    def send(self, tensors: list[torch.Tensor], casts: upload.Casts) -> Sequence[int]:
        return upload.upload(tensors, casts, self.target.device, bool(self.pack), self._non_blocking)

    def share(self, obj: Any) -> None:
        if isinstance(obj, torch.nn.Module):
            self.modules = self.modules or []
            self.modules.append((self.path, obj))

    def leave(self, obj: Any) -> Any:
        kind = self.routes.opening[type(obj)].kind
        if kind is Kind.OPEN or (kind is Kind.TENSOR and not obj.is_cpu):
            self.kept = self.kept or []
            self.kept.append((self.path, obj))
        return obj

    def guessed_at(self, tensor: torch.Tensor) -> None:
        count = 0 if tensor.is_nested else tensor.numel()  # a tracer's is no int, and comparing it would bind the trace
        if type(count) is int and count * tensor.itemsize >= LARGE and tensor.is_cpu:
            self.large = self.large or []
            self.large.append((self.path, tensor))

    def call(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        assert route.call is not None
        if id(obj) in self.moved_before:
            return obj
        if rule is not None:
            self._refuse_keep_inside(obj, route, rule)
        is_own = route.kind is Kind.OWN_TO
        if is_own:
            moved = self._call_own_to(obj, route.call)
        elif results.is_final(obj, self.target.device, self.routes):
            moved = obj
        else:
            moved = route.call(obj, self.target.device, self._non_blocking)
        if rule is not None:
            moved = run_within_reach(lambda: Cast(self.routes, self.path), moved, rule, self.routes)
        if not is_own and moved is not obj:
            results.remember(moved, self.target.device, self.routes)
        return moved

    def _call_own_to(self, obj: Any, call: Callable[..., Any]) -> Any:
        try:
            moved, large = call_shielded(call, obj, self.target.device, self._non_blocking)
        except TypeError as error:
            if not (self._non_blocking and "non_blocking" in str(error)):
                raise
            # Its **kwargs go to a `.to` that has no such flag.
            moved, large = call_shielded(call, obj, self.target.device, False)
        if large:
            self.huge += [((*self.path, *path), part, items) for path, part, items in large]
        return moved

    def _refuse_keep_inside(self, obj: Any, route: Route, rule: Rule) -> None:
        keeps = [(pattern, used) for pattern, used in rule.cursors if pattern.option == "keep"]
        if not keeps:
            return
        # A wildcard is at fault only if it really matches something in there.
        inside = [pattern.steps[used:] for pattern, used in keeps if not {"*", "**"} & {*pattern.steps[: used + 1]}]
        places = places_in(obj, self.routes, rule, enter=lambda place: place.rule is not None)
        inside += [p.path for p in places if p.rule and p.rule.keep and not _is_own_rule(p.rule, rule)][:1]
        if inside:
            raise Refusal(
                f"a keep pattern points inside it, at {show((*self.path, *inside[0]))}, but a {type_name(obj)} "
                f"is moved by {route.name}, which decides what stays.\nLeave that part on the host there, or "
                f"register a handler: batchmove.register({type_name(obj)}, batchmove.Fields(...))."
            )


def _is_own_rule(found: Rule, given: Rule) -> bool:
    """Whether a `keep` match comes from a handler inside the object, and not from the caller."""
    return {pattern for pattern, _ in given.cursors}.isdisjoint(p for p in found.matched if p.option == "keep")
