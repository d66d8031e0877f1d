"""`Reader`: find the `Layout` of a batch, or of each of several shards, under one set of rules and with one memory.

It asks in the contract's order: a rule or a handler, then what earlier batches showed, then `contract.py`. What is
still in doubt after that is an error. Shards are read together, since one may show what another leaves open: `[a]`
beside `[b, c]` can only be samples.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import ShardError
from batchmove._core.handler import Along
from batchmove._core.object_state import all_equal
from batchmove._core.paths import Path, show
from batchmove._core.patterns import Pattern, compile_rule
from batchmove._core.routes import CurrentRoutes, Routes
from batchmove._core.unmatched import warn_unmatched
from batchmove._split import checks, contract, ragged, receipts
from batchmove._split.contract import BatchReading, Fit, Reason
from batchmove._split.layout import MIXED, Container, Key, Layout, List, LookupTable, Part, PartTree, Rows, descend
from batchmove._split.memory import Memory
from batchmove._split.scan import scan

Known = Mapping[Path, bool]
"""Whether the list at each of some paths is per sample."""


class Scattered(NamedTuple):
    """What a wrapper knows of the inputs that some outputs came from."""

    sizes: list[int]
    lists: Mapping[int, tuple[Any, bool]]
    """The shards' lists by their ids, each with whether it is per sample, since a model may pass one on."""


