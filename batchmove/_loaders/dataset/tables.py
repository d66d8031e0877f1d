"""Take a whole batch out of a table at once, where collating its rows would give the same.

For a `TensorDataset` of 13 floats and a label, a DataLoader makes two tensors for each row and then stacks them all. At
a batch size of 4,096 that is nearly all of its time, and `index_select` gives the same batch in two calls.

Only classes whose `__getitem__` is known are read in this way, and only for torch's own collate function. Each batch
looks at the dataset anew, since scripts replace a `Subset`'s indices or a dataset's tensors between epochs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from batchmove._core import object_state
from batchmove._core.errors import UsageError
from batchmove._core.integration import library_of
from batchmove._core.paths import type_name
from batchmove._epochs.plan import Rows
from batchmove._handlers.tensors import is_dense
from batchmove._loaders.dataset import hf_tables
from batchmove._loaders.dataset.hf_tables import NeedsRows
from batchmove._torch_compat import COLLATE_FUNCTIONS

_FEWEST_ROWS = 8
"""Fewer are as quick one by one."""
_LARGEST_ROW = 2**14
"""In bytes. With larger rows the time goes into copying, and a worker stacks those straight into shared memory."""
_ONE_THREAD = 30_000
"""torch copies so many values on one thread. For more it wakes its others, which then spin far longer than the copy."""
_OTHER_GETTERS = ("__getitems__", "_getitem")
"""Besides `__getitem__`, these give samples. The second is Hugging Face's. Both can be set on an instance."""


class Collated(NamedTuple):
    """In place of a list of samples: the batch that the default collate function would make of them."""

    batch: Any


def is_table(dataset: Any) -> bool:
    """Whether `whole_batch` is worth asking."""
    has_torchs_rules = all(library_of(rule) in ("torch", "tensordict") for rule in COLLATE_FUNCTIONS.values())
    return has_torchs_rules and whole_batch(dataset, [0] * _FEWEST_ROWS) is not None


def whole_batch(dataset: Any, rows: list[int]) -> Collated | None:
    """`None` says to load the rows one by one. That also gives a fault in the data its usual error, with its row."""
    if len(rows) < _FEWEST_ROWS:
        return None
    try:
        return Collated(_take(dataset, np.fromiter(rows, np.int64, len(rows))))
    except Exception:
        return None


def refuse_frames(dataset: Any) -> None:
    """For pandas and Arrow, `frame[3]` is a column. If the columns are numbered, that would not even raise."""
    wrapper = _indexed_as(type(dataset))
    if wrapper in (Subset, ConcatDataset, StackDataset):
        inner = [dataset.dataset] if wrapper is Subset else dataset.datasets
        for part in inner.values() if isinstance(inner, dict) else inner:
            refuse_frames(part)
    library = library_of(object_state.definer(type(dataset), "__getitem__"))
    if library in ("pandas", "pyarrow") and hasattr(dataset, "columns"):
        made = "datasets.Dataset.from_pandas(frame)" if library == "pandas" else "datasets.Dataset(table)"
        raise UsageError(
            f"DatasetLoader needs dataset[row], but for a {library} {type_name(dataset)} that is a column. Pass "
            f'{made}.with_format("torch"), or a TensorDataset of its columns.'
        )


def _take(dataset: Any, rows: Rows) -> Any:
    if any(name in getattr(dataset, "__dict__", ()) for name in _OTHER_GETTERS):
        raise NeedsRows
    return _taker(type(dataset))(dataset, rows)


@object_state.per_class
def _indexed_as(cls: type) -> type | None:
    """The one class whose code gives the samples. A subclass that overrides any of it stands for itself."""
    owner = object_state.definer(cls, "__getitem__")
    overriders = (object_state.definer(cls, name) for name in _OTHER_GETTERS)
    return owner if all(other in (None, owner) for other in overriders) else cls


@object_state.per_class
def _taker(cls: type) -> Callable[[Any, Rows], Any]:
    if cls in _OF_EXACT_TYPE:
        return _OF_EXACT_TYPE[cls]
    owner = _indexed_as(cls)
    if owner is not None and object_state.full_name(owner) == "datasets.arrow_dataset.Dataset":
        return hf_tables.take
    if owner not in _OF_DATASET:
        raise NeedsRows
    return _OF_DATASET[owner]


def _from_tensor(tensor: torch.Tensor, rows: Rows) -> torch.Tensor:
    if not is_dense(tensor) or _may_be_channels_last(tensor.shape, tensor.is_contiguous()):
        raise NeedsRows
    _require_small_rows(tensor)
    index = torch.from_numpy(rows).to(tensor.device)
    if not tensor.is_cpu or len(rows) * math.prod(tensor.shape[1:]) <= _ONE_THREAD:
        return tensor.index_select(0, index)
    batch = tensor.new_empty(len(rows), *tensor.shape[1:])
    for part in _parts_of(batch):
        torch.index_select(tensor, 0, index[part], out=batch[part])
    return batch


def _from_array(array: Any, rows: Rows) -> torch.Tensor:
    if _may_be_channels_last(array.shape, array.flags.c_contiguous):
        raise NeedsRows
    _require_small_rows(array)
    taken = torch.from_numpy(array[rows])
    batch = taken.new_empty(taken.shape)  # NumPy's memory cannot be resized, and may be in column order
    for part in _parts_of(batch):
        batch[part] = taken[part]
    return batch


def _parts_of(batch: torch.Tensor) -> list[slice]:
    step = max(1, _ONE_THREAD * len(batch) // max(1, batch.numel()))
    return [slice(start, start + step) for start in range(0, len(batch), step)]


def _may_be_channels_last(shape: tuple[int, ...], is_contiguous: bool) -> bool:
    """`stack` may keep that layout."""
    return len(shape) > 3 and not is_contiguous


def _require_small_rows(table: Any) -> None:
    if table.itemsize * math.prod(table.shape[1:]) > _LARGEST_ROW:
        raise NeedsRows


def _from_subset(subset: Any, rows: Rows) -> Any:
    indices = subset.indices
    if isinstance(indices, torch.Tensor | np.ndarray):
        chosen = np.asarray(indices)[rows]
    else:
        chosen = np.array([indices[row] for row in rows.tolist()])
    if chosen.ndim != 1 or chosen.dtype.kind not in "iu":
        raise NeedsRows
    return _take(subset.dataset, chosen.astype(np.int64, copy=False))


def _from_tensor_dataset(dataset: TensorDataset, rows: Rows) -> list[Any]:
    return [_take(tensor, rows) for tensor in dataset.tensors]


def _from_stack(stack: StackDataset[Any], rows: Rows) -> Any:
    if isinstance(stack.datasets, dict):
        return {name: _take(dataset, rows) for name, dataset in stack.datasets.items()}
    return [_take(dataset, rows) for dataset in stack.datasets]


_OF_EXACT_TYPE: dict[type, Callable[[Any, Rows], Any]] = {
    torch.Tensor: _from_tensor,
    np.ndarray: _from_array,
    np.memmap: _from_array,
}
"""A subclass of these can change what indexing gives without a `__getitem__` of its own."""
_OF_DATASET: dict[type | None, Callable[[Any, Rows], Any]] = {
    Subset: _from_subset,
    TensorDataset: _from_tensor_dataset,
    StackDataset: _from_stack,
}
