"""`PackedCollate`: a batch leaves the DataLoader worker in one piece."""

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate, default_convert, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from batchmove import _pickling
from batchmove._errors import UsageError
from batchmove._ops import devices, packing
from batchmove._ops.mover import PLAIN

SMALL = 512 << 10
"""Bytes in a tensor, up to which copying it twice costs less than a shared-memory segment of its own."""
PIPE = 256 << 10
"""Bytes in a buffer, up to which the pipe is quicker than shared memory."""


class PackedCollate(_pickling.Portable):
    """A DataLoader `collate_fn` that sends each batch out of the worker in one piece.

    The loop receives the ordinary batch. It must be the outermost `collate_fn`.

    Args:
        collate_fn: Makes the batch. By default, what the DataLoader would have used.
        pin: Pin the batch, whatever its type.
    """

    def __init__(self, collate_fn: Callable[[Any], Any] | None = None, *, pin: bool = False) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise UsageError(f"collate_fn must be a function of the samples, not {collate_fn!r:.80}.")
        self.collate_fn, self.pin = collate_fn, pin

    def __call__(self, samples: Any) -> Any:
        collate = self.collate_fn or (default_collate if _is_batched(samples) else default_convert)
        if get_worker_info() is None:
            batch = collate(samples)
            return PLAIN.pin(batch) if self.pin else batch
        with _stacking_small_tensors_privately():
            batch = collate(samples)
        return _Parcel(batch, self.pin)


def _is_batched(samples: Any) -> bool:
    """With `batch_size=None` we are given one sample, which may itself be a list. Only the caller knows."""
    fetcher = sys._getframe(2).f_locals.get("self")
    return bool(getattr(fetcher, "auto_collation", isinstance(samples, list | tuple)))


@contextlib.contextmanager
def _stacking_small_tensors_privately() -> Iterator[None]:
    """In a worker, `default_collate` stacks into a new shared-memory segment, which is most of the cost."""
    stock = default_collate_fn_map[torch.Tensor]

    def stack(samples: Any, **kwargs: Any) -> Any:
        first = samples[0]
        small = packing.is_packable(first) and first.nbytes * len(samples) <= SMALL
        return torch.stack(samples) if small else stock(samples, **kwargs)

    if stock.__module__.startswith("torch."):
        default_collate_fn_map[torch.Tensor] = stack
    try:
        yield
    finally:
        default_collate_fn_map[torch.Tensor] = stock


class _Slot(NamedTuple):
    """Stands for a tensor in the pickled batch."""

    small: bool
    number: int


class _Packer(_pickling.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.small: list[torch.Tensor] = []
        self.others: list[torch.Tensor] = []

    def reducer_override(self, obj: Any) -> Any:
        if obj is _Slot:
            return NotImplemented
        if not isinstance(obj, torch.Tensor):
            return super().reducer_override(obj)
        if packing.is_packable(obj) and obj.nbytes <= SMALL and not obj.__dict__:
            self.small.append(obj)
            return _Slot, (True, len(self.small) - 1)
        if _is_small_enough_for_the_pipe(obj):
            return NotImplemented  # by value, so that keeping it holds no file descriptor
        self.others.append(obj)
        return _Slot, (False, len(self.others) - 1)


def _is_small_enough_for_the_pipe(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or tensor.is_nested or tensor.grad_fn is not None:
        return False
    return tensor.layout is torch.strided and tensor.untyped_storage().nbytes() <= PIPE


class _Parcel:
    """What the worker returns. The DataLoader's own unpickling turns it back into the batch."""

    def __init__(self, batch: Any, pin: bool) -> None:
        # Pickled here and not in __reduce__, where an error would kill the queue's thread and hang the loop.
        file = io.BytesIO()
        packer = _Packer(file)
        try:
            packer.dump(batch)
        except Exception as error:
            raise _pickling.unpicklable(batch, "the batch", error) from error
        templates = [t if t.is_contiguous() else torch.empty_like(t, device="meta") for t in packer.small]
        offsets, nbytes = packing.plan(templates)
        buffer = _shared_bytes(nbytes) if nbytes > PIPE else torch.empty(nbytes, dtype=torch.uint8)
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
    """Allocated in shared memory at once: `share_memory_()` would copy it there."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(nbytes))


def _unpack(
    data: bytes, payload: Any, offsets: list[int], layout: list[Any], others: list[torch.Tensor], pin: bool
) -> Any:
    # Each tensor gets storage of its own, so keeping one keeps neither the buffer nor its file descriptor.
    pinned = pin and devices.streaming_accelerator() is not None
    small = [torch.empty_strided(shape, stride, dtype=dtype, pin_memory=pinned) for dtype, shape, stride in layout]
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
        if (module, name) == (__name__, _Slot.__name__):
            tensors = self._tensors
            return lambda small, number: tensors[small][number]
        return super().find_class(module, name)
