"""Check the `lengths` and `max_tokens` arguments, and turn them into whole numbers for planning.

Integers count tokens, so they can be compared with the samples and the first batch, which catches `lengths=len` on
dicts. Floats are durations, or of any other unit, and are taken as they are.
"""

import hashlib
import math
import numbers
from collections.abc import Callable, Mapping, Set, Sized
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from batchmove._core import object_state
from batchmove._core.errors import UsageError, is_scalar_array, quoted, warn
from batchmove._core.inspect import tensors_in
from batchmove._core.paths import escape, show, type_name
from batchmove._epochs.plan import Rows
from batchmove._epochs.row_epochs import list_rows
from batchmove._loaders.dataset.hf_tables import in_bulk
from batchmove._loaders.sources import length_of
from batchmove._mover import PLAIN, routes_of

Lengths = NDArray[np.int64] | NDArray[np.float64]

_DIGITS = 9
"""Of the longest duration, so many are kept for planning. It decides orders, so it is part of the stored format."""
_LONGEST = 2**40  # so that a batch's tokens fit in 64 bits
_MOST_FIELDS, _FAR_OVER = 256, 4
_NOT_LOADED = object()


def measured(dataset: Any, length_of: Callable[[Any], Any], skips_bad_samples: bool) -> Lengths:
    values, bad_rows = [], []
    has_getitem = object_state.definer(type(dataset), "__getitem__") not in (None, Dataset)
    for row in range(len(dataset)):
        sample = _NOT_LOADED
        try:
            sample = dataset[row] if has_getitem else dataset.__getitems__([row])[0]
            values.append(length_of(sample))
        except Exception as error:
            if sample is not _NOT_LOADED or not skips_bad_samples:
                error.add_note(f"batchmove: raised while finding the length of the dataset's row {row}.")
                raise
            bad_rows.append(row)
            values.append(0)
    lengths = checked(values, len(values))
    lengths[bad_rows] = lengths.max(initial=0)  # so that its batch is within the budget, should it load after all
    return lengths


def checked(values: Any, rows: int) -> Lengths:
    if not isinstance(values, Sized) or isinstance(values, str | bytes | Mapping | Set) or is_scalar_array(values):
        raise UsageError(
            f"lengths must be a sequence with one length for each row, or a function of a sample, not a "
            f"{type_name(values)}. For a column, pass dataset[name] or lambda sample: len(sample[name])."
        )
    check_count(len(values), rows)
    array = _as_numbers(in_bulk(values))
    is_bad = ~((array >= 0) & (array <= np.float64(_LONGEST)))
    if is_bad.any():
        raise _bad_row(row := int(is_bad.argmax()), array[row].item())
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)  # type: ignore[no-any-return]


def checked_budget(max_tokens: Any) -> float:
    budget = _as_python_number(max_tokens)
    if budget is None or not 0 < budget < math.inf:
        raise UsageError(f"max_tokens must be a finite number above 0, not {quoted(max_tokens)}.")
    return budget


def in_whole_units(lengths: Lengths | None, budget: float | None) -> tuple[Rows | None, int | None]:
    """Lengths are rounded up and the budget down, so that what fits in these units fits in the user's.

    The unit is a power of ten, so that ten clips of 3.2 seconds fit into 32, although no float is exactly 3.2.
    """
    if lengths is None:
        return None, None
    if _are_whole(lengths):
        return lengths.astype(np.int64, copy=False), None if budget is None else max(1, int(budget))
    scale = 10.0 ** np.clip(_DIGITS - math.ceil(math.log10(lengths.max())), 0, 2 * _DIGITS)
    whole = np.ceil(np.round(lengths * scale, 4)).astype(np.int64)
    return whole, None if budget is None else max(1, math.floor(round(float(min(budget, 2**63) * scale), 4)))


def lengths_digest(lengths: Lengths) -> str:
    stored = lengths.astype("<i8" if _are_whole(lengths) else "<f8")
    return hashlib.blake2b(stored.data, digest_size=8).hexdigest()


def _are_whole(lengths: Lengths) -> bool:
    return lengths.dtype.kind == "i" or not (lengths % 1).any()


def budget_of_tokens(lengths: Lengths | None, budget: float | None) -> int | None:
    """`None` for one of durations."""
    return budget if isinstance(budget, int) and lengths is not None and lengths.dtype.kind == "i" else None


def check_count(lengths: int, rows: int) -> None:
    if lengths != rows:
        first = f"row {lengths} has none" if lengths < rows else f"there is no row {rows}"
        raise UsageError(
            f"lengths has {lengths:,} entries, but the dataset has {rows:,} rows, so {first}. Give one length for "
            "each row, in the dataset's order; after a split or a filter, take those of the rows that are left."
        )


