"""Read whole batches and columns of a Hugging Face dataset straight from its Arrow table.

The dataset's own way makes a slice of the table for each row, and in torch format a tensor for each cell. Here each
column of a batch is one array. What dtype it should have is not guessed: the first row is collated in the usual way.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from batchmove._core import object_state
from batchmove._epochs.plan import Rows

_LARGEST_COPY = 2**28
"""In bytes. Arrow joins a table's chunks for every `take`, so a table up to this size is joined once and kept."""
_PLAIN_FEATURES = ("Value", "ClassLabel", "Array2D", "Array3D", "Array4D", "Array5D")
"""The others, such as `Image`, are decoded."""


class NeedsRows(Exception):
    """This batch cannot be taken at once."""


class _ArrowReader:
    """What is kept of one dataset in one format."""

    def __init__(self, dataset: Any) -> None:
        self.format = form = dataset.format
        names = dataset.column_names if form["output_all_columns"] else form["columns"]
        is_known = form["type"] in (None, "numpy", "torch") and form["format_kwargs"].keys() <= {"dtype", "device"}
        if not is_known or not all(_is_plain(dataset.features[name]) for name in names):
            raise NeedsRows
        self._first = default_collate(dataset.__getitems__([0]))
        self._with_nans = form["columns"] if form["type"] else ()
        self._data, self._stored_rows, self._joined = dataset.data, _stored_rows(dataset), None
        self.take(np.zeros(1, np.int64))  # with a null among its integers, the first row would show another dtype
        columns = dataset.data.table.select(list(self._first))
        self._joined = columns.combine_chunks() if columns.nbytes <= _LARGEST_COPY else None

    def take(self, rows: Rows) -> dict[str, Any]:
        stored = rows if self._stored_rows is None else self._stored_rows[rows]
        cells = self._data.fast_gather(stored) if self._joined is None else self._joined.take(stored)
        return {
            name: _collated(cells[name].combine_chunks(), first, null_is_nan=name in self._with_nans)
            for name, first in self._first.items()
        }


_READERS: weakref.WeakKeyDictionary[Any, _ArrowReader] = weakref.WeakKeyDictionary()
"""They are not pickled with a loader, and forked workers share them."""


def take(dataset: Any, rows: Rows) -> dict[str, Any]:
    """What `default_collate` makes of these rows."""
    if rows.min() < 0 or rows.max() >= len(dataset):
        raise NeedsRows
    reader = _READERS.get(dataset)
    if reader is None or reader.format != dataset.format:  # `set_format` works in place
        reader = _READERS[dataset] = _ArrowReader(dataset)
    return reader.take(rows)


def in_bulk(values: Any) -> Any:
    """`dataset["length"]` as an array, since it would be read row by row. Anything else is returned as it is."""
    if object_state.full_name(type(values)) != "datasets.arrow_dataset.Column":
        return values
    dataset = values.source
    if type(dataset) is type(values) or dataset.format["type"] == "custom":  # a field of a column, or a transform
        return values[:]
    column, stored_rows = dataset.data.column(values.column_name).to_numpy(), _stored_rows(dataset)
    return column if stored_rows is None else column[stored_rows]


def _stored_rows(dataset: Any) -> Rows | None:
    """`shuffle`, `select` and `filter` leave the table as it is, and keep a list of rows, which has no public name."""
    indices = vars(dataset)["_indices"]
    return None if indices is None else np.asarray(indices.column(0), np.int64)


def _is_plain(feature: Any) -> bool:
    is_list = type(feature).__name__ in ("List", "LargeList")
    return _is_plain(feature.feature) if is_list else type(feature).__name__ in _PLAIN_FEATURES


def _collated(cells: Any, first: Any, null_is_nan: bool) -> Any:
    """One column of a batch, in the form of `first`, which is that column in the batch of the first row."""
    if isinstance(first, list) and isinstance(first[0], str) and not cells.null_count:
        return list(map(type(first[0]), cells.to_pylist()))  # NumPy's format has a `str` of its own
    if not isinstance(first, torch.Tensor):
        raise NeedsRows
    cells, shape = getattr(cells, "storage", cells), [len(cells)]
    for _ in range(first.ndim - 1):
        shape.append(_width(cells))
        cells = cells.flatten()
    is_float = str(cells.type) in ("halffloat", "float", "double")
    if (cells.null_count and not (is_float and null_is_nan)) or str(cells.type) == "uint64":
        raise NeedsRows
    return torch.tensor(cells.to_numpy(zero_copy_only=False).reshape(shape), dtype=first.dtype, device=first.device)


def _width(lists: Any) -> int:
    """The length that all the lists have."""
    if lists.null_count:
        raise NeedsRows
    widths = lists.value_lengths().to_numpy()
    if not 0 < widths.min() == widths.max():
        raise NeedsRows
    return int(widths[0])
