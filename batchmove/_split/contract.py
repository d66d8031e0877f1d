"""The contract: how many samples a batch has, and which of its lists are per sample, where no rule says.

A list can be read in two ways. `[images, labels]` holds *fields*, each with every sample. `[caption, caption]` holds
*samples*. `Fit` works out which readings make the batch's sizes agree. If both do, the first of `TIE_BREAKERS` that
answers decides, and if none does, the list is in doubt. docs/splitting.md states each. Nothing here has a memory.
"""

import enum
import numbers
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch

from batchmove._core.object_state import all_equal
from batchmove._split import ragged
from batchmove._split.layout import (
    MIXED,
    Container,
    Flat,
    Key,
    Layout,
    List,
    LookupTable,
    Part,
    PartTree,
    Rows,
    descend,
)

FEW = 6
"""People tell this many unnamed fields apart, as in `obs, action, reward, next_obs, done = batch`, and seldom more."""
SAMPLES, FIELDS = True, False

Sizes = frozenset[int] | None
"""The numbers of samples that a part could hold. `None` is any number."""
_NO_SIZE = frozenset[int]()
_SETTING = re.compile(r"(^|_)(size|shape|hw|wh|resolution|stride|kernel|scale|mean|std|range)$")


def in_common(a: Sizes, b: Sizes) -> Sizes:
    """The numbers of samples that both allow."""
    if a is None or b is None:
        return b if a is None else a
    return a & b


# What can be seen of one list


def is_alike(part: List) -> bool:
    """Whether the items could be samples of one dataset, whatever their sizes. `[images, labels, names]` could not."""
    if part.rows is None:
        kinds = {_kind_of_column(inner) for inner in part.parts.values()}
        is_a_table = len(part.parts) == len(part.items) and _MIXED_COLUMN not in kinds
        return not is_a_table or len(kinds - {None}) <= 1
    if any(item is not None for key, item in part.children.items() if key not in part.parts):
        return False
    filled = [inner for inner in part.parts.values() if inner.rows != 0 and getattr(inner, "children", True)]
    keys = [set(inner.children) for inner in filled if type(inner) is Container]
    share_most_keys = not keys or 2 * len(set.intersection(*keys)) > len(set.union(*keys))
    return share_most_keys and len(set(map(_kind, filled))) <= 1


def _kind(part: Part, depth: int = 3) -> object:
    """What must be the same for two parts to be samples of one dataset. Their sizes need not be."""
    if isinstance(part, Rows) and hasattr(part.obj, "dtype"):
        return part.obj.ndim, part.obj.dtype
    if isinstance(part, List) and depth:
        return type(part.obj), next((_kind(inner, depth - 1) for inner in part.parts.values() if inner.rows != 0), None)
    return type(part.obj)


_MIXED_COLUMN = object()


def _kind_of_column(part: Part) -> object:
    """A list of words is of another kind than a list of numbers, and an empty one is of neither."""
    if not isinstance(part, List):
        return type(part.obj) if isinstance(part, LookupTable) else _MIXED_COLUMN
    filled = (item for item in part.items if type(item) is not list or item)
    kinds = {(list, value_kind(item[0])) if type(item) is list else value_kind(item) for item in filled}
    return _MIXED_COLUMN if len(kinds) > 1 else next(iter(kinds), None)


def value_kind(value: Any) -> type:
    """A value's type, except that 1 and 0.5 are of one kind."""
    return float if isinstance(value, numbers.Real) else type(value)


def collated_size(part: Part) -> int | None:
    """The batch size, if `default_collate` could have made this of each sample's list of strings.

    From two samples with three tags each it makes `[(a1, b1), (a2, b2), (a3, b3)]`.
    """
    return _only(map(_collated_column, part.obj)) if type(part.obj) is list else None


def _collated_column(item: Any, depth: int = 0) -> int | None:
    if type(item) is (list if depth else tuple) and item and all(type(text) is str for text in item):
        return len(item)
    if isinstance(item, Mapping) and depth < 4:
        return _only(_collated_column(value, depth + 1) for value in item.values())
    return None


def width(part: List) -> int | None:
    """The length of its items, if they are all lists of one length."""
    return _only(len(item) if isinstance(item, list | tuple) else None for item in part.items)


def _only(sizes: Iterable[int | None]) -> int | None:
    """The one size that all have, or else `None`."""
    different = set(sizes)
    return different.pop() if len(different) == 1 else None


