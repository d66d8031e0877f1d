"""What can be seen of a list, for the rules that decide whether it is per sample."""

import collections
import enum
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch

from batchmove._core.equality import all_equal
from batchmove._split.tree import MIXED, Container, List, Part, Rows, Table, descend

FEW = 6
"""People tell this many unnamed fields apart, as in `obs, action, reward, next_obs, done = batch`, and seldom more."""

_SETTING = re.compile(r"(^|_)(size|shape|hw|wh|resolution|stride|kernel|scale|mean|std|range)$")


class Facts:
    """`siblings` are the lists that stand beside this one, and `is_top` says that it is the batch itself."""

    def __init__(self, part: List, siblings: "Siblings", is_top: bool) -> None:
        self.part, self.siblings, self.is_top = part, siblings, is_top
        self.length, self.rows = len(part.items), part.rows
        self.is_tuple = isinstance(part.obj, tuple)
        self.has_tensors = part.rows is not None
        self.is_few = self.length <= FEW
        self.sizes = frozenset[int]()
        """The batch sizes that the other parts allow."""

    @property
    def rows_fit(self) -> bool:
        return self.rows in self.sizes

    @property
    def may_be_collated(self) -> bool:
        """Whether it fits as what `default_collate` makes of each sample's list of strings."""
        return collated_size(self.part) in self.sizes

    @cached_property
    def shapes(self) -> set[tuple[int, ...]]:
        """Those of its items, if they are tensors or arrays."""
        return {part.shape for part in self.part.parts.values() if part.shape is not None}

    @cached_property
    def columns(self) -> int | None:
        """The length of its items, if each could be a column: a tuple of names, say, or a list of ragged tensors."""
        lengths = {_column_length(part) for part in self.part.parts.values()}
        return lengths.pop() if len(lengths) == 1 and len(self.part.parts) == self.length else None

    @property
    def holds_tuples(self) -> bool:
        return not self.is_tuple and all(isinstance(item, tuple) for item in self.part.items)

    @property
    def holds_lists_of_photos(self) -> bool:
        return self.columns is not None and any(map(_holds_photos, self.part.parts.values()))

    @property
    def holds_lists_of_lists(self) -> bool:
        return all(
            isinstance(inner, List) and len(inner.parts) == len(inner.items) for inner in self.part.parts.values()
        )

    @property
    def holds_two_texts(self) -> bool:
        """`[sources, targets]`, or else two sentences with the same number of words."""
        return self.length == 2 and self.columns is not None and is_a_pair_of_texts(self.part)

    @property
    def holds_graphs(self) -> bool:
        parts = self.part.parts.values()
        return len(parts) == self.length > 0 and all(_is_or_has_one_graph(part, self.length) for part in parts)

    @cached_property
    def plain_values(self) -> "PlainValues | None":
        """The bare ids, labels or names in its items, which collating would have made tensors or lists."""
        records = [_record_values(part) for part in self.part.parts.values()]
        values = [_scalars(record) for record in records]
        has_scalars = bool(values) and all(values)
        differing = [value for found in values for key, value in found.items() if values[0].get(key) != value]
        if has_scalars and differing:
            return PlainValues.NAMES if all(type(value) is str for value in differing) else PlainValues.NUMBERS
        if any(_is_a_detail([one.get(key) for one in records], self.rows) for key in next(iter(records), ())):
            return PlainValues.NAMES
        if not has_scalars:
            return None
        return PlainValues.SAME_TEXT if all(type(v) is str for v in values[0].values()) else PlainValues.SAME_NUMBERS

    @cached_property
    def axes(self) -> set[int]:
        """The numbers of axes of all its tensors. An image has three before it is stacked with others."""
        return {len(part.shape) for part in descend(self.part) if part.shape is not None}

    @property
    def values_fit_both_ways(self) -> bool:
        """Two lists of 16 captions beside two tensors of 16 rows may be two views of 16 samples, or two samples."""
        return self.is_few and self.siblings.widths.get(self.length) == {self.rows}

    @property
    def stands_alone(self) -> bool:
        """Whether no list of its length is beside it."""
        return self.siblings.with_tensors(self.length) < 2 and self.length not in self.siblings.values


