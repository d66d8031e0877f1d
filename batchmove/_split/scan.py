"""Take a batch apart into a `PartTree`, and give each part the axis or the `Ragged` rule that `dims` has for it.

Nothing is decided here that a rule or a handler does not say. What they leave open is for `contract.py`.
"""

import functools
from typing import Any, NamedTuple

from batchmove._core.errors import BatchMoveError, Refusal
from batchmove._core.handler import Along, ExtendedHandler, Samples
from batchmove._core.paths import Argument, Path, TooDeep, as_pattern, check_depth, has_pattern, reraise
from batchmove._core.patterns import UNSET, Rule, merge
from batchmove._core.ragged import Ragged
from batchmove._core.routes import ARRAY, SHARED, TENSOR, VALUE, Kind, Routes
from batchmove._handlers.containers import ITEMS, ItemsAndAttributes
from batchmove._handlers.records import RecordHandler
from batchmove._handlers.splitter import Closed, Sliceable, own_size
from batchmove._handlers.tensors import TENSOR_ROWS
from batchmove._split.layout import (
    MIXED,
    Container,
    Flat,
    Key,
    List,
    LookupTable,
    Loop,
    Part,
    PartTree,
    RaggedGroup,
    Rows,
    descend,
)


class _Context(NamedTuple):
    """What a part inherits from the containers around it."""

    axis: int
    groups: dict[Ragged, RaggedGroup]
    ragged: RaggedGroup | None = None


def scan(batch: Any, routes: Routes, rule: Rule | None, along: Along, verb: str) -> PartTree:
    """The tree of a batch. `along` has the default axis, and `verb` is what an error says was being done."""
    return _Scan(PartTree(batch), routes.opening, along, verb).run(rule)


class _Scan:
    """A level of nesting costs three stack frames: `_visit`, `_open` and `_fill`."""

    def __init__(self, tree: PartTree, routes: Routes, along: Along, verb: str) -> None:
        self._tree, self._routes, self._along, self._verb = tree, routes, along, verb
        self._seen: dict[Any, Part] = {}
        self._ancestors: dict[int, Container] = {}
        self._at: Path = ()
        self._outermost = _Context(along.axis, {})

    def run(self, rule: Rule | None) -> PartTree:
        tree = self._tree
        try:
            if rule is None or rule.axis is not None:
                tree.root = self._visit(tree.batch, (), rule, self._scope(tree.batch, rule, self._outermost))
        except Exception as error:
            if type(error) is BatchMoveError:
                raise
            reraise(error, self._verb, self._at)
        tree.groups = [group for group in tree.groups if group.flats or isinstance(group.key, Key)]
        return tree

    def _scope(self, owner: Any, rule: Rule | None, context: _Context) -> _Context:
        """The context below `owner`, where the paths of the `Ragged` rules in `rule` start."""
        if rule is None:
            return context
        raggeds = [pattern.value for pattern, _ in rule.cursors if isinstance(pattern.value, Ragged)]
        groups = {ragged: RaggedGroup(ragged, owner) for ragged in raggeds}
        self._tree.groups += groups.values()
        return context._replace(groups=context.groups | groups) if groups else context

    def _visit(self, obj: Any, path: Path, rule: Rule | None, context: _Context) -> Part | None:
        """The part for `obj`, or `None` if it has nothing to cut."""
        self._at = path
        route = self._routes[type(obj)]
        if route is VALUE or route is SHARED:
            return None
        if route is TENSOR and rule is None and context is self._outermost:
            return self._tensor(obj, path)
        # The `Ragged` rules whose index, offsets, ends or lengths this part is.
        keyed = [context.groups[p.value] for p in rule.matched if p.option == "Ragged"] if rule else []
        context = _with_rule(context, rule, bool(keyed))
        handler = TENSOR_ROWS if route is TENSOR or route is ARRAY else route.handler
        handler = Closed() if route.kind is Kind.OPAQUE else handler
        along = self._along
        if rule is not None or context.axis != along.axis:
            along = Along(context.axis, rule, along.joining, along.memo)
        if id(obj) in self._ancestors:
            loop = Loop(obj, path, handler, along)
            loop.target = self._ancestors[id(obj)]
            return loop
        key = id(obj), rule, context.axis, context.ragged
        if key not in self._seen or keyed:
            part = self._leaf(Part(obj, path, handler, along), context, keyed)
            if part is None and handler.samples(obj, along) is Samples.NOWHERE:
                return None
            self._seen[key] = part = part or self._open(obj, path, handler, along, context)
            self._tree.parts.append(part)
            for group in keyed:
                group.key = part
        return self._seen[key]

    def _tensor(self, tensor: Any, path: Path) -> Part | None:
        """The quick way for a tensor that no rule touches. A batch may hold thousands."""
        part = self._seen.get(id(tensor))
        if part is None and tensor.ndim:
            part = self._seen[id(tensor)] = Rows(tensor, path, TENSOR_ROWS, self._along)
            if self._along.axis:
                _check_axis(part)
            part.rows = tensor.size(self._along.axis)
            self._tree.parts.append(part)
        return part

    def _leaf(self, found: Part, context: _Context, keyed: list[RaggedGroup]) -> Part | None:
        """The part for something that is cut without being opened."""
        obj, handler, along = found.obj, found.handler, found.along
        place = obj, found.path, handler, along
        if numbered := [group for group in keyed if group.rule.lengths is None]:
            key = Key(*place)
            key.group = numbered[0]
            return key
        samples = handler.samples(obj, along)
        is_named = along.rule is not None and along.rule.is_named
        if context.ragged is not None and samples is not Samples.NOWHERE:
            items = handler.items(obj)
            is_a_list_of_rows = items is not None and (is_named or self._routes.holds_only_values(items))
            if is_a_list_of_rows or samples is not Samples.IN_CHILDREN:
                flat = Flat(*place)
                flat.group, flat.is_named = context.ragged, is_named or items is None
                flat.group.flats.append(flat)
                return flat
        if samples is Samples.OWN_OR_SHARED and not is_named:
            table = LookupTable(*place)
            table.length = handler.size(obj, along)
            return table
        if samples in (Samples.OWN, Samples.OWN_OR_SHARED):
            _check_axis(found)
            rows = Rows(*place)
            rows.rows = handler.size(obj, along)
            return rows
        return None

    def _open(self, obj: Any, path: Path, handler: ExtendedHandler, along: Along, context: _Context) -> Container:
        """The part for a container. A list that is known to hold samples is not looked into."""
        check_depth(self._verb, path)
        items = handler.items(obj)
        if items is not None and handler.traits.inline is None and len(handler.flatten(obj)) > len(items):
            handler, items = ItemsAndAttributes(handler), None
        if items is None:
            self._fill(container := Container(obj, path, handler, along), context)
            _mark_private_lists(container)
            return container
        part = List(obj, path, handler, along)
        part.items, part.children, part.parts = items, dict(enumerate(items)), {}
        if along.rule is not None and _says_per_sample(along.rule):
            part.by_rule = True
        elif along.rule is not None or not self._routes.holds_only_values(items):
            ancestors = dict(self._ancestors)
            try:
                self._fill(part, context)
            except (TooDeep, RecursionError):
                if not self._may_be_linked_samples(items, ancestors):
                    raise
                self._ancestors, part.parts, part.by_rule = ancestors, {}, True
        if part.rows is not None and along.rule is not None and along.rule.is_named:
            part.by_rule = bool(part.by_rule)  # as in {"state": 1}, which is about the axes of the tensors in it
        return part

    def _may_be_linked_samples(self, items: list[Any], ancestors: dict[int, Container]) -> bool:
        """Whether these may be samples that lead on through their corpus, as sentences with a `next` do."""
        is_outermost = not any(ancestor.handler.traits.is_guess for ancestor in ancestors.values())
        return is_outermost and all(self._routes[type(item)].handler.traits.is_guess for item in items)

    def _fill(self, container: Container, context: _Context) -> None:
        """Visit the children, and note the number of rows that they have in common."""
        obj, path = container.obj, container.path
        own = container.handler.own_dims(obj)
        rule, context = merge(container.along.rule, own), self._scope(obj, own, context)
        container.children, container.parts = container.handler.flatten(obj), {}
        self._ancestors[id(obj)] = container
        shared = set()
        for name, child in container.children.items():
            below = rule if rule is None or name is ITEMS else rule.step(name)
            if isinstance(container, List) and below is not None and _speaks_of_an_item(below):
                container.by_rule = False
            if below is not None and below.axis is None:
                shared.add(name)
                continue
            inside = self._scope(child, below, context) if isinstance(name, Argument) else context
            if part := self._visit(child, path if name is ITEMS else (*path, name), below, inside):
                container.parts[name] = part
        del self._ancestors[id(obj)]
        rows = {part.rows for part in container.parts.values()} - {None}
        container.shared, container.rows = shared, MIXED if len(rows) > 1 else next(iter(rows), None)


