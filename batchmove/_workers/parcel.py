"""`Parcel`: what a worker returns in place of a batch. The DataLoader's own unpickling turns it back into the batch.

All that can fail is done while the parcel is made, inside the collate function, from where torch carries an error to
the loop. Later, in the queue's own thread, an error would lose the batch and leave the loop waiting for ever.

The pickle and the small tensors travel side by side in one *bundle*, and are copied out of it on arrival. Each large
tensor travels by itself, and the loop reads it where it lies.
"""

import ctypes
import math
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from batchmove import _torch_compat
from batchmove._core.errors import BatchMoveError
from batchmove._move import devices
from batchmove._mover import PLAIN
from batchmove._spawn import unpicklable
from batchmove._workers import batch_memory
from batchmove._workers.batch_memory import SMALL, BatchMemory, is_shared_by_program
from batchmove._workers.blocks import Ticket
from batchmove._workers.borrowing import Borrowed
from batchmove._workers.pickling import TensorList, pickle_without_tensors, unpickle
from batchmove._workers.pool import Loan
from batchmove._workers.spans import Span, spans_to_send, tensor_in

PIPE = 128 << 10
"""Bytes in a bundle, up to which it goes through the queue's pipe and needs no shared memory."""
_MINOR_SHARE = 1 / 8
"""A tensor that is so much smaller than the largest of its batch is copied out, or keeping it would keep them all."""
_LEAST_USE = 1 / 4
"""A batch that takes less of its block is copied out. The rest held what the collate function made along the way."""
_MAKE_IT_OUTERMOST = "inside the worker: make PackedCollate the outermost collate_fn"
_HOST = torch.device("cpu")


class _InBlock(NamedTuple):
    offset: int
    nbytes: int


_Place = _InBlock | torch.UntypedStorage | bytes
"""Where some bytes travel: in the batch's block, in shared memory that torch sends, or through the pipe."""

_Layout = tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...], int]
"""A tensor's number, dtype, shape, stride and first byte. A plain tuple, since it pickles five times as fast."""


class _Contents(NamedTuple):
    bundle: _Place
    pickle_nbytes: int
    """The pickle comes first in the bundle."""
    bundled: list[tuple[int, list[_Layout]]]
    """The size of each storage that follows it, and the tensors in that storage."""
    apart: list[tuple[_Place, list[_Layout]]]
    block_nbytes: int
    """How much of the block was written to."""
    pin: bool


class Parcel:
    """A batch that is ready for the queue.

    Args:
        load: Makes the batch in the loop's process, from `data` and, if there is a loan, its ticket.
        goes_to_dataloader: Whether the DataLoader itself will get what `load` gives, with nothing wrapped around it.
    """

    def __init__(self, load: Callable[..., Any], data: bytes, loan: Loan | None, goes_to_dataloader: bool) -> None:
        self._loan = loan
        self._arguments = load, (data,) if loan is None else (data, loan.ticket()), goes_to_dataloader

    def __reduce__(self) -> tuple[Any, ...]:
        if self._loan is not None:
            self._loan.count_as_sent()
        return _open, self._arguments

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a packed batch has no {name!r} {_MAKE_IT_OUTERMOST}")

    def __getitem__(self, key: object) -> Any:
        """Unpacking comes here too."""
        raise BatchMoveError(f"a packed batch has no items {_MAKE_IT_OUTERMOST}")


def _open(load: Callable[..., Any], arguments: tuple[Any, ...], goes_to_dataloader: bool) -> Any:
    """An error from here would end the pinning thread, or leave the DataLoader waiting for this batch."""
    try:
        return load(*arguments)
    except Exception:
        if not goes_to_dataloader:
            raise
        return _torch_compat.WorkerFailure(where="while receiving a batch from a DataLoader worker")


# In the worker


def as_torch_sends_it(batch: Any, goes_to_dataloader: bool) -> Parcel:
    return Parcel(pickle.loads, _pickle_for_queue(batch), None, goes_to_dataloader)


def _pickle_for_queue(batch: Any) -> bytes:
    """This moves each storage to shared memory, unless it is there already."""
    try:
        return bytes(ForkingPickler.dumps(batch))
    except Exception as error:
        if "</torch_" not in str(error):  # as torch's errors name a segment
            raise unpicklable(batch, "the batch", error) from error
        raise BatchMoveError(
            f"cannot get shared memory for a batch ({error}).\n"
            "Make /dev/shm larger, as with Docker's --shm-size, or use fewer workers or a lower prefetch_factor."
        ) from error


def packed(make_batch: Callable[[], Any], pin: bool = False, goes_to_dataloader: bool = False) -> Parcel:
    """It takes a function, so that no variable holds the batch: a storage that is still in use is the program's."""
    with batch_memory.for_one_batch(pin) as memory:
        pickled, tensors = pickle_without_tensors(make_batch(), memory)
        packer = _packer_of(tensors, memory)
        data = _pickle_for_queue(packer.contents(pickled))
        return Parcel(_unpack, data, memory.loan if packer.uses_block else None, goes_to_dataloader)


def _packer_of(tensors: TensorList, memory: BatchMemory) -> "_Packer":
    packer = _Packer(memory)
    for key, (storage, views) in tensors.by_storage.items():
        is_kept = _torch_compat.is_in_use(storage)
        # Memory that the program shares on purpose, such as a dataset's, must be the same memory on arrival.
        must_share = key in tensors.to_share_whole or (is_kept and is_shared_by_program(storage))
        spans = None if must_share else spans_to_send(storage, views)
        if spans is None:
            packer.share_whole(Span(storage, 0, storage.nbytes(), views))
        for span in spans or ():
            packer.add(span, is_kept)
    return packer


