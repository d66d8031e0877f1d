"""Have torch's DataLoader load the rows that were planned for one pass.

The DataLoader is kept from epoch to epoch, for its persistent workers. Its batch sampler runs in the main process, so
it follows each new plan. What is added here is the main process's side of `fetching.py`: each batch's task is made,
skipped samples are noted, and augmentation after a resume does not repeat the draws with which the script first began.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from batchmove._core.errors import BatchMoveError, warn
from batchmove._epochs import plan
from batchmove._epochs.plan import Rows
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._epochs.seeding import OwnRandomness, draw_seed, host_generators_kept, seeded
from batchmove._loaders.base import END
from batchmove._loaders.dataset.default_collate import dataloaders_collate, is_default
from batchmove._loaders.dataset.epoch_teller import EpochTeller, NewEpoch
from batchmove._loaders.dataset.fetching import Fetcher, Skipping, Task, start_worker
from batchmove._loaders.dataset.pinning import ToPin
from batchmove._loaders.sources import datasets_with_epochs
from batchmove._torch_compat import batches_received

_SEEDING, _SPARING = 19, 20
"""Random streams."""
_SPARES, _MOST_WARNINGS = 64, 10
_TRIAL = 64
"""A dataset that has drawn no random number in so many batches is spared the cost of generators of its own."""


class Assignment(NamedTuple):
    """What one rank is to load in one pass."""

    share: list[Rows]
    cursor: Cursor
    ranks: Ranks
    seed: int | None
    """The loader's, if each batch is to be seeded."""
    spares: list[int] | None
    """As in a `Task`."""

    def task(self, epochs: list[NewEpoch] | None, step: int) -> Task:
        seed, spares = self.seed, self.spares
        number = step * self.ranks.world_size + self.ranks.rank  # among all ranks' batches
        if seed is not None:
            seed = plan.derived_seed(seed, self.cursor.epoch, _SEEDING, len(self.cursor.earlier), number)
        if spares:  # so that not every filler is the same sample
            first = number % len(spares)
            spares = spares[first:] + spares[:first]
        return Task(self.share[step].tolist(), epochs, seed, spares)


def choose_spares(rows: Rows, seed: int, epoch: int) -> list[int]:
    return plan.generator(seed, epoch, _SPARING).choice(rows, min(_SPARES, len(rows)), replace=False).tolist()  # type: ignore[no-any-return]


class _Tasks:
    """The DataLoader's batch sampler."""

    def __init__(self) -> None:
        self.work: Assignment | None = None
        self.epochs: list[NewEpoch] | None = None

    def __iter__(self) -> Iterator[Task | list[int]]:
        work = self.work
        assert work is not None
        if self.epochs is None and work.seed is None and work.spares is None:
            return map(np.ndarray.tolist, work.share[work.cursor.step :])
        return map(functools.partial(work.task, self.epochs), range(work.cursor.step, len(work.share)))


class RowLoader:
    """A DataLoader with the user's options, for any batches of rows."""

    def __init__(self, dataset: Any, teller: EpochTeller, options: dict[str, Any], *, pack: bool, skips: bool) -> None:
        self._dataset, self._tasks, self._seeds = dataset, _Tasks(), torch.Generator()
        self._teller = teller
        self.found_in_order: int | None = None
        """A hash of the steps whose rows `collect` has last found to keep their order."""
        self._generator: torch.Generator | None = options.get("generator")
        has_workers = bool(options.get("num_workers"))
        self.pins = bool(options.get("pin_memory")) and torch.accelerator.is_available()
        collate_fn = dataloaders_collate(
            options.get("collate_fn"), has_workers=has_workers, pack=pack, reports=skips, pins=self.pins
        )
        ours = {
            "batch_sampler": self._tasks,
            "collate_fn": collate_fn,
            "worker_init_fn": functools.partial(start_worker, options.get("worker_init_fn")),
            "generator": self._seeds,
        }
        fetcher = Fetcher(dataset, teller, collates_by_default=is_default(options.get("collate_fn")))
        self.dataloader: DataLoader[Any] = DataLoader(fetcher, **options | ours)  # type: ignore[arg-type]

    def is_serving(self, work: Assignment) -> bool:
        """Persistent workers serve one pass at a time."""
        return self._tasks.work is work

    def start(self, work: Assignment) -> tuple[Iterator[Any], int]:
        """An iterator from the cursor on, and a seed that differs with each place in each epoch on each rank."""
        self._tasks.work, cursor = work, work.cursor
        self._tasks.epochs = self._teller.recent if datasets_with_epochs(self._dataset) else None
        place = cursor.epoch, len(cursor.earlier), cursor.step, work.ranks.rank
        seed = plan.derived_seed(draw_seed(self._generator) if work.seed is None else work.seed, *place)
        self._seeds.manual_seed(seed)  # the workers' seeds come from it
        return iter(self.dataloader if cursor.step < len(work.share) else ()), seed


class SkippedRows:
    """Warns of the first few rows that one loader skips, once each."""

    def __init__(self) -> None:
        self._warned_of: set[int] = set()

    def warn_of(self, skipping: Skipping) -> None:
        for row, error in skipping.errors.items():
            if row in self._warned_of or len(self._warned_of) == _MOST_WARNINGS:
                continue
            self._warned_of.add(row)
            is_last = len(self._warned_of) == _MOST_WARNINGS
            ending = "\nThis is the last such warning. loader.rows() tells which rows were loaded." if is_last else ""
            warn(f"skipped the dataset's row {row}, which raised {error}{ending}")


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
        work: Assignment,
        skipped: SkippedRows,
        is_late: bool,
        check_first: Callable[[Any, int], None],
    ) -> None:
        self._loader, self._work, self._skipped, self._check_first = loader, work, skipped, check_first
        self._share, self._cursor = work.share, work.cursor
        seed = self._start()
        is_here = not loader.dataloader.num_workers
        self._seeds_here = is_here and work.seed is not None
        self._randomness: OwnRandomness | None = seeded(seed) if is_here and is_late and work.seed is None else None

    def _start(self) -> int:
        self._iterator, seed = self._loader.start(self._work)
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
        is_plain = self._randomness is None and not self._seeds_here and self._work.spares is None
        is_direct = is_plain and not (self._loader.dataloader.persistent_workers or self._loader.pins)
        yield self._iterator if is_direct else map(self._load, self._share[self._cursor.step :])
        if self._cursor.step < len(self._share):
            raise _stopped_early()

    def _first(self, rows: Rows) -> Any:
        batch = self._load(rows)
        self._check_first(batch, len(self._cursor.loaded.get(self._cursor.step, rows)))
        return batch

    def _load(self, rows: Rows) -> Any:
        if self._loader.dataloader.persistent_workers and not self._loader.is_serving(self._work):
            self._start()  # a peek has taken the workers
        with host_generators_kept() if self._seeds_here else self._randomness or contextlib.nullcontext():
            batch = next(self._iterator, END)
        if batch is END:
            raise _stopped_early()
        if type(batch) is ToPin:  # torch does not pin for every accelerator
            batch = batch.batch
        if self._work.spares is None:
            return batch
        if batch.skipping is not None:
            self._note(batch.skipping)
        return batch.content

    def _note(self, skipping: Skipping) -> None:
        self._cursor.loaded[self._cursor.step] = skipping.rows
        if skipping.is_filler:
            self._cursor.fillers.add(self._cursor.step)
        self._skipped.warn_of(skipping)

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
