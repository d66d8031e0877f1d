"""A checked snapshot of a torchtext iterator's examples and Fields, and the batches made from it."""

import functools
import operator
import sys
from collections.abc import Sized
from typing import Any

import numpy as np

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import escape
from batchmove._integrations.torchtext.classes import is_stock, stock_class
from batchmove._integrations.torchtext.dataset_view import DatasetView
from batchmove._loaders.fingerprint import digest
from batchmove._loaders.plan import Rows
from batchmove._loaders.row_epochs import list_rows
from batchmove._loaders.torchtext import columns


def _is_option(name: str) -> bool:
    return "iterations" not in name and name != "device"  # the device is read for each batch


def stamp(iterator: Any) -> tuple[Any, ...]:
    """Changes when the user swaps the examples, rebuilds a vocabulary or sets an option, which outdates a snapshot."""
    dataset = iterator.dataset
    options = [(n, v) for n, v in vars(iterator).items() if isinstance(v, int | float | str) and _is_option(n)]
    vocabs = [vars(field).get("vocab") for field in dataset.fields.values() if field is not None]
    sizes = [len(getattr(vocab, "itos", ())) for vocab in vocabs]
    return id(dataset), id(vars(dataset).get("examples")), len(dataset), *map(id, vocabs), *sizes, *options


class Corpus:
    def __init__(self, iterator: Any, cache: bool) -> None:
        dataset = self.dataset = iterator.dataset
        self._cache = cache
        self.stamp = stamp(iterator)
        if not is_stock(dataset, "__getitem__", "__len__"):
            self.examples = [dataset[row] for row in range(len(dataset))]
        elif hasattr(dataset.examples, "__len__"):
            self.examples = list(dataset.examples)
        else:
            raise BatchMoveError("the Dataset's examples are a generator, which has no length. Make them a list.")
        self.fields = {name: field for name, field in dataset.fields.items() if field is not None}
        for name, field in self.fields.items():
            owner = vars(field).get("nesting_field", field)
            if (
                getattr(owner, "use_vocab", False)
                and not hasattr(owner, "vocab")
                and is_stock(owner, "numericalize", "process")
            ):
                raise BatchMoveError(
                    f"the field {name!r} has no vocabulary. Call its build_vocab(dataset) before iterating, "
                    "or give it use_vocab=False."
                )
        self.batch_class = sys.modules[stock_class(iterator, "Iterator").__module__].Batch

    def values(self, name: str) -> list[Any]:
        try:
            return list(map(operator.attrgetter(name), self.examples))
        except AttributeError:
            rows = (row for row, example in enumerate(self.examples) if not hasattr(example, name))
            raise BatchMoveError(
                f"the field {name!r} is missing from {list_rows(rows)}. Complete or remove those examples."
            ) from None

    @functools.cached_property
    def _field_lengths(self) -> dict[str, Rows]:
        lengths = {}
        for name, field in self.fields.items():
            if getattr(field, "sequential", False):
                values = self.values(name)
                try:
                    lengths[name] = np.fromiter(map(len, values), np.int64, len(values))
                except TypeError:  # for the Field to deal with, or to fail on
                    lengths[name] = np.array(
                        [len(v) if isinstance(v, Sized) else v is not None for v in values], np.int64
                    )
        return lengths

    @functools.cached_property
    def lengths(self) -> Rows:
        """The tokens in each example."""
        return sum(self._field_lengths.values(), np.zeros(len(self.examples), np.int64))

    def empty_rows(self) -> dict[str, Rows]:
        found = {name: np.flatnonzero(lengths == 0) for name, lengths in self._field_lengths.items()}
        return {name: rows for name, rows in found.items() if len(rows)}

    def vocabularies(self) -> dict[str, Any]:
        vocabs = {name: getattr(getattr(field, "vocab", None), "itos", None) for name, field in self.fields.items()}
        named = {f"the vocabulary of {name!r}": digest(list(itos)) for name, itos in vocabs.items() if itos is not None}
        return {"fields": sorted(map(str, self.fields))} | named

    def contents(self) -> dict[str, Any]:
        named = {f"the data of {name!r}": digest(self.values(name)) for name in self.fields}
        return {"number of examples": len(self.examples)} | named

    @functools.cached_property
    def _columns(self) -> dict[str, columns.Column]:
        copies: dict[int, Any] = {}
        fields = {name: columns.private_field(field, copies) for name, field in self.fields.items()}
        return {
            name: columns.encoded(name, field, self.examples, self.values(name))
            if self._cache
            else columns.Processed(name, field, self.examples)
            for name, field in fields.items()
        }

    @functools.cached_property
    def _names(self) -> tuple[DatasetView, list[str], list[str], list[str]]:
        inputs = [name for name, field in self.fields.items() if not field.is_target]
        targets = [name for name in self.fields if name not in inputs]
        return DatasetView(self.dataset), list(self.dataset.fields), inputs, targets

    def batch(self, rows: Rows, device: Any) -> Any:
        batch = self.batch_class()
        view, names, inputs, targets = self._names
        state = batch.__dict__
        # Lists where torchtext has `dict_keys`, which cannot be pickled.
        state.update(
            batch_size=len(rows), dataset=view, fields=names[:], input_fields=inputs[:], target_fields=targets[:]
        )
        for name, column in self._columns.items():
            try:
                state[name] = column.batch(rows, device)
            except Exception as error:
                error.add_note(self._blame(name, column, rows))
                raise
        return batch

    def _blame(self, name: str, column: columns.Column, rows: Rows) -> str:
        note = f"batchmove: raised while building the field {name!r} from the dataset's {list_rows(rows.tolist())}."
        failing = []
        for index, row in enumerate(rows.tolist()):
            try:
                column.batch(rows[index : index + 1], None)
            except Exception:
                failing.append(row)
        if not 0 < len(failing) < max(2, len(rows)):
            return note
        value = escape(f"{getattr(self.examples[failing[0]], name, None)!r:.200}")
        return f"{note}\nOn their own, only these fail: {list_rows(failing)}. The first holds {value}."
