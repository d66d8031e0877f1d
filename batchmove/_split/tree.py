"""A batch as a tree of parts, each knowing how many rows it holds."""

import collections
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError, Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Children, ExtendedHandler, Samples
from batchmove._core.inspect import places_in
from batchmove._core.paths import MAX_DEPTH, Path, as_pattern, reraise, too_deep, type_name
from batchmove._core.patterns import UNSET, Rule, merge
from batchmove._core.routes import ARRAY, SHARED, TENSOR, VALUE, Kind, Routes

MIXED = -1
"""The `rows` of a part whose members disagree."""


class Part:
    """A tensor or array (no handler), an object that cuts itself (`whole`), or a container of parts."""

    handler: ExtendedHandler | None = None
    rule: Rule | None = None
    whole = False
    children: Children = {}  # noqa: RUF012 - replaced, never changed
    parts: dict[Any, "Part"] = {}  # noqa: RUF012
    """The children that are parts. Values, 0-d tensors and shared things are not."""
    items: list[Any] | None = None
    """The items of a list or tuple that could hold one per sample."""
    per_sample = False
    shared: Collection[Any] = ()
    """The keys of the children that `dims` gives whole to every shard."""
    loops_to: "Part | None" = None
    """For a reference to an ancestor, that ancestor."""

    def __init__(self, obj: Any, path: Path, axis: int, rows: int | None) -> None:
        self.obj, self.path, self.axis = obj, path, axis
        self.rows = rows
        """The number of samples if every undecided list is structure; `None` if nothing here has rows."""

    def walk(self) -> Iterator["Part"]:
        """This part and those below it, once each, parents first, stopping at per-sample lists."""
        stack, seen = [self], set()
        while stack:
            part = stack.pop()
            if id(part) not in seen:
                seen.add(id(part))
                yield part
                if not part.per_sample:
                    stack += reversed(part.parts.values())

    def leaves(self) -> Iterator["Part"]:
        """The parts whose own size counts."""
        return (part for part in self.walk() if part.rows is not None and (part.per_sample or not part.parts))


ITEMS = object()


class _Annotated(ExtendedHandler):
    """Shows a list subclass as its items and its attributes, since each may or may not be per sample."""

    def __init__(self, handler: ExtendedHandler) -> None:
        self._handler = handler

    def flatten(self, obj: Any) -> Children:
        others = {key: child for key, child in self._handler.flatten(obj).items() if type(key) is not int}
        return {ITEMS: self._handler.items(obj), **others}

    def rebuild(self, obj: Any, children: Children) -> Any:
        resized = self._handler.with_items(obj, children[ITEMS])
        others = {key: child for key, child in children.items() if key is not ITEMS}
        return self._handler.rebuild(resized, {**self._handler.flatten(resized), **others})


class Marks:
    """Remembers the first tensor of each per-sample list that `split` has cut, and how far down it lies.

    The shards `[a]` and `[b]` could come from the samples `[a, b]` or from the one tensor `[cat(a, b)]`.
    Nothing in them says which, and a list cannot be tagged, so this is how `concat` knows.
    """

    def __init__(self) -> None:
        self._marks: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._values: collections.deque[tuple[Any, bool]] = collections.deque(maxlen=256)

    def note(self, piece: Any, per_sample: bool) -> None:
        """For nested lists of plain values, which have no tensor to mark, remember the last few themselves."""
        self._values.append((piece, per_sample))

    def noted(self, piece: Any) -> bool | None:
        return next((per_sample for known, per_sample in list(self._values) if known is piece), None)

    @staticmethod
    def _first(part: Part) -> tuple[Any, int]:
        depth = 0
        while inner := next((inner for inner in part.parts.values() if inner.rows is not None), None):
            part, depth = inner, depth + 1
        return part.obj, depth

    def mark(self, item: Part) -> None:
        obj, depth = self._first(item)
        if item.rows is not None:
            self._add(obj, depth + 1)

    def carry(self, converted: dict[Any, Any]) -> None:
        """Mark the moved copies of marked tensors, given a walk's `converted`."""
        for key, new in converted.items() if self._marks else ():
            if mark := self._marks.get(key[0] if type(key) is tuple else key):
                self._add(new, mark[1])

    def _add(self, obj: Any, depth: int) -> None:
        if type(obj).__weakrefoffset__:
            marks, key = self._marks, id(obj)
            marks[key] = weakref.ref(obj, lambda _: marks.pop(key, None)), depth

    def is_marked(self, sequence: Part) -> bool:
        obj, depth = self._first(sequence)
        return self._marks.get(id(obj), (None, None))[1] == depth


SAMPLES = Marks()


