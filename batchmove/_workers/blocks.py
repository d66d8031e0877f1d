"""A block of shared memory that a worker fills again and again, and the rule for when it may.

A batch is the user's for as long as anything can read it, and much can: a view, a NumPy array, a DLPack capsule, an
autograd graph, a forked child. All but the child hold a *storage*. So every storage in a block holds a `Lease`, and the
block is in use for as long as that object lives. A child cannot be watched, so a block that was in use during a fork is
retired: nobody writes to it again, and the kernel frees it when the last process lets go.

The two processes talk through the block's header, so there is no channel back to the worker and nobody waits.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

FIRST_BYTE = mmap.PAGESIZE
"""Where a block's data begins. The header has the page before it."""


class Header(ctypes.Structure):
    """The start of a block. No count has two writers, and a flag is never cleared, so there is no need for a lock."""

    _fields_ = (
        ("sent", ctypes.c_uint64),  # batches that the worker has sent in this block
        ("returned", ctypes.c_uint64),  # those of them that the loop's process can no longer read
        ("mapped", ctypes.c_uint64),  # how many bytes of the block it has mapped
        ("is_retired", ctypes.c_uint64),  # a forked child may be reading: never write here, and never free a page
        ("is_closed", ctypes.c_uint64),  # the worker has ended
    )


class Ticket(NamedTuple):
    """What travels with a batch, to tell the loop's process which block it is in."""

    worker_pid: int
    pool_name: bytes
    block_number: int
    size: int
    descriptor: Any
    """A `DupFd`, if the receiver has yet to map the block at this size, and otherwise `None`."""


def fence() -> None:
    """Keep the processor from reordering reads and writes across this point, as an ARM may.

    Python has no barrier of its own, but releasing a lock and then taking it is one.
    """
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


class _Forks:
    """Counts this process's forks. Another thread may take or drop a batch between a fork's beginning and its end."""

    def __init__(self) -> None:
        self.begun = self.ended = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._begin, after_in_parent=self._end, after_in_child=self._end_all)

    def _begin(self) -> None:
        self.begun += 1

    def _end(self) -> None:
        self.ended += 1

    def _end_all(self) -> None:
        self.ended = self.begun


_FORKS = _Forks()


class _LeasedBytes(np.ndarray[Any, Any]):
    """A stretch of a block. torch keeps this object for as long as it keeps the memory, and so keeps the lease."""

    lease: "Lease"
    offset: int


class Lease:
    """One process's use of a block for one batch. It ends when the last storage that was made from it has died.

    Args:
        header: The block's.
        on_end: Called then, in whichever thread let go last. It must not refer to the lease.
    """

    def __init__(self, header: Header, on_end: Callable[[], None]) -> None:
        ending = weakref.finalize(self, _end_lease, header, on_end, os.getpid(), _FORKS.ended)
        ending.atexit = False  # a handler that runs at exit may still read the batch

    def storage(self, memory: mmap.mmap, offset: int, nbytes: int) -> torch.UntypedStorage:
        """A storage of just these bytes, since `torch.save`, pickle and `pin_memory` take the whole of a storage."""
        stretch = np.frombuffer(memory, np.uint8, nbytes, offset).view(_LeasedBytes)
        stretch.lease, stretch.offset = self, offset
        storage: Any = torch.frombuffer(stretch, dtype=torch.uint8).untyped_storage()
        # `share_memory_()`, which a multiprocessing queue calls, gives the storage other memory. An array that was made
        # from it earlier still reads the block, and holds only the storage. So the storage holds the lease too.
        storage.batchmove_stretch = stretch
        return storage  # type: ignore[no-any-return]

    def offset_of(self, storage: torch.UntypedStorage) -> int | None:
        """Where in the block `storage` lies, if it was made from this lease and has not moved since."""
        stretch: _LeasedBytes | None = getattr(storage, "batchmove_stretch", None)
        if stretch is None or stretch.lease is not self:
            return None
        return stretch.offset if stretch.ctypes.data == storage.data_ptr() else None


def _end_lease(header: Header, on_end: Callable[[], None], pid: int, forks_ended_before: int) -> None:
    if os.getpid() != pid:
        return  # a forked child inherits the lease, but the parent may still be reading
    if _FORKS.begun != forks_ended_before:
        header.is_retired = True
    fence()
    on_end()
