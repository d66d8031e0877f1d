"""`PackedCollate`: a collate function whose batches leave the worker by our route, and not by torch's.

A DataLoader has no hook for how a batch travels, but it pickles whatever the collate function returns. So in a worker
ours returns a `Parcel`, which turns back into the batch when it is unpickled.
"""

import multiprocessing.context
from collections.abc import Callable
from typing import Any, SupportsIndex

from torch.utils.data import default_collate, default_convert, get_worker_info

from batchmove import _torch_compat
from batchmove._core.errors import UsageError, quoted, require_flag
from batchmove._mover import PLAIN
from batchmove._pickles import public
from batchmove._spawn import Portable
from batchmove._spawn.trial import child_can_load
from batchmove._workers import batch_memory, parcel
from batchmove._workers.failures import make_errors_sendable

Collate = Callable[[Any], Any]


class WorkerCollate(Portable):
    """Runs a collate function so that nothing which fails in the worker can leave the loop waiting.

    The tensors go by torch's own route. `PackedCollate` is this with a faster one.
    """

    def __init__(self, collate_fn: Collate | None) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise UsageError(f"collate_fn must be a function of the samples, not {quoted(collate_fn)}.")
        self.collate_fn, self.pin = collate_fn, False
        make_errors_sendable()

    def __call__(self, samples: Any) -> Any:
        call = _torch_compat.collate_call()
        # With `batch_size=None` we are given one sample, which may itself be a list.
        is_batched = isinstance(samples, list | tuple) if call is None else call.is_batched
        collate = self.collate_fn or (default_collate if is_batched else default_convert)
        stays_in_this_process = get_worker_info() is None or (call is not None and call.is_in_this_process)
        if stays_in_this_process:
            batch = collate(samples)
            return PLAIN.pin(batch) if self.pin else batch
        if (outer := batch_memory.current()) is not None:  # a PackedCollate further out will send this batch
            outer.pin |= self.pin
            return collate(samples)
        return self._make_parcel(collate, samples, goes_to_dataloader=call is not None)

    def _make_parcel(self, collate: Collate, samples: Any, goes_to_dataloader: bool) -> parcel.Parcel:
        return parcel.as_torch_sends_it(collate(samples), goes_to_dataloader)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """A new worker gets the function as it would from a DataLoader, if it can. Only a lambda or the like is copied.

        A copy of a function has its own globals, so it would not see what a `worker_init_fn` sets.
        """
        is_for_new_process = multiprocessing.context.get_spawning_popen() is not None
        if is_for_new_process and child_can_load(vars(self)):
            return object.__reduce_ex__(self, protocol)
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        make_errors_sendable()


@public
class PackedCollate(WorkerCollate):
    """A DataLoader `collate_fn` that gets each batch out of the worker for a fraction of the usual CPU time.

    Large tensors travel in a few blocks of shared memory, each of which is used again once nothing can read the batch
    in it. Small ones travel together. The loop receives the ordinary batch, and may keep it for as long as it likes.
    It must be the outermost `collate_fn`. A `DatasetLoader` does this by itself.

    Args:
        collate_fn: Makes the batch. By default, what the DataLoader would have used. It may be a lambda, however the
            workers are started.
        pin: Pin the batch, whatever its type.

    Raises:
        BatchMoveError: If `collate_fn` cannot be called. In the loop, if a batch cannot be pickled.
    """

    def __init__(self, collate_fn: Collate | None = None, *, pin: bool = False) -> None:
        super().__init__(collate_fn)
        self.pin = require_flag("pin", pin)

    def _make_parcel(self, collate: Collate, samples: Any, goes_to_dataloader: bool) -> parcel.Parcel:
        return parcel.packed(lambda: collate(samples), self.pin, goes_to_dataloader)


def without_packing(collate_fn: Collate) -> Collate:
    """The function that makes the batch, for trying it on samples. In a worker a `PackedCollate` gives a parcel."""
    return (collate_fn.collate_fn or default_collate) if isinstance(collate_fn, PackedCollate) else collate_fn