class Reader:
    """Holds one set of `dims` rules. With no `memory`, as for the plain functions, each batch is read on its own.

    A `verb` is only what an error says was being done.
    """

    def __init__(self, current: CurrentRoutes, patterns: Sequence[Pattern], memory: Memory | None) -> None:
        self.patterns = dict.fromkeys(pattern for pattern in patterns if pattern.option == "dims")
        self.rule = compile_rule(patterns)
        self.memory, self._current = memory, current
        self._unchecked = list(self.patterns)  # they are held against the first batch

    @property
    def routes(self) -> Routes:
        return self._current.routes

    def batch(self, batch: Any, verb: str, axis: int = 0, only_size: bool = False) -> Layout:
        """The layout of a batch that is to be cut. With `only_size`, a doubt that leaves the size sure is let pass."""
        reading = self._read(self._scan(batch, Along(axis), verb), {}, None, verb)
        is_cut = not only_size and reading.layout.size != 1
        for part, decides_the_size in reading.doubts.items():
            if decides_the_size or is_cut:
                raise checks.doubt_error(part, verb)
        self._check(reading.layout, verb, renumbers=is_cut)
        if self.memory:
            self.memory.learn(reading)
        return reading.layout

    def joined(self, batch: Any, known: Known, size: int) -> Layout:
        """The layout of what was joined from shards with the lists `known`."""
        return self._read(self._scan(batch, Along(), "reorder"), known, size, "reorder").layout

    def _scan(self, batch: Any, along: Along, verb: str) -> PartTree:
        if self._unchecked:
            patterns, self._unchecked = self._unchecked, []
            warn_unmatched(batch, self.routes, patterns)
        tree = scan(batch, self.routes, self.rule, along, verb)
        ragged.check_rules(tree, verb)
        return tree

    def _fit(self, tree: PartTree, by_path: Known, size: int | None, verb: str) -> Fit:
        """The sizes that the batch allows, given the lists that are known `by_path` and those that are recalled."""
        known = {part: by_path[part.path] for part in tree.lists if part.path in by_path} if by_path else {}
        recalled = self.memory.recall(tree) if self.memory else {}
        fit = Fit(tree, recalled | known, size)
        if recalled and not fit.batch_sizes:  # what was learnt gives way to a batch that it does not fit
            recalled, fit = {}, Fit(tree, known, size)
        has_a_key = any(isinstance(group.key, Key) for group in tree.groups)
        if has_a_key and (fit.batch_sizes is None or len(fit.batch_sizes) > 1):
            return Fit(tree, recalled | known, ragged.size_by_values(tree, verb))
        return fit

    def _read(self, tree: PartTree, known: Known, size: int | None, verb: str) -> BatchReading:
        """A verdict on each list. It raises if the sizes disagree, and leaves any doubts to the caller."""
        has_only_tensors = not tree.groups and not any(isinstance(part, List | LookupTable) for part in tree.parts)
        rows = tree.root.rows if tree.root else None
        if size is None and has_only_tensors and rows not in (None, MIXED):
            return BatchReading(Layout(tree, rows), {}, {})  # there is nothing to decide
        fit = self._fit(tree, known, size, verb)
        reading = contract.read(fit)
        if reading is None:
            raise checks.size_error(fit, verb, size)
        return reading

    def _check(self, layout: Layout, verb: str, renumbers: bool) -> None:
        """Refuse a layout whose sizes agree, but whose shards would be wrong. Counting `renumbers` nothing."""
        checks.refuse_closed_objects(layout, self.routes, verb)
        if not layout.size:
            return
        checks.refuse_numbering_with_no_rule(layout, verb, renumbers)
        if renumbers:
            checks.refuse_idle_index(layout, verb)
            checks.refuse_values_that_follow_the_size(layout, verb, self.memory.shared_values if self.memory else set())

    def shards(self, shards: Sequence[Any], sizes: Sequence[int] = (), lists: Known | None = None) -> list[Layout]:
        """The layouts of shards that are to be concatenated, which all read each list in the same way."""
        verb, along = "concatenate", Along(joining=True)
        trees = [self._scan(shard, along, verb) for shard in shards]
        columns, repeats = _by_path(trees), _is_one_batch_repeated(trees)
        known = {**dict(_shown_across(columns, repeats)), **(lists or {})}
        told = [self._told(tree, known, sizes[number] if sizes else None) for number, tree in enumerate(trees)]
        # Each shard is read alone. One that is unsure, or that disagrees with a surer one, is then read again.
        alone = [contract.read(self._fit(tree, *facts, verb)) for tree, facts in zip(trees, told, strict=True)]
        settled = _settled([reading for reading in alone if reading], columns)
        layouts = []
        for tree, (own, size), reading in zip(trees, told, alone, strict=True):
            if reading is None or reading.doubts or not reading.layout.lists.items() <= settled.items():
                reading = self._read(tree, {**own, **settled}, size, verb)
            for part in reading.doubts:
                raise checks.doubt_error(part, verb)
            layouts.append(reading.layout)
        for layout in (layouts[0], layouts[-1]):
            self._check(layout, verb, renumbers=True)
        return _with_joined_values(layouts, columns, repeats)

    def _told(self, tree: PartTree, known: Known, size: int | None) -> tuple[Known, int | None]:
        """What is known of a shard's lists and size, with what `split` left on its receipt if that still fits."""
        receipt = receipts.find(tree) if size is None else None
        if receipt and self._fit(tree, {**known, **receipt.lists}, receipt.size, "concatenate").batch_sizes:
            return {**known, **receipt.lists}, receipt.size
        return known, size

    def outputs(self, outputs: Sequence[Any], axis: int, inputs: Scattered | None) -> list[Layout]:
        """The layouts of a model's outputs. Their parts need not agree: one may have a row per graph, one per node."""
        along = Along(axis, joining=True)
        trees = [self._scan(output, along, "gather") for output in outputs]
        known: dict[Path, bool] = {}
        by_contract: set[Path] = set()
        sizes: list[int | None] = []
        for number, tree in enumerate(trees):
            receipt = None if inputs else receipts.find(tree)
            size = inputs.sizes[number] if inputs else receipt and receipt.size
            known |= receipt.lists if receipt else {}
            has_rows = tree.root is not None and (tree.root.rows is not None or bool(tree.groups))
            if has_rows and (reading := contract.read(self._fit(tree, known, size, "gather"))):
                # With no size to go by, outputs by level, such as `[{"stride": 8, ...}, ...]`, would pass for records.
                least_sure = Reason.SIZES if size is None else Reason.DOUBT
                sure = (part for part, reason in reading.reasons.items() if reason <= least_sure)
                by_contract |= {part.path for part in sure if part in reading.layout.per_sample}
                size = reading.layout.size
            sizes.append(size)
        columns, per_sample = _by_path(trees), set[Part]()
        for part in descend(trees[0].root, lambda part: part not in per_sample):
            if column := columns.get(part.path):
                passed_on = inputs.lists.get(id(part.obj), (None, None))[1] if inputs else known.get(part.path)
                if _is_an_output_per_sample(column, sizes, passed_on, part.path in by_contract, inputs is not None):
                    per_sample.update(column)
        return [Layout(tree, size, frozenset(per_sample)) for tree, size in zip(trees, sizes, strict=True)]