def may_be_a_setting(part: List) -> bool:
    """Whether it looks like `"size": (224, 224)`: a short tuple of numbers with such a name."""
    is_named = bool(part.path) and isinstance(part.path[-1], str) and bool(_SETTING.search(part.path[-1]))
    is_short_tuple = isinstance(part.obj, tuple) and 2 <= len(part.items) <= 4
    return is_named and is_short_tuple and all(isinstance(item, numbers.Real) for item in part.items)


class Uncollated(enum.IntEnum):
    """The plain values in a list's items that collating would have made into rows. They suggest single samples."""

    NONE = enum.auto()
    SOME = enum.auto()
    """Names that differ, or numbers that do not. They may as well describe two cameras as two samples."""
    LABELS = enum.auto()
    """Numbers that differ from item to item."""


def uncollated(part: List) -> Uncollated:
    """The strongest sign that the list's items are single samples, from the plain values in them."""
    records = [_values_in(item) for item in part.parts.values()]
    found = Uncollated.NONE
    for key, first in records[0].items() if records else ():
        column = [record.get(key) for record in records]
        is_a_number = isinstance(first, numbers.Real | torch.Tensor)
        differs = isinstance(first, torch.Tensor) or not all_equal(column)  # a device's tensor is never waited for
        differs_beside_tensors = differs and part.rows is not None
        if is_a_number and differs_beside_tensors and len(records) > 1:
            return Uncollated.LABELS
        if is_a_number or differs_beside_tensors or len(records) == 1:
            found = Uncollated.SOME
    return found


def _values_in(item: Part) -> dict[Any, Any]:
    """The numbers, names and lists of them in an item, by path. A list with an entry for each row is collated."""

    def may_be_per_row(part: Part) -> bool:
        return isinstance(part, List) and part is not item and item.rows in (len(part.items), collated_size(part))

    values = {}
    for owner in descend(item, lambda part: not may_be_per_row(part) and len(part.path) < len(item.path) + 2):
        if isinstance(owner, Container) and not may_be_per_row(owner):
            for key, value in owner.children.items():
                is_plain = isinstance(value, numbers.Real | str | os.PathLike | torch.Tensor)
                if is_plain and key not in owner.parts and not isinstance(value, bool):
                    values[owner.path[len(item.path) :], key] = value
    return values


def may_be_time_major(part: List) -> bool:
    """An RNN's `(h, c)` in a batch of two fits only as two samples, but has its samples on axis 1."""
    shapes = [inner.shape or () for inner in part.parts.values()] if isinstance(part.obj, tuple) else []
    is_a_matching_pair = len(shapes) == len(part.items) == 2 and shapes[0] == shapes[1]
    return is_a_matching_pair and shapes[0][1:2] == (2,) and shapes[0][0] != 2


def _is_a_tuple_of_records(part: List, tree: PartTree) -> bool:
    """The batch `({"image": a, "label": 3}, {"image": b, "label": 7})` is fields as a tuple, but samples as records."""
    is_the_batch_as_a_tuple = part is tree.top and isinstance(part.obj, tuple)
    return is_the_batch_as_a_tuple and is_alike(part) and uncollated(part) is Uncollated.LABELS


def _holds_single_graphs(part: List) -> bool:
    """Whether each item is one graph, or a record around one. A list of nothing but graphs is a field."""

    def has_one(item: Part) -> bool:
        if not isinstance(item, Container):
            return item.handler.is_one_sample(item.obj)
        graphs = sum(inner.handler.is_one_sample(inner.obj) for inner in item.parts.values())
        is_a_column = graphs == len(item.children) and (isinstance(item.obj, list) or graphs > max(2, len(part.items)))
        return graphs > 0 and not is_a_column

    return len(part.parts) == len(part.items) > 0 and all(map(has_one, part.parts.values()))


# Which readings make the sizes agree


