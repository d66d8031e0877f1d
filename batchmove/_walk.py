"""The walker: rebuilds a batch around new tensors, copying only what has to change."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from batchmove import _anatomy
from batchmove._errors import warn
from batchmove._paths import MAX_DEPTH, Path, as_pattern, reraise, show, too_deep
from batchmove._route import TENSOR, VALUE, Children, Kind, Opener, Route, Routes, Stuck
from batchmove._rules import Rule, merge

Convert = Callable[..., torch.Tensor]
"""`convert(tensor)` or `convert(tensor, dtype)`. It returns the tensor itself to leave it alone."""

HUGE = 10_000
"""Items in a part, above which walking it for nothing is worth a warning."""

# The exact built-in containers, which the walker rebuilds in line. Their openers serve the other traversals.
DICT, LIST, TUPLE = "dict", "list", "tuple"
_OPEN = Kind.OPEN


class _TooDeep(Exception):
    pass


class Walk:
    """One traversal. Subclasses add to it through `finish`, `call`, `leave` and `guessed_at`.

    A batch usually takes one pass. Another follows when a cycle turns out to need copying, or when a
    rebuild had to wait for `finish`. Converted tensors are remembered, so no pass converts one again.
    """

    verb = "move"
    copies_all = False
    unfilled: Any = None
    """Truthy while some converted tensors hold no values yet."""

    # Rarely needed, so they start on the class.
    _again = False
    _guessed = 0
    _cycles: "_Cycles | None" = None
    _stuck: dict[Path, str] | None = None
    huge: list[tuple[Path, Any, int]] | None = None
    """Large parts in which nothing changed, innermost first."""

    def __init__(self, routes: Routes, convert: Convert, prefix: Path = ()) -> None:
        self.routes = routes
        self._convert = convert
        self._prefix = prefix
        self._items = 0
        self.converted: dict[Hashable, Any] = {}
        self._built: dict[Hashable, Any] = {}
        self._trail: dict[int, Hashable] = {}  # the open objects by id, each with the key being visited
        self._flat: dict[int, Children] = {}  # also keeps computed children alive, so that ids stay unique

    @property
    def path(self) -> Path:
        return (*self._prefix, *self._trail.values())

    def run(self, batch: Any, rule: Rule | None) -> Any:
        try:
            while True:
                out = self._visit(batch, self.routes[type(batch)], rule)
                if self.unfilled:
                    self.finish()
                if not self._again:
                    break
                self._again = False
                self._built.clear()
                if self._cycles:
                    self._cycles.shells.clear()
        except _TooDeep:
            raise too_deep(self.verb, self.path) from None
        except Exception as error:
            reraise(error, self.verb, self.path)
        if self._stuck:
            for path, reason in self._stuck.items():
                warn(
                    f"cannot {self.verb} the tensors in {show(path)}: {reason}\n"
                    f"If they are meant to stay, pass keep=[{as_pattern(path)}]."
                )
        return out

    def finish(self) -> None:
        """Give every converted tensor its values."""

    def call(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        """Deal with an object that has a function handler or its own `.to`, or that nothing can open."""
        return obj

    def leave(self, obj: Any) -> Any:
        """Deal with a kept part or a NumPy array."""
        return obj

    def guessed_at(self, tensor: torch.Tensor) -> None:
        """Hear of a converted tensor that was found by opening a plain object."""

    def stuck(self, reason: str) -> None:
        self._stuck = {**(self._stuck or {}), self.path: reason}

    def _visit(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        if rule is not None and rule.keep:
            return self.leave(obj)
        kind = route.kind
        if kind is _OPEN:
            return self._open(obj, route.opener, rule, id(obj))
        if kind is Kind.VALUE or kind is Kind.SHARED:
            return obj
        key: Hashable
        if kind is Kind.TENSOR:
            dtype = None if rule is None else rule.dtype
            if dtype is not None and (obj.dtype is dtype or not obj.is_floating_point()):
                dtype = None
            key = id(obj) if dtype is None else (id(obj), dtype)
            if key not in self.converted:
                self.converted[key] = self._convert(obj, dtype)
                if self._guessed and self.converted[key] is not obj:
                    self.guessed_at(obj)
        else:
            key = id(obj) if rule is None else (id(obj), rule)
            if key not in self.converted:
                self.converted[key] = self._array(obj) if kind is Kind.ARRAY else self.call(obj, route, rule)
        return self.converted[key]

    def _array(self, array: Any) -> Any:
        if array.dtype == object and any(isinstance(item, torch.Tensor) for item in array.flat):
            self.stuck("NumPy arrays stay on the host, and this one holds tensors. Use a list instead.")
        return self.leave(array)

    def _open(self, obj: Any, opener: Opener, rule: Rule | None, ident: int) -> Any:
        # This is the hot loop, and the one stack frame that a level of nesting costs.
        memo_key = ident if rule is None else (ident, rule)
        built, trail, routes = self._built, self._trail, self.routes
        if memo_key in built:
            return built[memo_key]
        if ident in trail:
            return self._loop_back(obj, opener, rule)
        if len(trail) >= MAX_DEPTH:
            raise _TooDeep

        shape = opener.name
        before = self._items
        pairs: Any
        if shape is LIST or shape is TUPLE:
            children = obj
            leaves = routes.leaves
            pairs = () if obj and type(obj[0]) in leaves and leaves.issuperset(map(type, obj)) else enumerate(obj)
        elif shape is DICT:
            children = obj
            pairs = obj.items()
        else:
            children = self._flat.get(ident)
            if children is None:
                children = self._flat[ident] = opener.flatten(obj)
            pairs = children.items()
            if opener.keeps is not None:
                rule = merge(rule, opener.keeps)
            if opener.guessed:
                self._guessed += 1
        self._items += len(children)

        new: Any = None
        if pairs:
            trail[ident] = None
            simple = rule is None and not self._guessed
            converted, convert = self.converted, self._convert
            for key, child in pairs:
                route = routes[type(child)]
                if route is VALUE:
                    continue
                trail[ident] = key
                if route is TENSOR and simple:
                    out = converted.get(child_id := id(child))
                    if out is None:
                        out = converted[child_id] = convert(child)
                else:
                    below = None if rule is None else rule.step(key)
                    if route.kind is _OPEN and (below is None or not below.keep):
                        out = self._open(child, route.opener, below, id(child))
                    else:
                        out = self._visit(child, route, below)
                if out is not child:
                    if new is None:
                        new = list(obj) if shape is LIST or shape is TUPLE else {**children}
                    new[key] = out
            del trail[ident]

        if opener.guessed:
            self._guessed -= 1
        if new is None and self.copies_all:
            new = list(obj) if shape is LIST or shape is TUPLE else {**children}
        if new is None:
            new = obj
            if self._items - before > HUGE:
                self.huge = self.huge or []
                self.huge.append((self.path, obj, self._items - before))
        elif shape is TUPLE:
            new = tuple(new)
        elif shape is not DICT and shape is not LIST:
            new = self._rebuild(obj, opener, new)
        if self._cycles is not None:
            new = self._close_cycle(obj, opener, new, ident)
        built[memo_key] = new
        return new

    def _rebuild(self, obj: Any, opener: Opener, children: Children) -> Any:
        if not opener.inert and self.unfilled:
            self._again = True  # users' code must not see unfilled tensors
            return obj
        try:
            return opener.rebuild(obj, children)
        except Stuck as stuck:
            self.stuck(str(stuck))
            return obj if stuck.result is None else stuck.result

    def _loop_back(self, obj: Any, opener: Opener, rule: Rule | None) -> Any:
        """What a child should point at, in place of an ancestor that is still open."""
        cycles = self._cycles = self._cycles or _Cycles()
        ident = id(obj)
        if ident not in cycles.changing:
            cycles.assumed_unchanged.add(ident)
            return obj
        if ident not in cycles.shells:
            if _anatomy.container_base(type(obj)) in _anatomy.IMMUTABLE:
                # It cannot be filled later, so build it now: the cycle also runs through something that can.
                inner = -len(self._trail)
                cycles.shells.setdefault(ident, self._open(obj, opener, rule, inner))
                self._flat.pop(inner, None)
                self._built.pop(inner if rule is None else (inner, rule))
            else:
                cycles.shells[ident] = _anatomy.shell(obj)
        return cycles.shells[ident]

    def _close_cycle(self, obj: Any, opener: Opener, new: Any, ident: int) -> Any:
        assert self._cycles is not None
        shell = self._cycles.shells.pop(ident, None)
        if shell is not None:
            if _anatomy.container_base(type(obj)) not in _anatomy.IMMUTABLE:
                opener.become(shell, opener.rebuild(obj, opener.flatten(obj)) if new is obj else new)
            return shell
        if new is not obj and ident in self._cycles.assumed_unchanged:
            self._cycles.assumed_unchanged.remove(ident)
            self._cycles.changing.add(ident)
            self._again = True
        return new


class _Cycles:
    """Objects that their own descendants point at. Each is taken to be unchanged until a pass shows it is not."""

    def __init__(self) -> None:
        self.assumed_unchanged: set[int] = set()
        self.changing: set[int] = set()
        self.shells: dict[int, Any] = {}


class _StructuralCopy(Walk):
    verb = "copy"
    copies_all = True

    def stuck(self, reason: str) -> None:
        pass


def structural_copy(obj: Any, routes: Routes, path: Path = ()) -> Any:
    """New containers and objects all the way down, around the same tensors and shared state."""
    return _StructuralCopy(routes.opening, lambda tensor, dtype=None: tensor, path).run(obj, None)