class PlainValues(enum.Enum):
    NUMBERS = enum.auto()
    """They differ from item to item, as labels do."""
    NAMES = enum.auto()
    """Only strings, paths, flags or short lists differ. They may be file names, or the names of two cameras."""
    SAME_NUMBERS = enum.auto()
    SAME_TEXT = enum.auto()
    """Such as `"modality": "text"` in every item."""


class Siblings:
    """The lists that are directly in one list, or in no list at all, counted by their length."""

    def __init__(self, lists: Iterable[List], beside_a_tensor: bool) -> None:
        self.beside_a_tensor = beside_a_tensor
        """Whether the batch has a tensor that is in no list."""
        self.with_other_rows: set[int] = set()
        """The lengths of the lists of tensors that must be per sample, if that length is the batch's size."""
        self.values: set[int] = set()
        """The batch sizes at which one of the lists of plain values would be per sample."""
        self.strings: set[int] = set()
        self.widths: dict[int, set[int | None]] = {}
        """For the lists of plain values of each length, the length that their items have in common."""
        self.tensors: collections.Counter[int] = collections.Counter()
        self.records: collections.Counter[int] = collections.Counter()
        for part in lists:
            if part.rows is not None:
                (self.records if holds_records(part) else self.tensors)[len(part.items)] += 1
                self.with_other_rows |= {len(part.items)} - {part.rows}
            elif not part.is_private and not may_be_a_setting(part):
                collated = collated_size(part)
                self.values |= {len(part.items)} | ({collated} if collated else set())
                self.strings |= {collated or len(part.items)} if collated or is_strings(part) else set()
                self.widths.setdefault(len(part.items), set()).add(None if collated else _width(part))

    def with_tensors(self, length: int) -> int:
        return self.tensors[length] + self.records[length]


def _width(part: List) -> int | None:
    widths = {len(item) if isinstance(item, list) else None for item in part.items}
    return widths.pop() if len(widths) == 1 else None


def is_strings(part: List) -> bool:
    return bool(part.items) and all(isinstance(item, str | bytes) for item in part.items)


def is_a_pair_of_texts(part: List) -> bool:
    """`(premises, hypotheses)`"""
    items = part.parts.values()
    return len(items) == 2 and all(isinstance(item, List) and is_strings(item) for item in items)


def holds_records(part: List) -> bool:
    items = part.parts.values()
    return bool(items) and all(isinstance(item, Container) and not isinstance(item, List) for item in items)


def _is_or_has_one_graph(part: Part, samples: int) -> bool:
    """`(graph, label)` and `(graph, graph)` are samples. A list of graphs, or a longer tuple of them, is a column."""
    if not isinstance(part, Container):
        return part.handler.is_one_sample(part.obj)
    graphs = sum(inner.handler.is_one_sample(inner.obj) for inner in part.parts.values())
    is_column = isinstance(part, List) and graphs == len(part.items)
    return graphs > 0 and not (is_column and (isinstance(part.obj, list) or graphs > max(2, samples)))


def may_be_a_setting(part: List) -> bool:
    """Whether it looks like `"size": (224, 224)`: a short tuple of numbers with such a name."""
    is_named = bool(part.path) and isinstance(part.path[-1], str) and bool(_SETTING.search(part.path[-1]))
    is_short_tuple = isinstance(part.obj, tuple) and 2 <= len(part.items) <= 4
    return is_named and is_short_tuple and all(isinstance(item, numbers.Real) for item in part.items)


def collated_size(part: List) -> int | None:
    """The batch size, if `default_collate` could have made this of each sample's list of strings.

    From two samples with three tags each it makes `[(a1, b1), (a2, b2), (a3, b3)]`.
    """
    return _collated_rows(part.items) if isinstance(part.obj, list) else None


def _collated_rows(items: Iterable[Any]) -> int | None:
    sizes = set(map(_collated_column, items))
    return sizes.pop() if len(sizes) == 1 else None


def _collated_column(item: Any, depth: int = 0) -> int | None:
    if type(item) is (list if depth else tuple) and item and all(type(text) is str for text in item):
        return len(item)
    if isinstance(item, Mapping) and depth < 4:
        sizes = {_collated_column(value, depth + 1) for value in item.values()}
        return sizes.pop() if len(sizes) == 1 else None
    return None


