"""Turn the `lengths` argument into one checked integer for each row."""

from collections.abc import Callable, Mapping, Set, Sized
from typing import Any

import numpy as np
import torch

from batchmove._core.errors import UsageError
from batchmove._core.paths import escape, type_name
from batchmove._loaders.plan import Rows

_LONGEST = 2**40  # so that a batch's tokens fit in 64 bits


def measured(dataset: Any, length_of: Callable[[Any], Any]) -> Rows:
    values = []
    for row in range(len(dataset)):
        try:
            values.append(length_of(dataset[row]))
        except Exception as error:
            error.add_note(f"batchmove: raised while finding the length of the dataset's row {row}.")
            raise
    return checked(values, len(values))


def checked(values: Any, rows: int) -> Rows:
    if not isinstance(values, Sized) or isinstance(values, str | bytes | Mapping | Set):
        raise UsageError(
            f"lengths must be a sequence with one length for each row, or a function of a sample, not a "
            f"{type_name(values)}. For a column, pass dataset[name] or lambda sample: len(sample[name])."
        )
    check_count(len(values), rows)
    array = _as_numbers(values)
    with np.errstate(invalid="ignore"):
        is_bad = ~((array >= 0) & (array <= _LONGEST) & (array % 1 == 0))
    if is_bad.any():
        raise _bad_row(row := int(is_bad.argmax()), array[row].item())
    return np.array(array, np.int64)


def check_count(lengths: int, rows: int) -> None:
    if lengths != rows:
        first = f"row {lengths} has none" if lengths < rows else f"there is no row {rows}"
        raise UsageError(
            f"lengths has {lengths:,} entries, but the dataset has {rows:,} rows, so {first}. Give one length for "
            "each row, in the dataset's order; after a split or a filter, take those of the rows that are left."
        )


def _as_numbers(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
    elif not hasattr(values, "__array__"):
        values = list(values)
    try:
        array = np.asarray(values)
        if array.ndim == 1 and array.dtype.kind in "iuf":
            return array.astype(np.int64 if array.dtype.kind == "i" else np.float64)
    except (TypeError, ValueError):
        pass  # one entry is no number, and the loop finds it
    return np.array([_number(row, value) for row, value in enumerate(values)], np.float64)


def _number(row: int, value: Any) -> float:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= _LONGEST:
        raise _bad_row(row, value)
    return float(value)


def _bad_row(row: int, value: Any) -> UsageError:
    return UsageError(
        f"lengths gives {escape(f'{value!r:.80}')} for the dataset's row {row}, but a length is a whole number of at "
        "least 0. Correct that entry, or remove the row."
    )
