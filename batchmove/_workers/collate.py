"""`PackedCollate`: a batch leaves the DataLoader worker in one piece."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert, get_worker_info

from batchmove import _torch_compat
from batchmove._core.errors import UsageError, quoted
from batchmove._move import packing
from batchmove._mover import PLAIN
from batchmove._pickles import public
from batchmove._spawn import Portable
from batchmove._workers.parcel import SMALL, Parcel


@public
class PackedCollate(Portable):
    """A DataLoader `collate_fn` that sends each batch out of the worker in one piece.

    The loop receives the ordinary batch. It must be the outermost `collate_fn`.

    Args:
        collate_fn: Makes the batch. By default, what the DataLoader would have used.
        pin: Pin the batch, whatever its type.
    """

    def __init__(self, collate_fn: Callable[[Any], Any] | None = None, *, pin: bool = False) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise UsageError(f"collate_fn must be a function of the samples, not {quoted(collate_fn)}.")
        self.collate_fn, self.pin = collate_fn, pin

    def __call__(self, samples: Any) -> Any:
        fetcher, worker = _torch_compat.calling_fetcher(), get_worker_info()
        # With `batch_size=None` we are given one sample, which may itself be a list.
        is_batched = isinstance(samples, list | tuple) if fetcher is None else fetcher.auto_collation
        collate = self.collate_fn or (default_collate if is_batched else default_convert)
        # A dataset may run a DataLoader of its own in the worker, whose batches do not leave it.
        if worker is None or (fetcher is not None and not _torch_compat.is_workers_own(fetcher.dataset)):
            batch = collate(samples)
            return PLAIN.pin(batch) if self.pin else batch
        with _stacking_small_tensors_privately():
            batch = collate(samples)
        return Parcel(batch, self.pin)


@contextlib.contextmanager
def _stacking_small_tensors_privately() -> Iterator[None]:
    """In a worker, `default_collate` stacks into a new shared-memory segment, which is most of the cost."""
    stock = _torch_compat.COLLATE_FUNCTIONS[torch.Tensor]

    def stack(samples: Any, **kwargs: Any) -> Any:
        first = samples[0]
        small = packing.is_packable(first) and first.nbytes * len(samples) <= SMALL
        return torch.stack(samples) if small else stock(samples, **kwargs)

    if stock.__module__.startswith("torch."):
        _torch_compat.COLLATE_FUNCTIONS[torch.Tensor] = stack
    try:
        yield
    finally:
        _torch_compat.COLLATE_FUNCTIONS[torch.Tensor] = stock
