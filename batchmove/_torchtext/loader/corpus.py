"""The examples and Fields of a torchtext iterator for one epoch, and the batches made from them.

A `Corpus` is read anew for each epoch, since a script may have changed anything since the last. It takes over the
earlier one's encoded columns wherever their snapshots still match.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._epochs.fingerprint import digest
from batchmove._epochs.plan import Rows
from batchmove._epochs.row_epochs import list_rows
from batchmove._torchtext.batch import DatasetView
from batchmove._torchtext.loader.columns import Column, lengths_of, process
from batchmove._torchtext.loader.snapshots import Watch, are_equal, in_pieces, take_snapshot
from batchmove._torchtext.objects import is_stock, stock_class

_WATCHED_EXAMPLES = 6


def examples_of(iterator: Any) -> list[Any]:
    """The examples as this iterator reads them: by index if it shuffles, and otherwise by iterating."""
    dataset = iterator.dataset
    if is_stock(dataset, "__getitem__", "__len__", "__iter__"):
        if not hasattr(dataset.examples, "__len__"):
            raise BatchMoveError("the Dataset's examples are a generator, which has no length. Make them a list.")
        return list(dataset.examples)
    reads_by_index = stock_class(iterator, "BPTTIterator") or (iterator.shuffle and not iterator.sort)
    if reads_by_index or not _iterates_over_all(dataset):
        return [dataset[row] for row in range(len(dataset))]
    return list(iter(dataset))


def _iterates_over_all(dataset: Any) -> bool:
    """torchtext's `__iter__` reads `examples`, which a subclass that loads its examples by index leaves empty."""
    if is_stock(dataset, "__iter__"):
        return len(vars(dataset).get("examples") or ()) == len(dataset)
    return object_state.definer(type(dataset), "__iter__") is not None


def _reader_of(name: str) -> Callable[[Iterable[Any]], list[Any]]:
    """A function that gives each example's value for a field. `attrgetter` is quicker, but takes a dot for a path."""
    if "." in name:
        return lambda examples: list(map(getattr, examples, itertools.repeat(name)))
    getter = operator.attrgetter(name)
    return lambda examples: list(map(getter, examples))


def _require_vocabulary(name: str, field: Any) -> None:
    owner = vars(field).get("nesting_field", field)
    needs_one = getattr(owner, "use_vocab", False) and is_stock(owner, "numericalize", "process")
    if needs_one and not hasattr(owner, "vocab"):
        raise BatchMoveError(
            f"the field {name!r} has no vocabulary. Call its build_vocab(dataset) before iterating, "
            "or give it use_vocab=False."
        )


