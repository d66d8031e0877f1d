"""Whether a batch holds fewer samples than its loader gave the collate function.

A collate function that skips unreadable files turns 8 samples into 7 rows, and the count is then 7. But 8 sequences of
7 tokens are 7 rows too if they are time-major, and 8 texts are 1 row if they are packed end to end. So the loader's
count stands unless the batch, with the loader's earlier ones, clearly shows that its rows are samples.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core.inspect import places_in
from batchmove._core.paths import Path
from batchmove._core.routes import Routes


class Array(NamedTuple):
    """A tensor, a NumPy array, or a list of plain values."""

    shape: tuple[int, ...]
    holds_floats: bool = False
    list_length: int | None = None
    """That of the innermost list or tuple that it lies in, which may have one item for each sample."""


def arrays_in(batch: Any, routes: Routes) -> Iterator[Array]:
    def is_list_of_values(obj: Any) -> bool:
        return isinstance(obj, list | tuple) and bool(obj) and routes.holds_only_values(obj)

    lengths: dict[Path, int | None] = {}
    for place in places_in(batch, routes, enter=lambda place: not is_list_of_values(place.obj)):
        obj, list_length = place.obj, lengths.get(place.path[:-1])
        if isinstance(obj, torch.Tensor) and not obj.is_nested and obj.ndim:
            yield Array(tuple(obj.shape), obj.is_floating_point(), list_length)
        elif isinstance(obj, np.ndarray) and obj.ndim:
            yield Array(obj.shape, obj.dtype.kind == "f", list_length)
        elif is_list_of_values(obj):
            yield Array((len(obj),), False, list_length)
        else:
            lengths[place.path] = len(obj) if isinstance(obj, list | tuple) else list_length


class RowEvidence:
    """What one loader's batches have shown about whether a row is a sample."""

    def __init__(self) -> None:
        self.full_size: int | None = None
        """A batch with this many rows is known to be an ordinary full one, so its loader need not be asked."""
        self._largest = 0
        self._has_matched = False  # a full batch had as many rows as samples
        self._has_had_more_rows = False
        self._rows_are_samples: bool | None = None

    def count(self, given: int, rows: int | None, arrays: Callable[[], Iterator[Array]]) -> int:
        """The samples in a batch.

        Args:
            given: The loader's count.
            rows: What `batch_size` makes of the batch, or `None` if it raises.
            arrays: Finds the batch's arrays. That takes time, so the usual batch is spared it.
        """
        self._largest = max(self._largest, given)
        if rows is None:
            return _count_on_other_axes(arrays(), given)
        if rows > given:
            self._has_had_more_rows, self.full_size = True, None
        elif rows == given == self._largest > 1 and not self._has_matched:
            self._has_matched = True
            if any(array.shape[1:2] != (given,) for array in arrays()):  # or it is time-major, and square by chance
                self._rows_are_samples = True
                self.full_size = None if self._has_had_more_rows else given
        elif rows < given and not self._has_had_more_rows:
            if self._were_dropped(list(arrays()), rows, given):
                return rows
            self._rows_are_samples = self._rows_are_samples or False
        return given

    def _were_dropped(self, arrays: list[Array], rows: int, given: int) -> bool:
        if not arrays:  # a handler has counted it, or it is a list of records
            return True
        if all(given in array.shape[:2] for array in arrays):  # time-major, channel-first, or a list of views
            return False
        if any(array.shape == (rows,) for array in arrays):  # a label, a length or a path for each row
            # Or a grid of times beside time-major arrays. Only a full batch with a row for each sample rules that out.
            wide = [array.shape for array in arrays if len(array.shape) > 1]
            is_grid = all(array.holds_floats for array in arrays if array.shape == (rows,))
            may_be_time_major = is_grid and bool(wide) and all(shape[1] == given for shape in wide)
            return self._has_matched or not may_be_time_major
        if self._rows_are_samples is not None:
            return self._rows_are_samples
        has_samples_on_an_axis = any(given in array.shape for array in arrays)
        return not (has_samples_on_an_axis or _may_hold_several_each(arrays, rows, given))


def _may_hold_several_each(arrays: list[Array], rows: int, given: int) -> bool:
    """Whether each row may hold several samples: packed tokens, or a list's item that is a field of all samples."""
    if rows == 1:
        return True
    holds_tokens = not any(array.holds_floats for array in arrays)
    are_items = any(array.shape[0] != rows for array in arrays)
    return rows <= given / 2 and (holds_tokens or are_items)


def _count_on_other_axes(arrays: Iterator[Array], given: int) -> int:
    """For a batch whose rows disagree. Tokens of `(50, 7)` beside 7 lengths are 7 samples, and not the given 8."""
    shapes = []
    for array in arrays:
        if given in array.shape[:2] or array.list_length == given:  # then a shorter vector is shared, as positions are
            return given
        shapes.append(array.shape)
    lengths = {shape[0] for shape in shapes if len(shape) == 1 and shape[0] < given}
    if len(lengths) != 1:
        return given
    (fewer,) = lengths
    others = [shape for shape in shapes if fewer not in shape]
    is_confirmed = len(shapes) - len(others) > 1
    return fewer if is_confirmed and not any(given in shape for shape in others) else given
