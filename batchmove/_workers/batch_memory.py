"""Memory for one batch that the loop's process can read, and a `default_collate` that stacks straight into it.

Stacking copies every sample once in any case. If its result is already in a block, that is the only copy on the way.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import get_worker_info

from batchmove import _torch_compat
from batchmove._handlers.tensors import is_dense
from batchmove._workers.pool import Loan, Pool

SMALL = 512 << 10
"""Bytes in a tensor, up to which it is copied out on arrival, so that keeping it keeps no shared memory."""


class _Worker:
    """What lasts from batch to batch. A forked child inherits it, and must not use it."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.pool = Pool()
        self.batch_number = 0
        self.has_shared_memory = True
        """torch is not asked again once it has failed, since each failure leaves an empty file in /dev/shm."""


_worker: _Worker | None = None
_this_thread = threading.local()


class BatchMemory:
    """Gives room in a block if one can be had, and otherwise new shared memory, as torch does."""

    def __init__(self, worker: _Worker, pin: bool) -> None:
        self._worker = worker
        self.batch_number = worker.batch_number
        self.loan: Loan | None = None
        """The batch's block, which is taken at the first need."""
        self.pin = bool(pin)
        """Whether the batch is to be pinned on arrival."""

    def allocate(self, nbytes: int) -> torch.UntypedStorage | None:
        """`None` if there is no shared memory of any kind."""
        with contextlib.suppress(OSError):
            self.loan = self.loan or self._worker.pool.lend()
            if self.loan is not None:
                return self.loan.allocate(nbytes)
        return self._new_shared(nbytes) if self._worker.has_shared_memory else None

    def _new_shared(self, nbytes: int) -> torch.UntypedStorage | None:
        try:
            storage = _torch_compat.shared_storage(nbytes)
        except RuntimeError:
            self._worker.has_shared_memory = False
            return None
        vars(storage)["batchmove_made"] = True
        return storage

    def offset_in_block(self, storage: torch.UntypedStorage) -> int | None:
        return None if self.loan is None else self.loan.offset_of(storage)


def is_shared_by_program(storage: torch.UntypedStorage) -> bool:
    """Whether it is in shared memory, and not because `BatchMemory` put it there."""
    return _torch_compat.is_in_shared_memory(storage) and not hasattr(storage, "batchmove_made")


def current() -> BatchMemory | None:
    """That of the batch which this thread is collating, if any."""
    return getattr(_this_thread, "memory", None)


@contextlib.contextmanager
def for_one_batch(pin: bool) -> Iterator[BatchMemory]:
    """Until the end of the `with`, this thread's `default_collate` stacks large tensors into the batch's memory."""
    global _worker
    if _worker is None or _worker.pid != os.getpid():
        _worker = _Worker()
    _worker.batch_number += 1
    take_over_stacking()
    memory = _this_thread.memory = BatchMemory(_worker, pin)
    try:
        yield memory
    finally:
        _this_thread.memory = None
        _worker.pool.note_batch(memory.loan)


def take_over_stacking() -> None:
    """For the rest of the worker's life, since a dataset may call `default_collate` too. A user's own entry stays."""
    stock = _torch_compat.COLLATE_FUNCTIONS[torch.Tensor]
    if get_worker_info() is not None and str(getattr(stock, "__module__", "")).startswith("torch."):
        _torch_compat.COLLATE_FUNCTIONS[torch.Tensor] = functools.partial(_stack, stock)


def _stack(stock: Callable[..., Any], samples: Any, **options: Any) -> Any:
    """What `stock` gives in a worker, but not in a new segment of shared memory.

    That too stacks into an `out` that is contiguous and has the first sample's dtype, whatever the others are like.
    """
    first = samples[0]
    if not is_dense_on_host(first):
        return stock(samples, **options)
    shape, nbytes = (len(samples), *first.shape), len(samples) * first.nbytes
    if nbytes <= SMALL:
        return torch.stack(samples, out=first.new_empty(shape))
    if (memory := current()) is None:
        return stock(samples, **options)
    storage = memory.allocate(nbytes)
    return torch.stack(samples, out=first.new_empty(shape) if storage is None else first.new(storage).resize_(shape))


def is_dense_on_host(tensor: torch.Tensor) -> bool:
    """Whether its values are just the bytes of its own storage, in host memory."""
    if not tensor.is_cpu or not is_dense(tensor):
        return False
    return type(tensor) is torch.Tensor or not _torch_compat.is_wrapper(tensor)