def is_alike(part: List) -> bool:
    """Whether the items could be samples of one dataset, however much their sizes differ."""
    if part.rows is None:
        columns = [inner for inner in part.parts.values() if _column_length(inner)]
        return len(columns) < len(part.items) or len(set(map(_column_kind, columns)) - {None}) <= 1
    others = (item for key, item in part.children.items() if key not in part.parts)
    filled = [inner for inner in part.parts.values() if inner.rows != 0 and getattr(inner, "children", True)]
    keys = [set(inner.children) for inner in filled if isinstance(inner, Container) and not isinstance(inner, List)]
    share_most_keys = not keys or 2 * len(set.intersection(*keys)) >= len(set.union(*keys)) + any(keys)
    return len(set(map(_kind, filled))) <= 1 and share_most_keys and all(item is None for item in others)


def _kind(part: Part, depth: int = 3) -> object:
    if isinstance(part, Rows) and hasattr(part.obj, "dtype"):
        return part.obj.ndim, part.obj.dtype
    if isinstance(part, List) and depth:
        return type(part.obj), next((_kind(inner, depth - 1) for inner in part.parts.values() if inner.rows != 0), None)
    return type(part.obj)


def _column_length(part: Part) -> int | None:
    if isinstance(part, Table):
        return part.length
    if not isinstance(part, List):
        return None
    if part.rows is None:
        return len(part.items) if len(_kinds_inside(part)) <= 1 else None
    return len(part.items) if part.rows == MIXED or len(part.items) > FEW or _holds_photos(part) else None


def _holds_photos(part: Part) -> bool:
    """Whether it has images of three sizes or more, which are seldom the fields of one sample."""
    shapes = {inner.shape or () for inner in part.parts.values()} if isinstance(part, List) else set()
    return len(shapes) > 2 and all(len(shape) == 3 for shape in shapes)


def _column_kind(column: Part) -> object:
    return next(iter(_kinds_inside(column)), None) if isinstance(column, List) else type(column.obj)


def _kinds_inside(part: List) -> set[object]:
    """Those of its items. A list of words is of another kind than a list of numbers, and an empty one of neither."""
    return {
        (list, value_kind(item[0])) if type(item) is list else value_kind(item)
        for item in part.items
        if type(item) is not list or item
    }


def value_kind(value: Any) -> type:
    return float if isinstance(value, numbers.Real) else type(value)


def _record_values(item: Part) -> dict[Any, Any]:
    """The values in a record, or in the records in it, such as a sentence's tokens. Each is under its path."""

    def enter(inner: Container) -> bool:
        return len(inner.path) < len(item.path) + 2 and not (inner is not item and _may_be_per_row(inner, item))

    return {
        (part.path[len(item.path) :], key): value
        for part in descend(item, enter)
        if isinstance(part, Container) and (part is item or not isinstance(part, List))
        for key, value in part.children.items()
        if key not in part.parts or (isinstance(part.parts[key], List) and part.parts[key].rows is None)
    }


def _may_be_per_row(part: Part, item: Part) -> bool:
    return isinstance(part, List) and len(part.items) == item.rows


def _scalars(values: dict[Any, Any]) -> dict[Any, Any]:
    """The numbers and strings. A tensor with no axes stands for a number, which need not be on the host."""
    return {
        key: id(value) if isinstance(value, torch.Tensor) else value
        for key, value in values.items()
        if isinstance(value, numbers.Real | str | torch.Tensor) and not isinstance(value, bool)
    }


def _is_a_detail(column: list[Any], rows: int | None) -> bool:
    """Whether the records differ in a path, a flag or a list such as a size, which collating would have made rows."""
    if all(isinstance(value, list | tuple) for value in column):
        is_per_row = all(rows in (len(value), _collated_rows(value)) for value in column)
        return not is_per_row and not all_equal(column)
    flags = (bool, enum.Enum) if len(column) > FEW else ()  # a few may mark whole batches, as `"labelled": True` does
    return all(isinstance(value, (os.PathLike, bytes, *flags)) for value in column) and not all_equal(column)