class Fit:
    """Works out, from the leaves up, which numbers of samples each part could hold.

    Four tensors of 3 rows in a list fit 3 samples as fields, and 4 as samples. A list of plain values fits any number,
    since all the samples may share it, unless the batch has nothing else to count. Then `_counts_values` is set.

    The answer is `batch_sizes`. It is empty if the parts disagree, and `None` if none of them has any samples.
    """

    def __init__(self, tree: PartTree, known: Mapping[List, bool], size: int | None) -> None:
        self.tree, self._known, self.given_size = tree, known, size
        outside_lists = descend(tree.root, lambda part: part is tree.top or not isinstance(part, List))
        self.has_a_stacked_tensor = any(isinstance(part, Rows) for part in outside_lists)
        self._counts_values = self._allows_unlike_items = False
        self._work_out()
        if self.batch_sizes is None:
            self._counts_values = True
            self._work_out()
        elif not self.batch_sizes and (size is not None or self.has_a_stacked_tensor):
            self._allows_unlike_items = True  # as with an image for one sample and a video for the next
            self._work_out()

    def _work_out(self) -> None:
        """Fill in the sizes that each part allows, and for a list also those under each of its two readings."""
        self.sizes: dict[Part, Sizes] = {}
        self.as_fields: dict[List, Sizes] = {}
        self.as_samples: dict[List, frozenset[int]] = {}
        for part in self.tree.parts:
            self.sizes[part] = self._of_list(part) if isinstance(part, List) else self._of(part)
        given = None if self.given_size is None else frozenset([self.given_size])
        self.batch_sizes = in_common(self.sizes.get(self.tree.root) if self.tree.root else None, given)

    def known(self, part: List) -> bool | None:
        """Whether the list is per sample, if a rule or the caller has said."""
        return self._known.get(part) if part.by_rule is None else part.by_rule

    def _of(self, part: Part) -> Sizes:
        if isinstance(part, Container):
            sizes = None
            for inner in part.parts.values():
                sizes = in_common(sizes, self.sizes.get(inner))
            return sizes
        if isinstance(part, Flat | Key):
            return ragged.sizes_by_shape(part)
        rows = part.length if isinstance(part, LookupTable) and self._counts_values else part.rows
        return None if rows is None else frozenset([rows])

    def _of_list(self, part: List) -> Sizes:
        known, inside = self.known(part), self._of(part)
        may_be_fields = self._may_be_fields(part, inside) if known is None else not known
        may_be_samples = self._may_be_samples(part, inside) if known is None else known
        fields = self.as_fields[part] = inside if may_be_fields else _NO_SIZE
        samples = self.as_samples[part] = frozenset([len(part.items)]) if may_be_samples else _NO_SIZE
        return None if fields is None else fields | samples

    def _may_be_fields(self, part: List, inside: Sizes) -> bool:
        if not self._counts_values or part.is_private:
            return True
        is_a_pair_of_columns = [_kind_of_column(item) for item in part.parts.values()] == [str, str]
        may_hold_columns = part is self.tree.top or collated_size(part) is not None or is_a_pair_of_columns
        return may_hold_columns and inside is not None

    def _may_be_samples(self, part: List, inside: Sizes) -> bool:
        if inside is None:  # it holds plain values
            return True
        if part is self.tree.top:
            return is_alike(part) and not inputs_and_targets(part, self)
        is_excused = self._allows_unlike_items and (self.given_size is not None or not isinstance(part.obj, tuple))
        return self._counts_values or is_excused or is_alike(part)


def inputs_and_targets(batch: List, fit: Fit) -> bool:
    """A batch that is a short tuple, or a pair, is never a few samples. If its items disagree, that is an error."""
    if isinstance(batch.obj, tuple):
        holds_batches = batch.rows is not None or len(batch.parts) == len(batch.items)
        return holds_batches and len(batch.items) <= FEW
    if len(batch.items) != 2 or batch.rows is None or fit.given_size is not None:
        return False
    each_is_a_batch = all(fit.sizes[item] for item in batch.parts.values())
    is_square = batch.rows == MIXED and width(batch) == 2  # `[(source, target), (source, target)]`
    if not each_is_a_batch or is_square:
        return False
    return uncollated(batch) is Uncollated.NONE and not _holds_single_graphs(batch)


# The tie-breakers, for a list that fits both ways. Each answers `SAMPLES`, `FIELDS`, or `None` to ask the next.


class Beside:
    """The lists that are in one list, or that are in none. There may be thousands, and each asks about the others."""

    def __init__(self, lists: list[List]) -> None:
        self.lists = lists
        self.suggestions: dict[Hashable, bool | None] = {}
        """What `neighbours` has answered, by all that its answer depends on."""

    @cached_property
    def of_length(self) -> Counter[int]:
        return Counter(len(part.items) for part in self.lists)


class Facts:
    """A list for which both readings make the sizes agree. `sizes` are those that the rest of the batch allows."""

    def __init__(self, part: List, fit: Fit, beside: Beside, sizes: frozenset[int]) -> None:
        self.part, self.fit, self.beside, self.sizes = part, fit, beside, sizes
        self.length, self.is_top, self.has_tensors = len(part.items), part is fit.tree.top, part.rows is not None
        self.rows = part.rows if part.rows in sizes else _only(in_common(sizes, fit.as_fields[part]) or ())
        """The number of samples if its items are fields."""

    @cached_property
    def uncollated(self) -> Uncollated:
        return uncollated(self.part)