class _Packer:
    """Finds each span its place."""

    def __init__(self, memory: BatchMemory) -> None:
        self._memory = memory
        self._bundled: list[Span] = []
        self._apart: list[tuple[_Place, list[_Layout]]] = []
        self.uses_block = False

    def share_whole(self, span: Span) -> None:
        """torch moves the storage to shared memory, once in its life, and sends a descriptor."""
        self._apart.append((span.storage, _layouts(span)))

    def add(self, span: Span, is_kept: bool) -> None:
        """What the program has kept, as a memory bank does, is copied, so that neither side sees the other's writes."""
        nbytes = span.end - span.start
        place = None
        if nbytes > SMALL and not is_kept:
            place = self._place_of(span.storage, span.start, nbytes)
        if nbytes > SMALL and place is None and (room := self._memory.allocate(nbytes)) is not None:
            ctypes.memmove(room.data_ptr(), span.storage.data_ptr() + span.start, nbytes)
            place = self._place_of(room, 0, nbytes)
        if place is None:
            self._bundled.append(span)
        else:
            self._apart.append((place, _layouts(span)))

    def _place_of(self, storage: torch.UntypedStorage, start: int, nbytes: int) -> _Place | None:
        """`None` if the loop's process cannot read these bytes where they are."""
        offset = self._memory.offset_in_block(storage)
        if offset is not None:
            self.uses_block = True
            return _InBlock(offset + start, nbytes)
        return storage if _torch_compat.is_in_shared_memory(storage) and nbytes == storage.nbytes() else None

    def contents(self, pickled: bytes) -> _Contents:
        bundled = [(span.end - span.start, _layouts(span)) for span in self._bundled]
        bundle = self._bundle(pickled, len(pickled) + sum(nbytes for nbytes, _ in bundled))
        block_nbytes = 0 if self._memory.loan is None else self._memory.loan.end
        return _Contents(bundle, len(pickled), bundled, self._apart, block_nbytes, self._memory.pin)

    def _bundle(self, pickled: bytes, nbytes: int) -> _Place:
        room = self._memory.allocate(nbytes) if nbytes > PIPE else None
        if room is None:
            room = torch.UntypedStorage(nbytes, device="cpu")
        ctypes.memmove(room.data_ptr(), pickled, len(pickled))
        address = room.data_ptr() + len(pickled)
        for storage, start, end, _ in self._bundled:
            ctypes.memmove(address, storage.data_ptr() + start, end - start)
            address += end - start
        place = self._place_of(room, 0, nbytes)
        return ctypes.string_at(room.data_ptr(), nbytes) if place is None else place


def _layouts(span: Span) -> list[_Layout]:
    return [(view.number, view.dtype, view.shape, view.stride, view.start - span.start) for view in span.views]


# In the loop's process


def _unpack(data: bytes, ticket: Ticket | None = None) -> Any:
    block = None if ticket is None else Borrowed(ticket)  # first, so that it goes back whatever fails below
    contents: _Contents = pickle.loads(data)
    bundle = _storage_at(contents.bundle, block)
    tensors = _copied_out_of(bundle, contents)
    for storage, layouts in _storages_apart(contents, block):
        tensors |= _tensors_in(storage, layouts)
    batch = unpickle(ctypes.string_at(bundle.data_ptr(), contents.pickle_nbytes), tensors)
    return PLAIN.pin(batch) if contents.pin and devices.streaming_accelerator() is not None else batch


def _storage_at(place: _Place, block: Borrowed | None) -> torch.UntypedStorage:
    if isinstance(place, _InBlock):
        assert block is not None
        return block.storage(*place)
    return _private_copy(place, len(place)) if isinstance(place, bytes) else place


def _private_copy(source: int | bytes, nbytes: int) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(nbytes, device="cpu")
    ctypes.memmove(storage.data_ptr(), source, nbytes)
    return storage


def _tensors_in(storage: torch.UntypedStorage, layouts: list[_Layout]) -> dict[int, torch.Tensor]:
    return {layout[0]: tensor_in(storage, *layout[1:]) for layout in layouts}


def _copied_out_of(bundle: torch.UntypedStorage, contents: _Contents) -> dict[int, torch.Tensor]:
    tensors = {}
    address = bundle.data_ptr() + contents.pickle_nbytes
    for nbytes, layouts in contents.bundled:
        if len(layouts) == 1:  # its storage is then just these bytes, and one call makes both
            number, dtype, shape, stride, _ = layouts[0]
            tensors[number] = torch.empty_strided(shape, stride, dtype=dtype, device=_HOST)
            ctypes.memmove(tensors[number].data_ptr(), address, nbytes)
        else:
            tensors |= _tensors_in(_private_copy(address, nbytes), layouts)
        address += nbytes
    return tensors


def _storages_apart(contents: _Contents, block: Borrowed | None) -> list[tuple[Any, list[_Layout]]]:
    sizes = [place.nbytes for place, _ in contents.apart if isinstance(place, _InBlock)]
    is_block_wasted = sum(sizes) < _LEAST_USE * contents.block_nbytes
    least_to_stay = math.inf if is_block_wasted else _MINOR_SHARE * max(sizes, default=0)
    storages = []
    for place, layouts in contents.apart:
        storage = _storage_at(place, block)
        if isinstance(place, _InBlock) and place.nbytes < least_to_stay:
            storage = _private_copy(storage.data_ptr(), place.nbytes)
        storages.append((storage, layouts))
    return storages
