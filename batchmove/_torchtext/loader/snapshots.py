"""Tell whether what was encoded earlier still holds.

torchtext reads the examples, the Field and its vocabulary again for each batch, so scripts change them in place:

    del example.text[1:]
    TEXT.fix_length = 2
    TEXT.vocab.stoi["rare"] = 0

Nothing announces such a change. So a `Snapshot` keeps a copy of all that one field's encoding was made from, and
compares. That is quick because the copy shares its tokens with the examples, and Python compares identity first.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchmove._core import object_state
from batchmove._epochs.fingerprint import digest

_METHODS = ("process", "pad", "numericalize")
_read_options = operator.attrgetter(
    *_METHODS,
    *("sequential", "use_vocab", "dtype", "postprocessing", "include_lengths", "batch_first"),
    *("init_token", "eos_token", "pad_token", "fix_length", "pad_first", "truncate_first"),
)
_IMMUTABLE = (str, bytes, int, float, type(None), np.number, np.bool_)


def gives_unk_for_unknown_words(stoi: Any) -> bool:
    """Whether `stoi` is as torchtext makes it for a vocabulary with `<unk>`."""
    return type(stoi) is defaultdict and getattr(stoi.default_factory, "__name__", None) == "_default_unk_index"


def take_snapshot(field: Any, values: list[Any]) -> "Snapshot | None":
    """A snapshot of a Field and its values, unless they can change in a way that comparing would not show."""
    if is_predictable(field) and _can_be_copied(field, values):
        return Snapshot(field, values)
    return None


def is_predictable(field: Any) -> bool:
    """Whether making a batch runs no code of the user's, which may give something else each time."""
    if not _has_stock_methods(type(field)) or not vars(field).keys().isdisjoint(_METHODS):
        return False
    if field.postprocessing is not None:
        return False
    if not field.use_vocab:
        return True
    stoi = field.vocab.stoi
    has_no_default = type(stoi) in (dict, defaultdict) and getattr(stoi, "default_factory", None) is None
    return has_no_default or gives_unk_for_unknown_words(stoi)


@object_state.per_class
def _has_stock_methods(cls: type) -> bool:
    """Whether they are those of torchtext's `Field`, and not a NestedField's or the user's."""
    definers = [object_state.definer(cls, method) for method in _METHODS]
    return all(base and base.__name__ == "Field" and base.__module__.startswith("torchtext.") for base in definers)


def _can_be_copied(field: Any, values: list[Any]) -> bool:
    """Whether nothing in the values is mutable but their outermost lists. An array, for example, is."""
    kinds = set(map(type, values))
    if kinds <= {list, tuple, str}:
        if field.use_vocab:
            return True  # a word must be hashable
        kinds = set(map(type, itertools.chain.from_iterable(values)))
    elif field.sequential:
        return False
    return all(issubclass(kind, _IMMUTABLE) for kind in kinds)


def in_pieces(items: list[Any]) -> Iterator[list[Any]]:
    """Pieces that are small enough to stay in the processor's cache while all their fields are compared."""
    return (items[start : start + 256] for start in range(0, len(items), 256))


def are_equal(ours: Any, theirs: Any) -> bool:
    try:
        return bool(ours == theirs)
    except Exception:  # an array or a tensor has taken a value's place
        return False


class Snapshot:
    """One Field's options, its vocabulary and every example's value, as they were at one moment."""

    def __init__(self, field: Any, values: list[Any]) -> None:
        self.field = field
        self.values = [value[:] if type(value) is list else value for value in values]
        self.pieces = list(in_pieces(self.values))
        self._options = _read_options(field)
        self.stoi: Any = field.vocab.stoi if field.use_vocab else {}
        self._words, self._indices = list(self.stoi), list(self.stoi.values())
        self._default = _default_of(self.stoi)

    def matches_field(self, field: Any, every_word: bool) -> bool:
        """Whether this is the same Field, with the same options and vocabulary.

        Without `every_word`, a vocabulary of the same size is taken to have the same words.
        """
        if field is not self.field or _read_options(field) != self._options:
            return False
        if not field.use_vocab:
            return True
        if field.vocab.stoi is not self.stoi or _default_of(self.stoi) != self._default:
            return False
        needs_a_look = every_word or len(self.stoi) != len(self._words)
        return not needs_a_look or self._has_same_words()

    def _has_same_words(self) -> bool:
        # Looking an unknown word up adds it to the end of `stoi`, with the index that it would get anyway.
        words, indices = list(self.stoi), list(self.stoi.values())
        if added := words[len(self._words) :]:
            self._words += added
            self._indices += [self._default[1]] * len(added)
        return words == self._words and indices == self._indices

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.values)


def _default_of(stoi: Any) -> tuple[Any, int | None]:
    """The function that gives an unknown word its index; and that index, if the function is torchtext's."""
    return getattr(stoi, "default_factory", None), stoi.default_factory() if gives_unk_for_unknown_words(stoi) else None


class Watch:
    """Tells, in the time of one comparison, that a Dataset, its Fields or some examples may have been changed."""

    def __init__(self, dataset: Any, snapshots: list[Snapshot], examples: list[Any]) -> None:
        fields = [field for field in dataset.fields.values() if field is not None]
        vocabs = [snapshot.field.vocab for snapshot in snapshots if snapshot.field.use_vocab]
        attributes = [getattr(example, "__dict__", {}) for example in examples]
        lists = [value for values in attributes for value in values.values() if type(value) is list]
        self._containers = [*map(vars, [dataset, *fields, *vocabs]), *attributes, *lists]
        if type(dataset.fields) is dict:
            self._containers.append(dataset.fields)
        self._copies = [container.copy() for container in self._containers]
        self._stois = [snapshot.stoi for snapshot in snapshots]
        self._words = sum(map(len, self._stois))

    def sees_a_change(self) -> bool:
        return not are_equal(self._containers, self._copies) or sum(map(len, self._stois)) != self._words
