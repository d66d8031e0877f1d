"""The loop's side of the blocks: map each one once, and give it back when the batch in it can no longer be read.

Keeping the mapping is what spares this process a page fault for each page of each batch. It also keeps the memory, so
a worker's mappings must go when the worker does, however it ends.
"""

import functools
import mmap
import multiprocessing
import os
import weakref

import torch

from batchmove._core.errors import BatchMoveError
from batchmove._workers.blocks import Header, Lease, Ticket, fence


class _MappedBlock:
    def __init__(self, ticket: Ticket) -> None:
        descriptor = ticket.descriptor.detach()
        try:
            self.memory = mmap.mmap(descriptor, ticket.size)
        finally:
            os.close(descriptor)
        self.header = Header.from_buffer(self.memory)
        self.header.mapped = ticket.size

    def is_finished(self) -> bool:
        """Whether no batch is in it, and none will be."""
        header = self.header
        return bool((header.is_closed or header.is_retired) and header.returned == header.sent)


_Blocks = dict[int, _MappedBlock]
_WORKERS: dict[tuple[int, bytes], _Blocks] = {}
"""For the process id and the pool's name of each worker that has sent us a block, its blocks by number."""


class Borrowed:
    """The block that a batch has arrived in. It goes back when this object and all its storages have died."""

    def __init__(self, ticket: Ticket) -> None:
        blocks = _blocks_of(ticket.worker_pid, ticket.pool_name)
        block = blocks.get(ticket.block_number)
        if block is None or len(block.memory) < ticket.size:
            if ticket.descriptor is None:
                raise _worker_has_ended(ticket)
            block = blocks[ticket.block_number] = _MappedBlock(ticket)
        self._memory = block.memory
        self._lease = Lease(block.header, functools.partial(_give_back, block.header, blocks))

    def storage(self, offset: int, nbytes: int) -> torch.UntypedStorage:
        return self._lease.storage(self._memory, offset, nbytes)


def _give_back(header: Header, blocks: _Blocks) -> None:
    header.returned += 1
    fence()
    for number, block in blocks.copy().items():
        if block.is_finished():
            blocks.pop(number, None)


def _worker_has_ended(ticket: Ticket) -> BatchMoveError:
    return BatchMoveError(
        f"cannot receive a batch from the worker with process id {ticket.worker_pid}: it has ended, or belongs to "
        "another process. Make a new iterator of the loader."
    )


def _blocks_of(pid: int, pool_name: bytes) -> _Blocks:
    worker = pid, pool_name
    if worker not in _WORKERS:
        _watch(worker)
    return _WORKERS.setdefault(worker, {})


def _watch(worker: tuple[int, bytes]) -> None:
    """See to it that a new worker will be forgotten, even if it is killed.

    A DataLoader's iterator holds the `Process` objects of its workers, so they die when it does. Where something else
    keeps one, as torch does for persistent workers that pin, the next new worker clears up after it.
    """
    for process in multiprocessing.active_children():
        if process.pid == worker[0]:
            weakref.finalize(process, _forget, worker).atexit = False
    for earlier in _WORKERS.copy():
        if not _is_running(earlier[0]):
            _forget(earlier)


def _is_running(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def _forget(worker: tuple[int, bytes]) -> None:
    _WORKERS.pop(worker, {}).clear()  # a lease that is still running holds this dict


def _forget_all() -> None:
    for worker in _WORKERS.copy():
        _forget(worker)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)  # or another loader's workers would keep these blocks for life
