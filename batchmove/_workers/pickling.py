"""Pickle a batch as a DataLoader's queue would, but without the values of its tensors and large arrays.

In the pickle a number stands for each tensor, and `TensorList` notes where its values lie. Everything else goes through
multiprocessing's own table of reducers, with no Python code of ours for each object. Only if that fails, as it does on
a lambda, is the batch pickled again with cloudpickle, which is several times slower.
"""

import contextlib
import ctypes
import io
import operator
import pickle
import zlib
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor

from batchmove._spawn import Pickler, unpicklable
from batchmove._spawn.pickler import needs_help, trips_the_default
from batchmove._torch_compat import writes_to
from batchmove._workers.batch_memory import SMALL, BatchMemory, is_dense_on_host
from batchmove._workers.local_classes import LocalClassPickler
from batchmove._workers.spans import Extent, extent_of, is_wasteful, tensor_in

Reducer = Callable[[Any], Any]

HUGE = 16 << 20
"""Bytes in a tensor that is in every batch, such as a graph's features, from which it is shared and not copied."""

_DICT_VIEWS: list[type] = [type({}.keys()), type({}.values()), type({}.items())]

_own_reduction: Reducer = operator.methodcaller("__reduce_ex__", pickle.DEFAULT_PROTOCOL)
"""What pickle does with an object that has no reducer."""


class TensorList:
    """The tensors that were left out of a pickle. It holds their storages, but no tensor."""

    def __init__(self, memory: BatchMemory) -> None:
        self._memory = memory
        self.count = 0
        self.by_storage: dict[int, tuple[torch.UntypedStorage, list[Extent]]] = {}
        """For the id of each storage, the storage and the tensors in it."""
        self.to_share_whole: set[int] = set()
        """The ids of storages that are too costly to copy for each batch. They go by torch's own route."""

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        is_dense = is_dense_on_host(tensor)
        is_its_bytes = is_dense and not (tensor.is_conj() or tensor.is_neg())
        if is_its_bytes and not (tensor.requires_grad or tensor.__dict__):
            return self._leave_out(tensor)
        if is_its_bytes and tensor.grad_fn is None:
            return _with_state, (tensor.detach(), tensor.requires_grad, vars(tensor))
        if tensor.grad_fn is None and (tensor.is_quantized or is_dense):
            return self.reduce_by_own_method(tensor)
        return reduce_tensor(tensor)  # it gives the storages of a sparse or nested one, and refuses one in a graph

    def reduce_by_own_method(self, tensor: torch.Tensor) -> Any:
        """The method gives the tensor's whole storage, which then comes to `reduce_storage`."""
        if is_dense_on_host(tensor) and is_wasteful((storage := tensor.untyped_storage()).nbytes(), tensor.nbytes):
            self.to_share_whole.add(id(storage))
        return _own_reduction(tensor)

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu":
            return reduce_storage(storage)
        all_bytes = tensor_in(storage, torch.uint8, (storage.nbytes(),), (1,), 0)
        return _storage_of, (all_bytes,)

    def reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        is_large_and_numeric = array.nbytes > SMALL and array.dtype.kind in "biufc" and array.dtype.isnative
        storage = self._memory.allocate(array.nbytes) if is_large_and_numeric else None
        if storage is None:
            return _own_reduction(array)
        all_bytes = tensor_in(storage, torch.uint8, (array.nbytes,), (1,), 0)
        layout = array.dtype, array.shape, "F" if array.flags.fnc else "C"
        _array_in(all_bytes, *layout)[...] = array
        return _private_array, (all_bytes, *layout)

    def _leave_out(self, tensor: torch.Tensor) -> Any:
        storage, view = tensor.untyped_storage(), extent_of(tensor, self.count)
        if view.end and (view.end > storage.nbytes() or not storage.data_ptr()):
            raise ValueError("a tensor has no memory for its values, as after its storage was resized")
        is_huge = view.end - view.start > HUGE and tensor.nbytes > HUGE
        if is_huge and not storage.is_shared() and self._is_constant(tensor, view):
            self.to_share_whole.add(id(storage))
        self.by_storage.setdefault(id(storage), (storage, []))[1].append(view)
        self.count += 1
        return tensor_number, (view.number,)

    def _is_constant(self, tensor: torch.Tensor, view: Extent) -> bool:
        """Whether the previous batch held these very bytes, and nothing has written to them since.

        torch does not count writes through `.data`, so a sample of the bytes is compared too. Nor does it count those
        of NumPy, whose storages cannot be resized. Of such a one, all the bytes are compared once the sample repeats.
        """
        storage, number = tensor.untyped_storage(), self._memory.batch_number
        values = (ctypes.c_uint8 * (view.end - view.start)).from_address(storage.data_ptr() + view.start)
        sample = np.asarray(values)[::4099].tobytes()
        notes, contents = vars(storage), (view.start, view.end, writes_to(tensor), sample)
        is_repeated = notes.get("batchmove_last_sent") == (number - 1, contents)
        notes["batchmove_last_sent"] = number, contents
        if is_repeated and not storage.resizable():
            checksum = zlib.crc32(values)
            is_repeated = notes.get("batchmove_checksum") == (number - 1, checksum)
            notes["batchmove_checksum"] = number, checksum
        return bool(is_repeated)