class Corpus:
    """The data of one epoch. `earlier` has the columns of the last epoch, or is `None` to encode nothing."""

    def __init__(self, iterator: Any, earlier: Mapping[str, Column] | None) -> None:
        self.dataset, self.examples = iterator.dataset, examples_of(iterator)
        self.torchtext = sys.modules[stock_class(iterator, "Iterator").__module__]
        """The module that has the iterator's `Batch` and `Dataset` classes."""
        self._read_fields()
        self.columns: dict[str, Column] = {}
        if earlier is None:
            return
        self.columns = self._still_right(earlier)
        for name, field in self.fields.items():
            if name not in self.columns and (snapshot := take_snapshot(field, self.values(name))):
                self.columns[name] = Column(snapshot)

    def _still_right(self, earlier: Mapping[str, Column]) -> dict[str, Column]:
        columns = {
            name: column
            for name, column in earlier.items()
            if len(column.snapshot.values) == len(self.examples)
            and column.snapshot.matches_field(self.fields.get(name), every_word=True)
        }
        for index, examples in enumerate(in_pieces(self.examples)):
            for name in list(columns):
                if not are_equal(self._values_of(name, examples), columns[name].snapshot.pieces[index]):
                    del columns[name]
        return columns

    def _read_fields(self) -> None:
        self.fields = {name: field for name, field in self.dataset.fields.items() if field is not None}
        for name, field in self.fields.items():
            _require_vocabulary(name, field)
        self._readers = {name: _reader_of(name) for name in self.fields}

    def values(self, name: str) -> list[Any]:
        return self._values_of(name, self.examples)

    def _values_of(self, name: str, examples: list[Any]) -> list[Any]:
        try:
            return self._readers[name](examples)
        except AttributeError:
            rows = (row for row, example in enumerate(self.examples) if not hasattr(example, name))
            raise BatchMoveError(
                f"the field {name!r} is missing from {list_rows(rows)}. Complete or remove those examples."
            ) from None

    @functools.cached_property
    def _field_lengths(self) -> dict[str, Rows]:
        return {
            name: self.columns[name].lengths if name in self.columns else lengths_of(self.values(name))
            for name, field in self.fields.items()
            if getattr(field, "sequential", False)
        }

    @functools.cached_property
    def lengths(self) -> Rows:
        """The tokens in each example."""
        return sum(self._field_lengths.values(), np.zeros(len(self.examples), np.int64))

    def empty_rows(self) -> dict[str, Rows]:
        found = {name: np.flatnonzero(lengths == 0) for name, lengths in self._field_lengths.items()}
        return {name: rows for name, rows in found.items() if len(rows)}

    @functools.cached_property
    def vocabularies(self) -> dict[str, Any]:
        """Digests, which are part of the stored state's format."""
        vocabs = {name: getattr(getattr(field, "vocab", None), "itos", None) for name, field in self.fields.items()}
        named = {f"the vocabulary of {name!r}": digest(list(itos)) for name, itos in vocabs.items() if itos is not None}
        return {"fields": sorted(map(str, self.fields))} | named

    @functools.cached_property
    def contents(self) -> dict[str, Any]:
        """Digests, which are part of the stored state's format."""
        named = {f"the data of {name!r}": self._digest_of(name) for name in self.fields}
        return {"number of examples": len(self.examples)} | named

    def _digest_of(self, name: str) -> str:
        return self.columns[name].snapshot.digest if name in self.columns else digest(self.values(name))

    def batches(self, rows: Rows, sizes: list[int], device: Callable[[], Any]) -> Iterator[Any]:
        """Cut `rows` into batches of these sizes, and give what torchtext's `Batch` would be for each.

        The consumer may change things between two batches. Comparing each batch's examples takes longer than all the
        rest, so that is done only for a column that is new in this epoch. Otherwise only the Fields, and a few examples
        that are still to come, are watched.
        """
        count = len(sizes)
        while sizes:
            some = sizes[:count]
            watched = rows[-_WATCHED_EXAMPLES:].tolist()
            examples = [self.examples[row] for row in watched]
            self._drop_outdated_columns(watched)
            watch = Watch(self.dataset, [column.snapshot for column in self.columns.values()], examples)
            done, target = 0, device()
            for batch in self._unwatched_batches(rows[: sum(some)], some, target):
                yield batch
                done += 1
                if watch.sees_a_change() or device() is not target:
                    break
            rows, sizes = rows[sum(sizes[:done]) :], sizes[done:]
            count = 2 * done  # where changes are frequent, most of a long run would be padded in vain

    def _drop_outdated_columns(self, rows: list[int]) -> None:
        """The Field of such a column does its own work for the rest of the epoch."""
        self._read_fields()
        self.columns = {
            name: column
            for name, column in self.columns.items()
            if column.snapshot.matches_field(self.fields.get(name), every_word=False)
            and self._are_as_encoded(name, rows)
        }

    def _unwatched_batches(self, rows: Rows, sizes: list[int], device: Any) -> Iterator[Any]:
        parts = [slice(*bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)])]
        columns = [(name, self._column_batches(name, rows, parts, device)) for name in self.fields]
        view, names = DatasetView(self.dataset), list(self.dataset.fields)
        targets = [name for name, field in self.fields.items() if field.is_target]
        inputs = [name for name in self.fields if name not in targets]
        for size in sizes:
            batch = self.torchtext.Batch()
            # Lists where torchtext has `dict_keys`, which cannot be pickled.
            batch.__dict__ = state = {
                "batch_size": size,
                "dataset": view,
                "fields": names[:],
                "input_fields": inputs[:],
                "target_fields": targets[:],
            }
            for name, column in columns:
                state[name] = next(column)
            yield batch

    def _column_batches(self, name: str, rows: Rows, parts: list[slice], device: Any) -> Iterator[Any]:
        encoded = self.columns[name].encoded if name in self.columns else None
        if encoded is None:
            return (self._process(name, rows[part].tolist(), device) for part in parts)
        made = encoded.batches(rows, parts)
        if device is not None:
            made = (_sent(field, device) for field in made)
        if self.columns[name].has_lasted_an_epoch:
            return made
        return (self._checked(name, rows[part].tolist(), next(made), device) for part in parts)

    def _checked(self, name: str, rows: list[int], encoded: Any, device: Any) -> Any:
        return encoded if self._are_as_encoded(name, rows) else self._process(name, rows, device)

    def _are_as_encoded(self, name: str, rows: list[int]) -> bool:
        values, snapshot = self._values_of(name, [self.examples[row] for row in rows]), self.columns[name].snapshot
        return are_equal(values, [snapshot.values[row] for row in rows])

    def end_epoch(self) -> None:
        for column in self.columns.values():
            column.has_lasted_an_epoch = True

    def _process(self, name: str, rows: list[int], device: Any) -> Any:
        values = self._values_of(name, [self.examples[row] for row in rows])
        try:
            return process(self.fields[name], values, device)
        except Exception as error:
            error.add_note(self._blame(name, rows))
            raise

    def _blame(self, name: str, rows: list[int]) -> str:
        note = f"batchmove: raised while building the field {name!r} from the dataset's {list_rows(rows)}."
        failing = []
        for row in rows:
            try:
                process(self.fields[name], [getattr(self.examples[row], name)], None)
            except Exception:
                failing.append(row)
        if not 0 < len(failing) < max(2, len(rows)):
            return note
        kind = type_name(getattr(self.examples[failing[0]], name, None))
        return f"{note}\nOn their own, only these fail: {list_rows(failing)}. The first holds a {kind}."


def _sent(field: Any, device: Any) -> Any:
    """A tensor, or a pair of tokens and lengths, on the iterator's device."""
    return tuple(tensor.to(device) for tensor in field) if type(field) is tuple else field.to(device)