def _by_path(trees: list[PartTree]) -> dict[Path, list[Any]]:
    """The lists and tables of all the shards."""
    columns: dict[Path, list[Any]] = {}
    for tree in trees:
        for part in tree.parts:
            if isinstance(part, List | LookupTable):
                columns.setdefault(part.path, []).append(part)
    return columns


def _lengths(column: Sequence[List | LookupTable]) -> list[int]:
    return [len(part.items) if isinstance(part, List) else part.length for part in column]


def _is_one_object(column: Sequence[Part]) -> bool:
    return len(column) > 1 and all(part.obj is column[0].obj for part in column)


def _is_one_batch_repeated(trees: list[PartTree]) -> bool:
    """Then everything is the same object in every shard, and that says nothing about sharing."""
    firsts = [next((part.obj for part in tree.parts if isinstance(part, Rows)), tree.batch) for tree in trees]
    return all(first is firsts[0] for first in firsts)


def _shown_across(columns: Mapping[Path, list[Any]], repeats: bool) -> Iterator[tuple[Path, bool]]:
    """What only a look at all the shards can tell of a list."""
    for path, lists in columns.items():
        first = lists[0]
        if not all(isinstance(part, List) for part in lists):
            continue
        if any(part.rows is not None for part in lists):
            if len(set(_lengths(lists))) > 1:
                yield path, True
            continue
        # Python makes one object of each constant tuple, so `("en", "en")` is the same in every shard by chance.
        is_one_value_repeated = len(first.items) > 1 and all_equal(first.items) and not contract.may_be_a_setting(first)
        if _is_one_object(lists) and not repeats and not is_one_value_repeated:
            yield path, False
        elif first.is_private:
            yield path, not all_equal([part.obj for part in lists])


def _settled(readings: list[BatchReading], columns: Mapping[Path, list[Any]]) -> dict[Path, bool]:
    """For each list, the surest verdict of any shard. Of two that are equally sure, "per sample" loses no item."""
    found: dict[Path, tuple[int, bool]] = {}
    for reading in readings:
        for part, reason in reading.reasons.items():
            per_sample = part in reading.layout.per_sample
            if reason is Reason.TIE_BREAK and not per_sample and _may_be_single_samples(part, columns[part.path]):
                raise checks.doubt_error(part, "concatenate")
            if reason is Reason.DOUBT and _would_not_join_as_fields(part, columns[part.path]):
                reason, per_sample = Reason.SIZES, True
            if reason is not Reason.DOUBT:
                verdict = -reason, per_sample
                found[part.path] = max(verdict, found.get(part.path, verdict))
    return {path: per_sample for path, (_, per_sample) in found.items()}


def _would_not_join_as_fields(part: List, column: list[Any]) -> bool:
    """As with a clip of shape `(1, 30)` in one shard, and of `(1, 40)` in the next."""
    widths = ([inner.shape and inner.shape[1:] for inner in other.parts.values()] for other in column)
    return part is column[0] and len(part.items) == 1 and len(set(map(tuple, widths))) > 1


