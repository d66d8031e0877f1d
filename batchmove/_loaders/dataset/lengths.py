"""Turn the `lengths` argument into one checked integer for each row."""

from collections.abc import Callable, Mapping, Set, Sized
from typing import Any

import numpy as np
import torch

from batchmove._core.errors import UsageError, warn
from batchmove._core.inspect import tensors_in
from batchmove._core.paths import escape, show, type_name
from batchmove._epochs.plan import Rows
from batchmove._epochs.row_epochs import list_rows
from batchmove._loaders.sources import length_of
from batchmove._mover import PLAIN, routes_of

_LONGEST = 2**40  # so that a batch's tokens fit in 64 bits
_MOST_FIELDS, _FAR_OVER = 256, 4
_NOT_LOADED = object()


def measured(dataset: Any, length_of: Callable[[Any], Any], skips_bad_samples: bool) -> Rows:
    values, bad_rows = [], []
    for row in range(len(dataset)):
        sample = _NOT_LOADED
        try:
            sample = dataset[row]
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


def warn_of_long_rows(lengths: Rows, max_tokens: int | None) -> None:
    if max_tokens is not None and len(rows := np.flatnonzero(lengths > max_tokens)):
        warn(
            f"max_tokens is {max_tokens}, but the length is up to {lengths.max()} in the dataset's "
            f"{list_rows(rows.tolist(), 20)}. Each such row gets a batch of its own, which is over the budget. "
            "Truncate or remove them, or raise max_tokens."
        )


def check_they_measure(lengths: Rows, dataset: Any, max_tokens: int | None) -> None:
    """Refuse lengths that count each row's fields, as `lengths=len` does on dicts. The budget would mean nothing."""
    if max_tokens is None or len(lengths) < 2 or lengths.min() != lengths.max() or lengths[0] > _MOST_FIELDS:
        return
    try:
        samples = [dataset[row] for row in (0, len(dataset) // 2, len(dataset) - 1)]
    except Exception:
        return  # its batch will raise, or skip it
    if isinstance(sample := samples[0], torch.Tensor | np.ndarray):
        _check_first_axis_is_the_length(samples, lengths[0])
    if not isinstance(sample, Mapping | tuple | list) or len(sample) != lengths[0]:
        return
    fields = dict(sample if isinstance(sample, Mapping) else enumerate(sample))
    if type(sample) is list and all(isinstance(field, str) for field in sample):  # tokens
        return
    sizes = {key: length_of(field) or 0 for key, field in fields.items()}
    if any(sizes.values()):
        longest = max(sizes, key=sizes.__getitem__)
        raise UsageError(
            f"every length is {lengths[0]}, which is the number of fields in a row, so the batches would be far over "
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
            "and pad only to the batch's longest."
        )


def _is_far_over(tensor: torch.Tensor, rows: int, max_tokens: int) -> bool:
    is_ids = tensor.dtype in (torch.int64, torch.bool) and tensor.ndim == 2 and not tensor.is_nested
    return is_ids and rows in tensor.shape and tensor.numel() > _FAR_OVER * max_tokens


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
    is_no_sample = isinstance(value, int | float | None)
    shown = f"{value!r:.80}" if is_no_sample else f"a {type_name(value)}"
    return UsageError(
        f"lengths gives {shown} for the dataset's row {row}, but a length is a whole number of at least 0. Correct "
        "that entry, or remove the row."
    )