def _with_rule(context: _Context, rule: Rule | None, is_key: bool) -> _Context:
    if is_key:
        return context._replace(axis=0, ragged=None)
    if rule is None or rule.axis is UNSET or rule.axis is None:
        return context
    if isinstance(rule.axis, Ragged):
        return context._replace(ragged=context.groups[rule.axis])
    return context._replace(axis=rule.axis, ragged=None)


def _says_per_sample(rule: Rule) -> bool:
    is_lengths = any(p.option == "Ragged" and p.value.lengths is not None for p in rule.matched)
    return is_lengths or (rule.is_named and rule.axis == 0)


@functools.lru_cache(maxsize=4096)
def _speaks_of_an_item(rule: Rule) -> bool:
    """Whether a pattern such as "views.*" or "0.ids" reaches this item of a list, which is therefore not a sample."""
    says_how_to_cut = (pattern.value is not None and "**" not in pattern.steps for pattern, _ in rule.cursors)
    return rule.is_named or any(says_how_to_cut)


def _check_axis(part: Part) -> None:
    axis = part.along.axis
    if part.shape is not None and not -len(part.shape) <= axis < len(part.shape):
        cure = (
            f"Give it a rule of its own, such as dims={{{as_pattern(part.path)}: 0}}."
            if has_pattern(part.path)
            else "Pass it by keyword, and set that name to 0 in dims."
        )
        raise Refusal(f"it has {len(part.shape)} dimension(s), so no axis {axis}. {cure}")


def _mark_private_lists(container: Container) -> None:
    """A list under `_names` may be bookkeeping that is as long as the batch by chance, so it is not guessed at."""
    handler = container.handler.inner if isinstance(container.handler, Sliceable) else container.handler
    if not (handler.traits.is_guess or isinstance(handler, RecordHandler)):
        return
    for name, part in container.parts.items():
        if not str(name).startswith("_") or not (isinstance(part, List) or part.rows is None):
            continue
        for inner in descend(part, lambda inner: isinstance(inner.obj, dict | list | tuple)):
            if isinstance(inner, List):
                # An object with no tensors whose `len` is the list's has told us where its samples are.
                inner.is_private = container.rows is not None or own_size(container.obj) != len(inner.items)
