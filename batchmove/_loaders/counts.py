"""How many samples a loader put into one of its batches.

A batch often cannot say: a tensor of `(50, 8)` may hold 50 samples, or 8 sequences of 50 tokens. Its loader
knows. Our loaders have a plan, a usual DataLoader's counts follow from its `batch_size`, and for any other DataLoader
we note how many samples went into the collate function.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from batchmove._core import object_state
from batchmove._torch_compat import BATCHES_GIVEN, LOAD_NEXT_BATCH, MAKE_ITERATOR

_BATCHES_KEPT = 4096
"""A count is asked for soon after its batch is drawn. An endless stream must not pile them up."""
_PASSES_KEPT = 8
_EXACT_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)
"""These give as many rows as their length says."""


def count_in_epoch(loader: Any, index: int) -> int | None:
    """The samples in the batch numbered `index` in a DataLoader's epoch, or `None` if that is not known."""
    if (tally := _tally_of(loader)) is not None:
        return tally.count(index)
    sampler = _even_batch_sampler(loader)
    if sampler is None:
        return None
    left: int = len(sampler.sampler) - index * sampler.batch_size
    return min(left, sampler.batch_size) if left > 0 else None


def count_in_pass(loader: Any, index: int) -> int | None:
    """As `count_in_epoch`, but numbered from where the iteration began. A StatefulDataLoader may have resumed."""
    tally = _tally_of(loader)
    return count_in_epoch(loader, index + (0 if tally is None else tally.resumed_at))


def _is_torchs(obj: object, *methods: str) -> bool:
    """Whether these methods are torch's or torchdata's. A user's own may regroup or repeat the batches."""
    definers = (object_state.definer(type(obj), method) for method in methods)
    return all(cls is not None and cls.__module__.partition(".")[0] in ("torch", "torchdata") for cls in definers)


def _even_batch_sampler(loader: Any) -> Any:
    """The sampler of a DataLoader that is known to give full batches, and then one with the rest."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return None
    # With `batch_size=None`, a BatchSampler may be the sampler, and the dataset then gets whole lists of rows.
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    is_in_order = loader.in_order or not loader.num_workers
    if type(sampler) is not BatchSampler or not is_in_order:
        return None
    return sampler if type(sampler.sampler) in _EXACT_SAMPLERS else None


def start_tally(loader: Any) -> bool:
    """Note the counts of a DataLoader's batches from now on, if there is no other way to know them.

    Returns:
        Whether it has started, so that `stop_tally` is due.
    """
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None or MAKE_ITERATOR in vars(loader):
        return False
    if _even_batch_sampler(loader) is not None or not _is_torchs(loader, "__iter__", MAKE_ITERATOR):
        return False
    setattr(loader, MAKE_ITERATOR, _Tally(loader))
    return True


def stop_tally(loader: DataLoader[Any]) -> None:
    delattr(loader, MAKE_ITERATOR)


def _tally_of(loader: Any) -> "_Tally | None":
    tally = vars(loader).get(MAKE_ITERATOR) if isinstance(loader, DataLoader) else None
    return tally if isinstance(tally, _Tally) else None


def _collate_and_count(collate_fn: Callable[[Any], Any], samples: Any) -> tuple[Any, int | None]:
    """This may run in a worker. A dataset's `__getitems__` may have returned a whole batch in place of samples."""
    count = len(samples) if type(samples) is list else None
    return collate_fn(samples), count


class _Tally:
    """Stands in for the method by which a DataLoader makes an iterator, whose batches then travel with their counts.

    It holds the loader and its iterators weakly, since a reference cycle would keep their workers running.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = weakref.ref(loader)
        self._passes: list[_Pass] = []

    def __call__(self) -> Iterator[Any]:
        loader = self._loader()
        assert loader is not None
        users, loader.collate_fn = loader.collate_fn, functools.partial(_collate_and_count, loader.collate_fn)
        try:
            iterator: Iterator[Any] = getattr(type(loader), MAKE_ITERATOR)(loader)
        finally:
            loader.collate_fn = users
        self._passes = [_Pass(iterator), *self._likeliest_passes()[:_PASSES_KEPT]]
        return iterator

    def _likeliest_passes(self) -> Sequence["_Pass"]:
        """The newest comes first, unless it has been dropped, as after a hook's look at the first batch."""
        return sorted(self._passes, key=lambda each: each.iterator() is None)

    def count(self, index: int) -> int | None:
        return next((each.counts[index] for each in self._likeliest_passes() if index in each.counts), None)

    @property
    def resumed_at(self) -> int:
        return next((each.resumed_at for each in self._likeliest_passes() if each.counts), 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader gets the real method."""
        loader = self._loader()
        return functools.partial, (getattr(type(loader), MAKE_ITERATOR), loader)


class _Pass:
    """Takes the counts off one iterator's batches. With persistent workers, that iterator serves every epoch."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = weakref.ref(iterator)
        self.counts: dict[int, int | None] = {}
        self.resumed_at: int = getattr(iterator, BATCHES_GIVEN)
        setattr(iterator, LOAD_NEXT_BATCH, self._load_next_batch)

    def _load_next_batch(self) -> Any:
        iterator = self.iterator()
        batch, count = getattr(type(iterator), LOAD_NEXT_BATCH)(iterator)
        index = getattr(iterator, BATCHES_GIVEN)
        self.counts[index] = count
        self.counts.pop(index - _BATCHES_KEPT, None)
        self.resumed_at = min(self.resumed_at, index)
        return batch
