"""Have torch's DataLoader load the rows that were planned for one pass.

The DataLoader is kept from epoch to epoch, for its persistent workers. Its batch sampler runs in the main process, so
it follows each new plan. Two things that a DataLoader does not do are added here: workers learn the epoch, and
augmentation after a resume does not repeat the draws with which the script began the first time.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, get_worker_info

from batchmove._core.errors import BatchMoveError
from batchmove._epochs import plan
from batchmove._epochs.plan import Rows
from batchmove._epochs.positions import Cursor
from batchmove._epochs.seeding import OwnRandomness, draw_seed, seeded
from batchmove._loaders.base import END
from batchmove._loaders.dataset.default_collate import chosen_collate
from batchmove._loaders.sources import datasets_with_epochs
from batchmove._torch_compat import batches_received

_TRIAL = 64
"""A dataset that has drawn no random number in so many batches is spared the cost of generators of its own."""


class _RowsInEpoch(list[int]):
    """Rows that tell a persistent worker the epoch as they arrive. Its copy of the dataset hears nothing else."""

    epoch = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (list(self), self.epoch)


_workers_epoch: int | None = None  # set only in a worker


def _arrive(rows: list[int], epoch: int) -> list[int]:
    global _workers_epoch
    if (worker := get_worker_info()) is not None and epoch != _workers_epoch:
        _workers_epoch = epoch
        for dataset in datasets_with_epochs(worker.dataset):
            dataset.set_epoch(epoch)
    return rows


class _BatchSampler:
    def __init__(self) -> None:
        self.batches: list[Rows] = []
        self.epoch_to_send: int | None = None

    def __iter__(self) -> Iterator[list[int]]:
        if self.epoch_to_send is None:
            return map(np.ndarray.tolist, self.batches)
        return map(self._with_epoch, self.batches)

    def _with_epoch(self, rows: Rows) -> list[int]:
        sent = _RowsInEpoch(rows.tolist())
        sent.epoch = self.epoch_to_send or 0
        return sent

    def __len__(self) -> int:
        return len(self.batches)


class RowLoader:
    """A DataLoader with the user's options, for any batches of rows."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        if not callable(getattr(dataset, "__getitems__", None) or len):
            dataset = Subset(dataset, range(len(dataset)))  # its `__getattr__` answers to any name
        self._sampler, self._seeds = _BatchSampler(), torch.Generator()
        self._generator: torch.Generator | None = options.get("generator")
        ours = {"collate_fn": chosen_collate(options.get("collate_fn")), "generator": self._seeds}
        self.dataloader = DataLoader(dataset, batch_sampler=self._sampler, **options | ours)
        self.serves: Cursor | None = None
        """Persistent workers serve one pass at a time."""

    def start(self, share: list[Rows], cursor: Cursor, rank: int) -> tuple[Iterator[Any], int]:
        """An iterator from the cursor on, and a seed that differs with each place in each epoch on each rank."""
        self._sampler.batches, self.serves = share[cursor.step :], cursor
        must_tell_workers = self.dataloader.persistent_workers and datasets_with_epochs(self.dataloader.dataset)
        self._sampler.epoch_to_send = cursor.epoch if must_tell_workers else None
        place = cursor.epoch, len(cursor.earlier), cursor.step, rank
        seed = plan.derived_seed(draw_seed(self._generator), *place)
        self._seeds.manual_seed(seed)  # the workers' seeds come from it
        return iter(self.dataloader if self._sampler.batches else ()), seed


class Loading:
    """One pass. It goes on from the same workers after an error.

    Args:
        is_late: Whether the program did not load the epochs before this place, as after a resume. Its generators may
            then be as they were in the first epoch, so without workers the dataset gets generators of its own.
        check_first: It is shown the first batch and its number of rows.
    """

    def __init__(
        self,
        loader: RowLoader,
        share: list[Rows],
        cursor: Cursor,
        rank: int,
        is_late: bool,
        check_first: Callable[[Any, int], None],
    ) -> None:
        self._loader, self._share, self._cursor, self._rank = loader, share, cursor, rank
        self._check_first = check_first
        seed = self._start()
        self._randomness: OwnRandomness | None = seeded(seed) if is_late and not loader.dataloader.num_workers else None

    def _start(self) -> int:
        self._iterator, seed = self._loader.start(self._share, self._cursor, self._rank)
        self._first_step = self._cursor.step
        return seed

    def batches(self) -> "Batches":
        batches = Batches.from_iterable(self._stages())
        assert isinstance(batches, Batches)
        batches.loading = self
        return batches

    def _stages(self) -> Iterator[Iterator[Any]]:
        """Where it can, the loop draws straight from torch's iterator, with no function of ours between."""
        yield map(self._first, self._share[self._cursor.step : self._cursor.step + 1])
        if self._randomness is not None:
            yield map(self._load, self._share[self._cursor.step : self._cursor.step + _TRIAL])
            self._randomness = self._randomness if self._randomness.was_drawn_from() else None
        is_direct = self._randomness is None and not self._loader.dataloader.persistent_workers
        yield self._iterator if is_direct else map(self._load, self._share[self._cursor.step :])
        if self._cursor.step < len(self._share):
            raise _stopped_early()

    def _first(self, rows: Rows) -> Any:
        batch = self._load(rows)
        self._check_first(batch, len(rows))
        return batch

    def _load(self, rows: Rows) -> Any:
        if self._loader.serves is not self._cursor and self._loader.dataloader.persistent_workers:
            self._start()  # a peek has taken the workers
        with self._randomness or contextlib.nullcontext():
            batch = next(self._iterator, END)
        if batch is END:
            raise _stopped_early()
        return batch

    def go_on(self) -> "Batches":
        """Skip the batch that raised, unless it is still to come, as after a time-out."""
        received = batches_received(self._iterator)
        if received is None or self._first_step + received > self._cursor.step:
            self._cursor.skip()
        return self.batches()


class Batches(itertools.chain[Any]):
    loading: Loading


def _stopped_early() -> BatchMoveError:
    return BatchMoveError(
        "the dataset or the collate_fn raised StopIteration, which would end the epoch early. Look for a call of "
        "next() on an iterator that is used up."
    )