def warn_of_long_rows(lengths: Lengths, max_tokens: float | None) -> None:
    if max_tokens is not None and len(rows := np.flatnonzero(lengths > max_tokens)):
        warn(
            f"max_tokens is {max_tokens}, but the length is up to {lengths.max()} in the dataset's "
            f"{list_rows(rows.tolist(), 20)}. Each such row gets a batch of its own, which is over the budget. "
            "Truncate or remove them, or raise max_tokens."
        )


def may_count_fields(lengths: Lengths, max_tokens: int | None) -> bool:
    """`lengths=len` does that on dicts, and a budget would then mean nothing."""
    are_all_alike = len(lengths) > 1 and lengths.min() == lengths.max()
    return bool(max_tokens is not None and are_all_alike and lengths[0] <= _MOST_FIELDS)


def check_they_measure(dataset: Any, length: int) -> None:
    """Refuse the `length` that every row has, if it is the number of a row's fields or channels."""
    try:
        samples = [dataset[row] for row in (0, len(dataset) // 2, len(dataset) - 1)]
    except Exception:
        return  # its batch will raise, or skip it
    if isinstance(sample := samples[0], torch.Tensor | np.ndarray):
        _check_first_axis_is_the_length(samples, length)
    if not isinstance(sample, Mapping | tuple | list) or len(sample) != length:
        return
    fields = dict(sample if isinstance(sample, Mapping) else enumerate(sample))
    if type(sample) is list and all(isinstance(field, str) for field in sample):  # tokens
        return
    sizes = {key: length_of(field) or 0 for key, field in fields.items()}
    if any(sizes.values()):
        longest = max(sizes, key=sizes.__getitem__)
        raise UsageError(
            f"every length is {length}, which is the number of fields in a row, so the batches would be far over "
            f"max_tokens. Measure a field, as with lengths=lambda row: len(row[{escape(repr(longest))}])."
        )


def _check_first_axis_is_the_length(samples: list[Any], length: int) -> None:
    """It is not in audio of shape (channels, time), where the rows differ in another axis."""
    shapes = {tuple(getattr(sample, "shape", ())) for sample in samples}
    if len(shapes) > 1 and {shape[:1] for shape in shapes} == {(length,)}:
        raise UsageError(
            f"every length is {length}, but the rows have the shapes {sorted(shapes)}, so the batches would be far "
            "over max_tokens. Measure the axis that varies, as with lengths=lambda row: row.shape[-1]."
        )


def check_budget(batch: Any, rows: int, max_tokens: int | None) -> None:
    """Refuse lengths that are not those of the batch's tokens. A batch with features may be measured in any unit."""
    if max_tokens is None or rows == 1:
        return
    places = [place for place in tensors_in(batch, routes_of(PLAIN)) if place.obj.numel() > rows + 1]
    if not all(_is_far_over(place.obj, rows, max_tokens) for place in places):
        return
    for place in (place for place in places if place.obj.max() > 1):  # not a mask, nor a matrix of labels
        path, tokens = place.path, place.obj
        raise UsageError(
            f"max_tokens is {max_tokens}, but a batch of {rows} rows has {tokens.numel():,} tokens in "
            f"{show(path)}, of shape {tuple(tokens.shape)}. Give as lengths the number of tokens in each row, "
            "and pad only to the batch's longest. If the lengths are durations, give max_tokens as a float."
        )


def _is_far_over(tensor: torch.Tensor, rows: int, max_tokens: int) -> bool:
    is_ids = tensor.dtype in (torch.int64, torch.bool) and tensor.ndim == 2 and not tensor.is_nested
    return is_ids and rows in tensor.shape and tensor.numel() > _FAR_OVER * max_tokens


def _as_numbers(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        values = values.detach().to("cpu", torch.float64 if values.is_floating_point() else None)
    elif not hasattr(values, "__array__"):
        values = list(values)
    try:
        array = np.asarray(values)
        if array.ndim == 1 and array.dtype.kind in "iuf":
            return array
    except (TypeError, ValueError):
        pass  # one entry is no number, and the loop finds it
    return np.array([_number(row, value) for row, value in enumerate(values)])


def _number(row: int, value: Any) -> float:
    number = _as_python_number(value)
    if number is None and value is not None:
        raise UsageError(
            f"lengths gives a {type_name(value)} for the dataset's row {row}, but a length is one number. Convert "
            "each, as with len(tokens), float(text) or duration.total_seconds()."
        )
    if number is None or not 0 <= number <= _LONGEST:
        raise _bad_row(row, number)
    return number


def _as_python_number(value: Any) -> float | None:
    """An `int` or a `float` for any kind of real number, such as a database's decimal or a tensor's maximum."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _bad_row(row: int, value: float | None) -> UsageError:
    return UsageError(
        f"lengths gives {value!r:.80} for the dataset's row {row}, but a length is a number from 0 to the limit of "
        f"{_LONGEST:,}. Correct that entry, or remove the row."
    )
