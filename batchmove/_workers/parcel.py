"""`Parcel`: a batch as one pickle and one buffer, for the trip from a DataLoader worker to the loop."""

import functools
import io
import pickle
import sys
from typing import Any, NamedTuple

import torch

from batchmove import _torch_compat
from batchmove._core import object_state
from batchmove._move import devices, packing
from batchmove._mover import PLAIN
from batchmove._pickles import lasting
from batchmove._spawn import Pickler, unpicklable

SMALL = 512 << 10
"""Bytes in a tensor, up to which copying it twice costs less than a shared-memory segment of its own."""
PIPE = 256 << 10
"""Bytes in a buffer, up to which the pipe is quicker than shared memory."""


@lasting("TensorSlot")
class _Slot(NamedTuple):
    """Stands for a tensor in the pickled batch."""

    small: bool
    number: int


class _Packer(Pickler):
    """Pickles a batch without its tensors. The `small` ones go in the buffer, and torch sends the `others`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.small: list[torch.Tensor] = []
        self.others: list[torch.Tensor] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            return NotImplemented if _is_found_by_name(obj) else (_local_class, _describe_class(obj))
        if not isinstance(obj, torch.Tensor):
            return super().reducer_override(obj)
        is_simple = obj.is_cpu and obj.grad_fn is None and not (obj.is_nested or obj.is_quantized or obj.is_mkldnn)
        if is_simple and obj.layout is not torch.strided:
            return NotImplemented  # torch pickles it as its dense parts, which come back here
        if is_simple and obj.nbytes <= SMALL:
            if packing.is_packable(obj) and not obj.__dict__:
                self.small.append(obj)
                return _Slot, (True, len(self.small) - 1)
            if obj.dtype not in packing.DTYPES:
                if type(obj) is torch.Tensor and not obj.requires_grad and obj.itemsize in _INTEGERS:
                    return _viewed, (obj.view(_INTEGERS[obj.itemsize]), obj.dtype)
            elif obj.untyped_storage().nbytes() <= PIPE:
                return NotImplemented  # by value, so that keeping it holds no file descriptor
        self.others.append(obj)
        return _Slot, (False, len(self.others) - 1)


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@lasting("view_as_dtype")
def _viewed(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return bits.view(dtype)


def _is_found_by_name(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), cls.__qualname__.split("."), module)
    return found is cls  # type: ignore[comparison-overlap]


@object_state.per_class
def _describe_class(cls: type) -> tuple[Any, ...]:
    Pickler(file := io.BytesIO()).dump(cls)
    return cls.__bases__[-1], id(cls), cls.__qualname__, file.getvalue()


@lasting("local_class")
def _local_class(base: type, address: int, name: str, by_value: bytes) -> Any:
    """A class with no importable name. A forked worker has it at the same address as we do."""
    subclasses: list[type] = type.__subclasses__(base)
    ours = (cls for cls in subclasses if id(cls) == address and cls.__qualname__ == name)
    return next(ours, None) or pickle.loads(by_value)


class Parcel:
    """What the worker returns. The DataLoader's own unpickling turns it back into the batch."""

    def __init__(self, batch: Any, pin: bool) -> None:
        # Pickled here and not in __reduce__, where an error would kill the queue's thread and hang the loop.
        file = io.BytesIO()
        packer = _Packer(file)
        try:
            packer.dump(batch)
        except Exception as error:
            raise unpicklable(batch, "the batch", error) from error
        templates = [t if t.is_contiguous() else torch.empty_like(t, device="meta") for t in packer.small]
        offsets, nbytes = packing.plan(templates)
        buffer = _shared_bytes(nbytes) if nbytes > PIPE else torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        packing.write(buffer, offsets, packer.small, templates)
        layout = [(t.dtype, tuple(t.shape), t.stride()) for t in templates]
        payload = buffer if nbytes > PIPE else bytearray(buffer.numpy())
        self._contents = file.getvalue(), payload, offsets, layout, packer.others, pin

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._contents

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a packed batch has no {name!r} inside the worker: make PackedCollate the outermost collate_fn"
        )


def _shared_bytes(nbytes: int) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(_torch_compat.shared_storage(nbytes))


@lasting("unpack_parcel")
def _unpack(
    data: bytes, payload: Any, offsets: list[int], layout: list[Any], others: list[torch.Tensor], pin: bool
) -> Any:
    # Each tensor gets storage of its own, so keeping one keeps neither the buffer nor its file descriptor.
    pinned = pin and devices.streaming_accelerator() is not None
    small = [
        torch.empty_strided(shape, stride, dtype=dtype, device="cpu", pin_memory=pinned)
        for dtype, shape, stride in layout
    ]
    if len(payload):
        buffer = payload if isinstance(payload, torch.Tensor) else torch.frombuffer(payload, dtype=torch.uint8)
        packing.read_on_host(buffer, offsets, small)
    batch = _Unpacker(data, small, others).load()
    return PLAIN.pin(batch) if pinned else batch


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, small: list[torch.Tensor], others: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = others, small

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (_Slot.__module__, _Slot.__qualname__):
            tensors = self._tensors
            return lambda small, number: tensors[small][number]
        return super().find_class(module, name)
