"""A worker's blocks: made when they are needed, used again when they are free, and gone when the worker is.

A block is a memfd, which is a file in memory with no name. So it takes no room in /dev/shm, which Docker limits to
64 MB, and it cannot outlive its processes. Only Linux has them. Wherever a block cannot be had, the methods here raise
`OSError` or return `None`, and the batch goes another way.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import mmap
import multiprocessing.reduction
import multiprocessing.util
import os
import sys
import weakref

import torch

from batchmove._workers.blocks import FIRST_BYTE, Header, Lease, Ticket, fence

MOST_BLOCKS = 8
"""For each worker. A loop that keeps no batch needs the DataLoader's `prefetch_factor` and one or two more."""
RECENT_BATCHES = 8
"""A block that is twice as large as any of so many batches needed gives the rest of its pages back."""
_ALIGNMENT = 64
"""That of torch's own allocator."""


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def _new_memfd() -> int:
    """Through the C library, since the Pythons of conda and uv are built without `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    close_on_exec = 1
    descriptor: int = -1 if create is None else create(b"batchmove", close_on_exec)
    if descriptor < 0:
        raise OSError("this system gives no memfd")
    return descriptor


class Block:
    """The worker's end of a block. It grows to fit what is put in it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._descriptor = _new_memfd()
        weakref.finalize(self, os.close, self._descriptor)
        self._map(FIRST_BYTE)
        self.header = Header.from_buffer(self.memory)
        self.backed = FIRST_BYTE
        """The bytes up to here have pages. The rest of the mapping is only address space."""
        self.is_leased = False

    def _map(self, size: int) -> None:
        """An earlier mapping shows the same pages, and stays for as long as a tensor uses it."""
        os.ftruncate(self._descriptor, size)
        self.memory = mmap.mmap(self._descriptor, size)

    def reserve(self, end: int) -> None:
        """Take the pages now, while a failure can still send the batch another way. A page fault could only kill us."""
        end = _round_up(end, mmap.PAGESIZE)
        if end > len(self.memory):
            self._map(2 * end)
        if end > self.backed:
            os.posix_fallocate(self._descriptor, self.backed, end - self.backed)
            self.backed = end

    def ticket(self, pool_name: bytes) -> Ticket:
        size = len(self.memory)
        descriptor = multiprocessing.reduction.DupFd(self._descriptor) if self.header.mapped < size else None
        return Ticket(os.getpid(), pool_name, self.number, size, descriptor)

    def shrink(self, end: int) -> None:
        """Give back the pages from `end` on, in every process. Nothing may be reading them."""
        end = _round_up(end, mmap.PAGESIZE)
        if end < self.backed:
            with contextlib.suppress(OSError):  # a sandbox may lack the call, and then the pages stay
                self.memory.madvise(mmap.MADV_REMOVE, end, self.backed - end)
            self.backed = end

    def lease(self) -> Lease:
        self.is_leased = True
        return Lease(self.header, functools.partial(setattr, self, "is_leased", False))

    def is_free(self) -> bool:
        """Whether nothing can read it, here or in the loop's process. The order of the three checks matters.

        A batch is counted as sent before our lease on it ends, and a block is retired before any lease on it ends.
        """
        if self.is_leased or self.header.returned != self.header.sent:
            return False
        fence()
        return not self.header.is_retired

    def close(self) -> None:
        """The loop's process may keep its mapping for a while, so free the pages now unless they can be read."""
        self.header.is_closed = True
        fence()
        if self.is_free():
            self.shrink(FIRST_BYTE)


class Loan:
    """A block, while one batch is put in it and sent. The worker's lease lasts at least as long as this object."""

    def __init__(self, block: Block, pool_name: bytes) -> None:
        self.block, self._pool_name, self._lease = block, pool_name, block.lease()
        self.end = FIRST_BYTE
        """Where the next storage will go."""

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        self.block.reserve(self.end + nbytes)
        offset, self.end = self.end, self.end + _round_up(nbytes, _ALIGNMENT)
        return self._lease.storage(self.block.memory, offset, nbytes)

    def offset_of(self, storage: torch.UntypedStorage) -> int | None:
        return self._lease.offset_of(storage)

    def ticket(self) -> Ticket:
        return self.block.ticket(self._pool_name)

    def count_as_sent(self) -> None:
        """For each time that the ticket is pickled. If it never is, the block is free when this object has gone."""
        self.block.header.sent += 1


class Pool:
    """The blocks of one worker."""

    def __init__(self) -> None:
        self._name = os.urandom(16)  # a process id can come round again
        self._blocks: list[Block] = []
        self._numbers = itertools.count()
        self._recent_ends: collections.deque[int] = collections.deque(maxlen=RECENT_BATCHES)
        # A multiprocessing child does not run `atexit`. If we are killed, `borrowing.py` lets go of the blocks instead.
        multiprocessing.util.Finalize(self, _close_all, [self._blocks], exitpriority=0)

    def lend(self) -> Loan | None:
        """A block for the next batch, or `None` if all are in use. It never waits."""
        self._blocks[:] = [block for block in self._blocks if not block.header.is_retired]
        block = next((block for block in self._blocks if block.is_free()), None)
        if block is None:
            if len(self._blocks) >= MOST_BLOCKS:
                return None
            block = Block(next(self._numbers))
            self._blocks.append(block)
        return Loan(block, self._name)

    def note_batch(self, loan: Loan | None) -> None:
        """To be called after each batch, with its loan if it had one, so that one huge batch leaves no huge block."""
        self._recent_ends.append(FIRST_BYTE if loan is None else loan.end)
        needed = max(self._recent_ends)
        for block in self._blocks:
            holds_this_batch = loan is not None and loan.block is block  # and nothing beyond its end
            if block.backed > 2 * needed and (holds_this_batch or block.is_free()):
                block.shrink(needed)


def _close_all(blocks: list[Block]) -> None:
    for block in blocks:
        block.close()