def _may_be_single_samples(part: List, column: list[Any]) -> bool:
    """`[a], [b], [c]` with 3, 7 and 5 rows may be three samples. With 8, 8 and 3 they are a loader's batches."""
    if part is not column[0] or set(_lengths(column)) != {1}:
        return False
    *full, last = (other.rows or 0 for other in column)
    return len(set(full)) > 1 or last > max(full, default=last)


def _with_joined_values(layouts: list[Layout], columns: Mapping[Path, list[Any]], repeats: bool) -> list[Layout]:
    """The layouts, in which tables and lists of values are joined unless every shard has the same one."""
    joined: set[Part] = set()
    shared: set[Part] = set()
    for column in columns.values():
        if all(isinstance(part, LookupTable) for part in column):
            is_shared = _is_one_object(column) and not repeats
            is_joined = not is_shared and _are_joined_tables(column, [layout.size for layout in layouts])
            (joined if is_joined else shared).update(column)
        elif len(set(_lengths(column))) > 1 and all(part.rows is None for part in column):
            joined.update(column)
    return [Layout(layout.tree, layout.size, layout.per_sample - shared | joined) for layout in layouts]


def _are_joined_tables(tables: list[LookupTable], sizes: Sequence[int | None]) -> bool:
    """Whether the shards' tables hold their samples, and are not copies of one look-up table."""
    lengths = _lengths(tables)
    fit_the_sizes = all(size in (None, length) for size, length in zip(sizes, lengths, strict=False))
    return fit_the_sizes or not (set(lengths) == {1} or all_equal([table.obj for table in tables]))


def _is_an_output_per_sample(
    column: list[Any], sizes: list[int | None], passed_on: bool | None, by_contract: bool, knows_sizes: bool
) -> bool:
    """As in torch, a list is a model's several outputs if nothing shows more. `passed_on` is how an input was cut."""
    if not all(isinstance(part, List) for part in column):
        return _are_joined_tables(column, sizes)
    first, lengths = column[0], _lengths(column)
    is_a_tuple, has_tensors = isinstance(first.obj, tuple), any(part.rows is not None for part in column)
    if first.by_rule is not None:
        return bool(first.by_rule)
    if len(set(lengths)) > 1:
        if is_a_tuple and has_tensors and lengths != sizes:
            problem = f"the shards' tuples have the lengths {lengths}. If they are per sample, return lists."
            raise ShardError(f"cannot gather {show(first.path)}: {problem}")
        return True
    if passed_on is not None:
        return passed_on
    if not has_tensors:
        return _are_values_per_sample(column, sizes)
    holds_records = all(type(item) is Container for part in column for item in part.parts.values())
    if is_a_tuple or (knows_sizes and lengths != sizes):
        return False
    if holds_records and not first.path:  # detections
        return True
    is_ragged = knows_sizes and any(part.rows == MIXED for part in column) and all(map(contract.is_alike, column))
    # A list of one shape is the several outputs too, if it is the whole output or holds losses of shape [1].
    shapes = {inner.shape for part in column for inner in descend(part) if inner.shape is not None}
    are_several_outputs = len(shapes) <= 1 and (not first.path or shapes == {(1,)})
    looks_per_sample = by_contract or is_ragged
    return looks_per_sample and (holds_records or not are_several_outputs)


def _are_values_per_sample(lists: list[List], sizes: list[int | None]) -> bool:
    """For an output that is a list of plain values, such as decoded texts, and is as long in every shard."""
    first, are_as_long = lists[0], _lengths(lists) == sizes
    if all(isinstance(item, str | bytes) for part in lists for item in part.items):
        return True
    if any(isinstance(item, torch.Tensor) for item in first.items):
        return False
    if isinstance(first.obj, tuple):
        return bool(first.path) and are_as_long
    return are_as_long or [contract.collated_size(part) or -1 for part in lists] != sizes
