"""`Fetcher`: load the samples of one batch, in a worker or in this process.

A DataLoader asks its dataset for a list of rows, and knows nothing else. So it cannot tell a persistent worker the
epoch, seed a batch, say which row raised, or go on without that row. Ours is given a `Fetcher` in place of the user's
dataset, and a `Task` in place of the list where there is more to say.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import Subset, get_worker_info

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.integration import library_of
from batchmove._core.paths import escape, type_name
from batchmove._epochs.seeding import seed_host
from batchmove._loaders.dataset import tables
from batchmove._loaders.dataset.epoch_teller import EpochTeller, NewEpoch
from batchmove._torch_compat import show_as_workers_dataset


class Task(NamedTuple):
    rows: list[int]
    epochs: list[NewEpoch] | None
    """For a dataset with `set_epoch`: the last few that it was told. A persistent worker's copy hears nothing else."""
    seed: int | None
    """For the global generators."""
    spares: list[int] | None
    """If bad samples are to be skipped: rows from all over the epoch, of which one can serve as a filler."""


class Skipping(NamedTuple):
    """What became of a batch in which some samples raised."""

    rows: list[int]
    """Those that it holds."""
    errors: dict[int, str]
    is_filler: bool


class Reported(NamedTuple):
    """Samples, or the batch that was made of them. It passes through torch's pinning as any named tuple does."""

    content: Any
    skipping: Skipping | None


class Fetcher:
    def __init__(self, dataset: Any, teller: EpochTeller, *, collates_by_default: bool) -> None:
        self.dataset, self._teller = dataset, teller
        self._takes_whole_batches = collates_by_default and tables.is_table(dataset)
        self._loads_together = loads_together(dataset)

    def __getitems__(self, task: Task | list[int]) -> Any:
        if not isinstance(task, Task):
            return self._load(task)
        if task.epochs is not None:
            self._teller.catch_up(self.dataset, task.epochs)
            if get_worker_info() is None:  # here, other loaders can reach the dataset
                self._teller.remind(self.dataset)
        if task.seed is not None:
            seed_host(task.seed)
        return self._load(task.rows) if task.spares is None else self._load_the_good(task.rows, task.spares)

    def _load(self, rows: list[int]) -> Any:
        dataset = self.dataset
        if self._takes_whole_batches and (batch := tables.whole_batch(dataset, rows)) is not None:
            return batch
        rows_left = iter(rows)
        try:
            return dataset.__getitems__(rows) if self._loads_together else [dataset[each] for each in rows_left]
        except Exception as error:
            if self._loads_together:
                row = next((each for each in rows if not self._is_good(each)), None)
            else:
                row = rows[-1 - len(list(rows_left))]
            if row is not None:
                error.add_note(f"batchmove: raised by the dataset's row {row}.")
            raise

    def _load_one(self, row: int) -> Any:
        """A list of that one sample, unless the dataset's `__getitems__` makes whole batches."""
        return self.dataset.__getitems__([row]) if self._loads_together else [self.dataset[row]]

    def _is_good(self, row: int) -> bool:
        try:
            self._load_one(row)
        except Exception:
            return False
        return True

    def _load_the_good(self, rows: list[int], spares: list[int]) -> Reported:
        if self._takes_whole_batches and (batch := tables.whole_batch(self.dataset, rows)) is not None:
            return Reported(batch, None)
        if self._loads_together:
            try:
                return Reported(self.dataset.__getitems__(rows), None)
            except Exception:
                pass  # it does not say which row is bad
        good, parts, errors = self._try_each(rows, enough=len(rows))
        is_filler = not good
        is_mostly_bad = 4 * len(good) <= len(rows)
        if is_mostly_bad:
            spare_rows, spare_parts = self._good_spares(spares)
            if is_filler:
                good, parts = spare_rows[:1], spare_parts[:1]
        samples = self._load(good) if self._loads_together else list(itertools.chain.from_iterable(parts))
        texts = {row: _in_words(error) for row, error in errors.items()}
        errors.clear()  # their tracebacks hold this frame
        return Reported(samples, Skipping(good, texts, is_filler) if texts else None)

    def _try_each(self, rows: list[int], enough: int) -> tuple[list[int], list[Any], dict[int, Exception]]:
        """The rows that load, what each gave, and the errors of the others."""
        good, parts, errors = [], [], {}
        for row in rows:
            try:
                parts.append(self._load_one(row))
                good.append(row)
            except MemoryError:  # the sample is not at fault
                raise
            except Exception as error:
                errors[row] = error
            if len(good) == enough:
                break
        return good, parts, errors

    def _good_spares(self, spares: list[int]) -> tuple[list[int], list[Any]]:
        """A batch that is mostly bad may lie in one damaged folder. The spares show if the whole dataset is so."""
        enough = len(spares) // 10 + 1
        good, parts, errors = self._try_each(spares, enough)
        if len(good) < enough:
            row, error = next(iter(errors.items()))
            raise BatchMoveError(
                f'on_error="skip" is for a few bad samples, but {len(spares) - len(good)} of {len(spares)} rows from '
                f"all over the dataset raised. Mend the cause, which for row {row} is {_in_words(error)}"
            ) from error
        errors.clear()
        return good, parts


def loads_together(dataset: Any) -> bool:
    # The `__getattr__` of torchtext's Dataset answers to any name, with something that cannot be called.
    return callable(getattr(_behind_subsets(dataset), "__getitems__", None))


def has_users_getitems(dataset: Any) -> bool:
    """Those of Hugging Face's datasets and of a TensorDict are known to keep the order of the rows."""
    owner = object_state.definer(type(_behind_subsets(dataset)), "__getitems__") or object
    return loads_together(dataset) and library_of(owner) not in ("datasets", "tensordict")


def _behind_subsets(dataset: Any) -> Any:
    """A `Subset` always has `__getitems__`. If that only loops, we loop ourselves, and so see which row raises."""
    while type(dataset) is Subset and "__getitems__" not in vars(dataset):
        dataset = dataset.dataset
    return dataset


def _in_words(error: Exception) -> str:
    return f"{type_name(error)}: {escape(str(error)):.300}"


def collate_reported(collate_fn: Callable[[Any], Any], samples: Reported) -> Reported:
    return Reported(collate_fn(samples.content), samples.skipping)


def start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Users' code finds its dataset in `get_worker_info()`, to open files in each worker for example."""
    worker: Any = get_worker_info()
    show_as_workers_dataset(worker.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