def records(facts: Facts) -> bool | None:
    """`[graph, graph]` and `[(image, 3), (image, 7)]` are samples: collating would have merged them."""
    enough = Uncollated.SOME if facts.length > FEW else Uncollated.LABELS
    return SAMPLES if facts.has_tensors and (facts.uncollated >= enough or _holds_single_graphs(facts.part)) else None


def plain_values(facts: Facts) -> bool | None:
    """`["a.jpg", "b.jpg"]` is per sample. A table of such values may also have its samples in its columns."""
    if facts.has_tensors or facts.part.is_private or may_be_a_setting(facts.part):
        return None
    if facts.is_top and facts.length == 1 and (collated_size(facts.part) or 0) <= FEW:
        return SAMPLES
    may_be_collated = collated_size(facts.part) in facts.sizes
    is_a_table = all(isinstance(item, List | LookupTable) for item in facts.part.parts.values())
    is_inner_square = not facts.is_top and facts.rows == facts.length  # then its rows are taken for the samples
    has_columns = is_a_table and facts.fit.as_fields[facts.part] and not is_inner_square
    return None if may_be_collated or (has_columns and facts.length <= FEW) else SAMPLES


def tuples_and_pairs(facts: Facts) -> bool | None:
    """A batch such as `[images]` or `[questions, answers]` holds fields, as does a tuple that `zip` did not make."""
    part, is_square = facts.part, facts.rows == facts.length
    if facts.uncollated > Uncollated.NONE:
        return None
    if isinstance(part.obj, tuple):
        may_be_zipped = is_square or facts.beside.of_length[facts.length] > 1
        lacks_its_second = facts.length == 2 and part.items[1] is None  # such as `(target, weight)`
        return FIELDS if facts.is_top or lacks_its_second or not may_be_zipped else None
    has_stacked_items = part.rows not in (None, MIXED)
    is_a_pair = facts.length == 2 and (has_stacked_items or not is_square)
    is_a_lone_field = facts.length == 1 and has_stacked_items
    return FIELDS if facts.is_top and (is_a_pair or is_a_lone_field) else None


def neighbours(facts: Facts) -> bool | None:
    """Sixteen images beside sixteen prompts are samples. Eight frames of sixteen rows beside them are fields."""
    if not facts.has_tensors:
        return None
    question = facts.length, facts.rows, facts.sizes
    if question not in facts.beside.suggestions:
        facts.beside.suggestions[question] = _ask_the_neighbours(facts)
    return facts.beside.suggestions[question]


def _ask_the_neighbours(facts: Facts) -> bool | None:
    counts: set[int | None] = set()
    for other in facts.beside.lists:
        if other.rows is None and not other.is_private and not may_be_a_setting(other):
            may_be_columns = len(other.items) <= FEW and width(other) == facts.rows
            counts |= {len(other.items), collated_size(other), facts.rows if may_be_columns else None}
        fits_as_fields = in_common(facts.sizes, facts.fit.as_fields[other])
        can_only_be_samples = len(other.items) == facts.length and not fits_as_fields
        if can_only_be_samples and not facts.fit.has_a_stacked_tensor:  # so nothing here was stacked, as in detection
            return SAMPLES
    as_samples, as_fields = facts.length in counts, facts.rows in counts - {None}
    return as_samples if as_samples != as_fields else None


def lists_of_lists(facts: Facts) -> bool | None:
    """In `{"y": y, "boxes": [[a, b], [c, d]]}` either the outer list or the inner ones are per sample: the outer is."""
    must_be_one = facts.has_tensors and facts.part.rows not in facts.sizes
    return SAMPLES if must_be_one and not facts.is_top and facts.sizes == {facts.length} else None


def few_against_many(facts: Facts) -> bool | None:
    """Two views of 32 rows are fields. 32 images of 3 channels are samples, and so are many clips of many lengths."""
    if facts.rows is None:
        return None
    shapes = {inner.shape for inner in facts.part.parts.values() if inner.shape is not None}
    axes, are_ragged = set(map(len, shapes)), len(shapes) > 2
    are_stacked_images = any(count > 3 for count in axes)  # one image has three axes
    if facts.length > FEW:
        are_samples = facts.rows <= facts.length if are_ragged else facts.rows <= FEW and not are_stacked_images
        return SAMPLES if are_samples else None
    may_be_clips = are_ragged and not are_stacked_images and not facts.is_top
    if may_be_clips or facts.uncollated > Uncollated.NONE:
        return None
    has_more_rows = facts.rows > facts.length > 1 and bool(axes) and 3 not in axes
    return FIELDS if facts.rows > FEW or has_more_rows else None


TIE_BREAKERS = (records, plain_values, neighbours, tuples_and_pairs, lists_of_lists, few_against_many)