class Scan:
    """Builds the tree. Lists at the paths in `per_sample` are taken to hold one item per sample."""

    def __init__(self, routes: Routes, verb: str, per_sample: Collection[Path] = ()) -> None:
        self._routes, self._verb, self._per_sample = routes, verb, per_sample
        self._seen: dict[Any, Part] = {}
        self._open: dict[int, Part] = {}
        self._at: Path = ()
        self.has_lists = False

    def run(self, batch: Any, rule: Rule | None, axis: int) -> Part:
        try:
            root = self._scan(batch, (), rule, axis)
        except Exception as error:
            if type(error) is BatchMoveError:
                raise
            reraise(error, self._verb, self._at)
        return Part(batch, (), axis, None) if root is None or root is _SHARED else root

    def _scan(self, obj: Any, path: Path, rule: Rule | None, axis: int) -> Part | None:
        named = rule is not None and rule.axis is not UNSET
        if rule is not None and named:
            if rule.axis is None:
                return _SHARED
            axis = rule.axis
        self._at = path
        opening = self._routes.opening
        route = opening[type(obj)]
        if route is VALUE or route is SHARED:
            return None
        key = id(obj) if rule is None and not axis else (id(obj), rule, axis)
        if key in self._seen and id(obj) not in self._open:
            return self._seen[key]
        if route is TENSOR or route is ARRAY:
            if not obj.ndim:
                return None
            if not -obj.ndim <= axis < obj.ndim:
                raise Refusal(
                    f"it has {obj.ndim} dimension(s), so no axis {axis}. "
                    f"Give it a rule of its own, such as dims={{{as_pattern(path)}: 0}}."
                    if as_pattern(path) != '""' or not path
                    else f"it has {obj.ndim} dimension(s), so no axis {axis}. Pass it by keyword, "
                    "and set that name to 0 in dims."
                )
            part = self._seen[key] = Part(obj, path, axis, obj.size(axis) if route is TENSOR else obj.shape[axis])
            return part

        part = Part(obj, path, axis, None)
        if id(obj) in self._open:
            part.loops_to = self._open[id(obj)]
            return part
        if len(path) >= MAX_DEPTH:
            raise too_deep(self._verb, path)
        if route.kind is Kind.OPAQUE or (self._routes[type(obj)].call is not None and self._is_sealed(obj)):
            raise Refusal(
                f"a {type_name(obj)} can be moved, but nothing can open it. Register a Handler for it; or, if "
                f"it is shared by all samples, pass dims={{{as_pattern(path)}: None}}."
            )
        handler = part.handler = route.handler
        self._seen[key] = part
        part.rule = rule
        if handler.samples(obj, Along(axis, rule)) is Samples.OWN:
            part.rows, part.whole = handler.size(obj, Along(axis, rule)), True
            return part

        items = handler.items(obj)
        if items is not None and handler.traits.inline is None and len(handler.flatten(obj)) > len(items):
            handler, items = _Annotated(handler), None
            part.handler = handler
        part.items = items
        if items is not None:
            self.has_lists = True
            if path in self._per_sample or (rule is not None and rule.is_named and axis == 0):
                part.per_sample, part.rows = True, len(items)
                return part
            if rule is None and type(obj) in (list, tuple) and opening.holds_only_values(items):
                part.children = dict(enumerate(items))
                return part
        rule = merge(rule, handler.own_dims(obj))
        children = part.children = handler.flatten(obj)
        parts = part.parts = {}
        self._open[id(obj)] = part
        rows = None
        for name, child in children.items():
            below = rule if rule is None or name is ITEMS else rule.step(name)
            if below is not None and below.is_named:
                part.items = None  # a rule for an item says that the list is structure
            inner = self._scan(child, path if name is ITEMS else (*path, name), below, axis)
            if inner is _SHARED:
                part.shared = {*part.shared, name}
            elif inner is not None:
                parts[name] = inner
                if inner.rows is not None and inner.rows != rows:
                    rows = inner.rows if rows is None else MIXED
        del self._open[id(obj)]
        part.rows = rows
        return part

    def _is_sealed(self, obj: Any) -> bool:
        """Whether an object that knows how to move shows us nothing that it could be moving."""
        if self._routes.opening[type(obj)].handler.samples(obj, FIRST_AXIS) is Samples.OWN:
            return False
        places = list(places_in(obj, self._routes))[1:]
        if any(place.route in (TENSOR, ARRAY) or isinstance(place.obj, list | tuple) for place in places):
            return False
        return not places or any(
            place.route.kind is not Kind.OPEN and type(place.obj) not in _SCALARS for place in places
        )


_SCALARS = (type(None), bool, int, float, str, torch.device, torch.dtype)
_SHARED = Part(None, (), 0, None)
