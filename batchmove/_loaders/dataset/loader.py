"""`DatasetLoader`."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, UsageError, require_int
from batchmove._core.paths import type_name
from batchmove._epochs import plan
from batchmove._epochs.fingerprint import digest
from batchmove._epochs.plan import Rows
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Placement, Ranks
from batchmove._epochs.seeding import seed_fields
from batchmove._loaders import dataset_identity as identity
from batchmove._loaders.base import Loader
from batchmove._loaders.dataset import lengths as lengths_argument
from batchmove._loaders.dataset.epochs import DatasetEpochs
from batchmove._loaders.dataset.loading import Batches, Loading, RowLoader
from batchmove._loaders.planned import PlannedEngine
from batchmove._loaders.sources import datasets_with_epochs, length_of
from batchmove._pickles import public
from batchmove._torch_compat import WORKERS

_SIZE, _ROWS, _SAMPLES = "number of samples", "the rows that were selected", "the samples"
_FIXED = ("batch_size", "drop_last")
_OPTIONS = inspect.signature(DataLoader).parameters.keys() - {*_FIXED, "dataset", "shuffle", "sampler", "batch_sampler"}


@dataclasses.dataclass(eq=False, repr=False)
class _DatasetEngine(PlannedEngine):
    FORMAT = "DatasetLoader"

    batch_size: int | None
    max_tokens: int | None
    shuffle: bool
    lengths: Rows | None
    measure: Callable[[Any], Any] | None
    options: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._plan: DatasetEpochs | None = None
        self._data: dict[str, Any] = {}
        self._row_loader: RowLoader | None = None
        self._latest_epoch, self._is_late = -1, False

    @property
    def makes_new_batches(self) -> bool:
        return bool(self.dataloader().num_workers)

    def plan(self, refresh: bool = False) -> DatasetEpochs:
        if self._plan is not None and not refresh:
            return self._plan
        size, rows = len(self.source), {_ROWS: digest([identity.selection(self.source)])}
        if self._plan is not None and self._plan.size == size:
            self._data = self._data | rows
            return self._plan
        if self.measure is not None and (self.lengths is None or len(self.lengths) != size):
            self.lengths = lengths_argument.measured(self.source, self.measure)
        self._data = {_SIZE: size, _SAMPLES: digest([identity.some_samples(self.source)])} | rows
        self._data |= {f"the samples in .{name}": digest([rows]) for name, rows in identity.tables_in(self.source)}
        if self.lengths is not None:
            lengths_argument.check_count(len(self.lengths), size)
            lengths_argument.check_they_measure(self.lengths, self.source, self.max_tokens)
            self._data["the lengths"] = hashlib.blake2b(self.lengths.astype("<i8").data, digest_size=8).hexdigest()
        self.stop_workers()  # they hold the dataset as it was
        self._plan = DatasetEpochs(
            size,
            self.lengths,
            batch_size=self.batch_size,
            max_tokens=self.max_tokens,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
        )
        return self._plan

    def replace_source(self, source: Any) -> None:
        self.source, self._plan = source, None
        if self.measure is not None:
            self.lengths = None
        self.stop_workers()

    def data(self, for_ranks: bool = False) -> dict[str, Any]:
        self.plan()
        return self._data

    def settings(self) -> dict[str, Any]:
        names = ("batch_size", "max_tokens", "shuffle", "drop_last")
        has_lengths = self.lengths is not None or self.measure is not None
        return {name: getattr(self, name) for name in names} | {"has lengths": has_lengths}

    def identity(self, cursor: Cursor) -> dict[str, Any]:
        """In mid-epoch, the data is that for which the epoch was planned, although the dataset may have grown since."""
        state = super().identity(cursor) | {"generator": plan.generator_digest()}
        return state if cursor.finished or cursor.notes is None else state | {"data": dict(cursor.notes)}

    def adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        self.plan(refresh=True)
        is_between_epochs = cursor.finished or not (cursor.step or cursor.earlier)
        has_grown = state["data"][_SIZE] < self._data[_SIZE]
        if not is_between_epochs and state.get("generator", plan.generator_digest()) != plan.generator_digest():
            raise BatchMoveError(
                "cannot load this state: this NumPy draws other random numbers than the one that saved it, so the rest "
                "of the epoch would be in another order. Finish the epoch with that NumPy."
            )
        super().adopt({**state, "data": {}} if is_between_epochs and has_grown else state, cursor)

    def row_loader(self) -> RowLoader:
        if self._row_loader is None:
            self._row_loader = RowLoader(self.source, self.options)
        return self._row_loader

    def dataloader(self) -> DataLoader[Any]:
        return self.row_loader().dataloader

    def stop_workers(self) -> None:
        self._row_loader = None

    def batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        for dataset in datasets_with_epochs(self.source):
            dataset.set_epoch(cursor.epoch)
        share = self.plan(refresh=True).open(self.chosen_seed, cursor, ranks)
        cursor.notes = self._data
        self._is_late |= bool(cursor.step or cursor.earlier) or cursor.epoch > self._latest_epoch + 1
        self._latest_epoch = cursor.epoch
        check = functools.partial(lengths_argument.check_budget, max_tokens=self.max_tokens)
        return Loading(self.row_loader(), share, cursor, ranks.rank, self._is_late, check).batches()

    def go_on(self, batches: Iterator[Any], cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        assert isinstance(batches, Batches)
        return batches.loading.go_on()

    def describe_next(self, cursor: Cursor, ranks: Ranks) -> str:
        return self.plan().describe(self.chosen_seed, cursor.at(cursor.step + 1), ranks.rank)


@public
class DatasetLoader(Loader):
    """A DataLoader for any map-style dataset that is sharded, bucketed and resumable.

    Over all ranks every sample appears once an epoch, and every rank takes the same number of steps.

    Args:
        dataset: Anything with `len(dataset)` and `dataset[row]`.
        batch_size: The most rows in a batch, on each rank.
        max_tokens: The most that a batch's rows times its longest length may be. It needs `lengths`.
        lengths: One for each row, or a function of a sample. Rows of similar length are then batched together.
        shuffle: Give a new order each epoch.
        seed: With the epoch, it decides the order. `None` draws one from `generator`, or else from torch's.
        shard: `False` gives all the data to whichever rank iterates, for work on one rank.
        rank, world_size, process_group: By default, those of `torch.distributed` when iteration starts.
        drop_last: Give full batches only.
        **dataloader_options: For torch's DataLoader, such as `collate_fn`, `num_workers` and `pin_memory`.

    Raises:
        BatchMoveError: For a bad argument; and while iterating, if the ranks have other data or are out of step.

    >>> [[batch.tolist() for batch in DatasetLoader(range(5), 2, rank=rank, world_size=2)] for rank in (0, 1)]
    [[[0], [2, 3]], [[1], [4]]]
    """

    _engine: _DatasetEngine
    _ENGINE, _SOURCE = _DatasetEngine, "dataset"

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        lengths: Any = None,
        shuffle: bool = False,
        seed: int | None = None,
        shard: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        drop_last: bool = False,
        **dataloader_options: Any,
    ) -> None:
        _check_dataset(dataset)
        _check_options(dataloader_options)
        if batch_size is None and max_tokens is None:
            raise UsageError("DatasetLoader needs a batch_size, or max_tokens and lengths.")
        if max_tokens is not None and lengths is None:
            raise UsageError("max_tokens needs lengths: one for each row, or a function of a sample, such as len.")
        is_listed = lengths is not None and not callable(lengths)
        self.dataset = dataset
        self._engine = _DatasetEngine(
            dataset,
            Placement(rank, world_size, process_group),
            **seed_fields(seed, dataloader_options.get("generator")),
            shard=shard,
            drop_last=bool(drop_last),
            batch_size=None if batch_size is None else require_int("batch_size", batch_size, 1),
            max_tokens=None if max_tokens is None else require_int("max_tokens", max_tokens, 1),
            shuffle=bool(shuffle),
            lengths=lengths_argument.checked(lengths, len(dataset)) if is_listed else None,
            measure=None if is_listed else lengths,
            options=dataloader_options,
        )
        try:
            self._engine.dataloader()
        except (TypeError, ValueError) as error:
            raise UsageError(f"torch's DataLoader refuses these options: {error}") from error

    def __len__(self) -> int:
        """The number of batches that this rank gets, which is the same in every epoch."""
        return self._engine.length()

    def rows(self) -> list[list[int]]:
        """For each of this rank's steps in the current epoch, its dataset rows."""
        return self._engine.rows()

    def __getattr__(self, name: str) -> Any:
        """The options read as those of a DataLoader do."""
        if name == WORKERS:
            return None
        if name == "generator":
            return self._engine.options.get(name)
        if name in _FIXED or name in _OPTIONS:
            return getattr(self._engine if name in _FIXED else self._engine.dataloader(), name)
        raise AttributeError(f"a DatasetLoader has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if "_engine" not in vars(self) or not (name in _FIXED or name in _OPTIONS or name == WORKERS):
            super().__setattr__(name, value)
            return
        if name in _FIXED and value != getattr(self._engine, name):
            raise UsageError(f"the {name} of a DatasetLoader cannot be changed. Make a new one.")
        if name in _OPTIONS:
            _check_options({name: value})
            self._engine.options = self._engine.options | {name: value}
        self._engine.stop_workers()


def _check_dataset(dataset: Any) -> None:
    has_rows = object_state.definer(type(dataset), "__getitem__") is not None
    if isinstance(dataset, IterableDataset) or not has_rows or length_of(dataset) is None:
        raise UsageError(
            f"DatasetLoader needs len(dataset) and dataset[row], which a {type_name(dataset)} does not give. "
            "For a stream or a DataLoader, use IterableLoader."
        )
    if isinstance(dataset, Mapping) and len(dataset) and 0 not in dataset:
        raise UsageError(
            f"this {type_name(dataset)} has keys of type {type_name(next(iter(dataset)))}, not rows. "
            "If they name splits, pass one split."
        )


def _check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in ("sampler", "batch_sampler"):
            raise UsageError(
                f"DatasetLoader plans its own batches, so it takes no {name}. Use shuffle, lengths and max_tokens; "
                "or keep your DataLoader, and wrap it in IterableLoader."
            )
        if name not in _OPTIONS:
            raise UsageError(
                f"there is no option {name!r}. Those for the DataLoader are {', '.join(sorted(_OPTIONS))}."
            )
    if not isinstance(options.get("generator"), torch.Generator | None):
        raise UsageError(f"generator must be a torch.Generator, not a {type_name(options['generator'])}.")
    if not options.get("in_order", True):
        raise UsageError("with in_order=False, a loader cannot tell which samples have been used. Leave it out.")