# Reading a batch


class Reason(enum.IntEnum):
    """Why a list was read as it was, from the surest to the least sure."""

    KNOWN = enum.auto()
    """From a `dims` rule, a handler, an earlier batch or another shard."""
    SIZES = enum.auto()
    TIE_BREAK = enum.auto()
    DOUBT = enum.auto()


class BatchReading(NamedTuple):
    """A layout, with how sure each verdict in it is."""

    layout: Layout
    """A list that is in doubt has one of its two readings here, so this is not to be used until that is settled."""
    reasons: dict[List, Reason]
    doubts: dict[List, bool]
    """For each list that is in doubt, whether the number of samples depends on it."""


class _Verdict(NamedTuple):
    """Verdicts sort with the surest first."""

    reason: Reason
    rank: int
    per_sample: bool


def read(fit: Fit) -> BatchReading | None:
    """`None` if no reading makes the sizes agree."""
    if fit.batch_sizes is None:
        return BatchReading(Layout(fit.tree, None), {}, {})
    return _ListDecider(fit, fit.batch_sizes).run() if fit.batch_sizes else None


class _ListDecider:
    """Decides the lists from the outside in. Each verdict narrows the sizes that are left for the others."""

    def __init__(self, fit: Fit, sizes: frozenset[int]) -> None:
        self._fit, self._sizes = fit, sizes
        self._verdicts: dict[List, _Verdict] = {}
        self._doubts: dict[List, bool] = {}

    def run(self) -> BatchReading:
        tree = self._fit.tree
        level = _outermost_lists([tree.root] if tree.root else [])
        waiting: list[tuple[List, Beside]] = []
        while level:
            # A list that fits any size waits until the others have settled the size.
            waiting += [entry for entry in level if self._fit.sizes[entry[0]] is None]
            level = self._decide([entry for entry in level if self._fit.sizes[entry[0]] is not None])
        while waiting:
            waiting = self._decide(waiting)
        size = min(self._sizes)
        lists = [part for part, verdict in self._verdicts.items() if verdict.per_sample]
        tables = [part for part in tree.parts if isinstance(part, LookupTable) and part.length == size]
        reasons = {part: verdict.reason for part, verdict in self._verdicts.items()}
        return BatchReading(Layout(tree, size, frozenset([*lists, *tables])), reasons, self._doubts)

    def _decide(self, level: list[tuple[List, Beside]]) -> list[tuple[List, Beside]]:
        """Give a verdict on each list, the surest first, and return the lists that are inside the fields."""
        if len(self._sizes) > 1 and len(level) > 1:
            level = sorted(level, key=lambda entry: self._judge(*entry))
        inside = []
        for part, beside in level:
            if part in self._verdicts:
                continue
            verdict = self._verdicts[part] = self._judge(part, beside)
            if verdict.reason is Reason.DOUBT:
                self._doubts[part] = len(self._sizes) > 1 or _is_a_tuple_of_records(part, self._fit.tree)
            fits = self._fit.as_samples if verdict.per_sample else self._fit.as_fields
            self._sizes = in_common(self._sizes, fits[part]) or self._sizes
            if not verdict.per_sample:
                inside += _outermost_lists(part.parts.values())
        return inside

    def _judge(self, part: List, beside: Beside) -> _Verdict:
        """Ask in the contract's order: what is known, then the sizes, then the `TIE_BREAKERS`."""
        if (known := self._fit.known(part)) is not None:
            return _Verdict(Reason.KNOWN, 0, known)
        fits_as_samples = bool(self._sizes & self._fit.as_samples[part])
        if not fits_as_samples or not in_common(self._sizes, self._fit.as_fields[part]):
            is_doubtful = may_be_time_major(part) if fits_as_samples else _is_a_tuple_of_records(part, self._fit.tree)
            return _Verdict(Reason.DOUBT if is_doubtful else Reason.SIZES, 0, fits_as_samples)
        facts = Facts(part, self._fit, beside, self._sizes)
        for rank, tie_breaker in enumerate(TIE_BREAKERS):
            if (answer := tie_breaker(facts)) is not None:
                return _Verdict(Reason.TIE_BREAK, rank, answer)
        return _Verdict(Reason.DOUBT, 0, FIELDS)


def _outermost_lists(starts: Iterable[Part]) -> list[tuple[List, Beside]]:
    """The lists in these parts that are in no other list, each with the rest of them."""
    below = (part for start in starts for part in descend(start, lambda part: not isinstance(part, List)))
    beside = Beside(list(dict.fromkeys(part for part in below if isinstance(part, List))))
    return [(part, beside) for part in beside.lists]