def _with_state(values: torch.Tensor, requires_grad: bool, attributes: dict[str, Any]) -> torch.Tensor:
    """A tensor's own pickle would do this, but does not load for the newer dtypes, such as uint16 and float8."""
    vars(values).update(attributes)
    return values.requires_grad_(requires_grad)


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _array_in(all_bytes: torch.Tensor, dtype: Any, shape: tuple[int, ...], order: Any) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, all_bytes.numpy().data, order=order)


def _private_array(all_bytes: torch.Tensor, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    """An array from a worker has always been private memory: a forked child's writes to it must not reach us."""
    return _array_in(all_bytes, dtype, shape, order).copy(order)


def tensor_number(number: int) -> torch.Tensor:
    """A name in the pickle, which `unpickle` replaces."""
    raise pickle.UnpicklingError("a packed batch cannot be loaded without its tensors")


class _Reducers(dict[type, Reducer]):
    """A pickler's `dispatch_table`: multiprocessing's, with ours in place of torch's. It decides once a class."""

    def __init__(self, tensors: TensorList) -> None:
        super().__init__(ForkingPickler(io.BytesIO()).dispatch_table)
        self._tensors = tensors
        for cls in _DICT_VIEWS:  # once `multiprocessing.managers` is imported, they would arrive as lists
            self.pop(cls, None)
        if self[torch.Tensor] is reduce_tensor:  # or else the user has registered their own
            self[torch.Tensor] = tensors.reduce_tensor
        self[torch.UntypedStorage] = tensors.reduce_storage
        self.setdefault(np.ndarray, tensors.reduce_array)
        if self[torch.nn.Parameter] is reduce_tensor:
            self[torch.nn.Parameter] = _own_reduction  # which gives its data as a plain tensor

    def __missing__(self, cls: type) -> Reducer:
        if issubclass(cls, type):
            raise KeyError(cls)  # the object is a class, which pickle sends by name
        reducer: Reducer
        if issubclass(cls, torch.Tensor):
            reducer = self._tensors.reduce_by_own_method
        elif needs_help(cls) or trips_the_default(cls):
            reducer = Pickler(io.BytesIO()).reducer_override  # the default would pickle it, and then fail to load it
        else:
            reducer = _own_reduction
        self[cls] = reducer
        return reducer


class _QuickPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reducers: _Reducers) -> None:
        super().__init__(file)
        self.dispatch_table = reducers


class _ThoroughPickler(LocalClassPickler):
    def __init__(self, file: io.BytesIO, reducers: _Reducers) -> None:
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self._reducers = reducers

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in self._reducers or issubclass(cls, torch.Tensor):
            return self._reducers[cls](obj)
        return super().reducer_override(obj)


def pickle_without_tensors(batch: Any, memory: BatchMemory) -> tuple[bytes, TensorList]:
    """Raises `BatchMoveError`, with the path of the member at fault, if the batch cannot be pickled."""
    with contextlib.suppress(Exception):
        return _pickle_with(_QuickPickler, batch, memory)
    try:
        return _pickle_with(_ThoroughPickler, batch, memory)
    except Exception as error:
        raise unpicklable(batch, "the batch", error) from error


def _pickle_with(pickler: Callable[..., Any], batch: Any, memory: BatchMemory) -> tuple[bytes, TensorList]:
    file, tensors = io.BytesIO(), TensorList(memory)
    pickler(file, _Reducers(tensors)).dump(batch)
    return file.getvalue(), tensors


class _BatchUnpickler(pickle.Unpickler):
    tensors: dict[int, torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, tensor_number.__name__):
            return self.tensors.__getitem__
        return super().find_class(module, name)


def unpickle(data: bytes, tensors: dict[int, torch.Tensor]) -> Any:
    """The batch, from its pickle and its tensors by number."""
    unpickler = _BatchUnpickler(io.BytesIO(data))
    unpickler.tensors = tensors
    return unpickler.load()
