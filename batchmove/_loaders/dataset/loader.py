"""`DatasetLoader`."""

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
from batchmove._epochs.seeding import LoaderSeed
from batchmove._epochs.tracker import Tracker
from batchmove._loaders import dataset_identity as identity
from batchmove._loaders.dataset import lengths as lengths_argument
from batchmove._loaders.dataset.epochs import DatasetEpochs
from batchmove._loaders.dataset.loading import Batches, Loading, RowLoader
from batchmove._loaders.planned import PLANNED_PARTS, PlannedLoader
from batchmove._loaders.sources import datasets_with_epochs, length_of
from batchmove._pickles import public
from batchmove._torch_compat import WORKERS

_SIZE, _ROWS, _SAMPLES = "number of samples", "the rows that were selected", "the samples"
_FIXED = ("batch_size", "drop_last")
_OPTIONS = inspect.signature(DataLoader).parameters.keys() - {*_FIXED, "dataset", "shuffle", "sampler", "batch_sampler"}


@public
class DatasetLoader(PlannedLoader):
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

    _FORMAT, _SOURCE = "DatasetLoader", "dataset"
    _NOT_PICKLED = (*PLANNED_PARTS, "_epochs", "_digests", "_made_loader", "_latest_epoch", "_is_late")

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
        self._shard, self._drop_last, self._shuffle = shard, bool(drop_last), bool(shuffle)
        self._batch_size = None if batch_size is None else require_int("batch_size", batch_size, 1)
        self._max_tokens = None if max_tokens is None else require_int("max_tokens", max_tokens, 1)
        self._lengths: Rows | None = lengths_argument.checked(lengths, len(dataset)) if is_listed else None
        self._measure: Callable[[Any], Any] | None = None if is_listed else lengths
        self._options = dataloader_options
        own_seed = LoaderSeed.from_argument(seed, dataloader_options.get("generator"))
        self._set_up(Tracker(Placement(rank, world_size, process_group), own_seed))
        try:
            self._dataloader()
        except (TypeError, ValueError) as error:
            raise UsageError(f"torch's DataLoader refuses these options: {error}") from error

    def _set_up(self, tracker: Tracker) -> None:
        super()._set_up(tracker)
        self._epochs: DatasetEpochs | None = None
        self._digests: dict[str, Any] = {}
        self._made_loader: RowLoader | None = None
        self._latest_epoch, self._is_late = -1, False

    def __getattr__(self, name: str) -> Any:
        """The options read as those of a DataLoader do."""
        if name == WORKERS:
            return None
        if name == "generator":
            return self._options.get(name)
        if name in _FIXED or name in _OPTIONS:
            return getattr(self, f"_{name}") if name in _FIXED else getattr(self._dataloader(), name)
        raise AttributeError(f"a DatasetLoader has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if "_tracker" not in vars(self) or not (name in _FIXED or name in _OPTIONS or name == WORKERS):
            super().__setattr__(name, value)
            return
        if name in _FIXED and value != getattr(self, name):
            raise UsageError(f"the {name} of a DatasetLoader cannot be changed. Make a new one.")
        if name in _OPTIONS:
            _check_options({name: value})
            self._options = self._options | {name: value}
        self._stop_workers()

    def _makes_new_batches(self) -> bool:
        return bool(self._dataloader().num_workers)

    def _plan(self, refresh: bool = False) -> DatasetEpochs:
        if self._epochs is not None and not refresh:
            return self._epochs
        size, rows = len(self.dataset), {_ROWS: digest([identity.selection(self.dataset)])}
        if self._epochs is not None and self._epochs.size == size:
            self._digests = self._digests | rows
            return self._epochs
        if self._measure is not None and (self._lengths is None or len(self._lengths) != size):
            self._lengths = lengths_argument.measured(self.dataset, self._measure)
        self._digests = {_SIZE: size, _SAMPLES: digest([identity.some_samples(self.dataset)])} | rows
        self._digests |= {f"the samples in .{name}": digest([rows]) for name, rows in identity.tables_in(self.dataset)}
        if self._lengths is not None:
            lengths_argument.check_count(len(self._lengths), size)
            lengths_argument.check_they_measure(self._lengths, self.dataset, self._max_tokens)
            self._digests["the lengths"] = hashlib.blake2b(self._lengths.astype("<i8").data, digest_size=8).hexdigest()
        self._stop_workers()  # they hold the dataset as it was
        self._epochs = DatasetEpochs(
            size,
            self._lengths,
            batch_size=self._batch_size,
            max_tokens=self._max_tokens,
            shuffle=self._shuffle,
            drop_last=self._drop_last,
        )
        return self._epochs

    def _forget_source(self) -> None:
        self._epochs = None
        if self._measure is not None:
            self._lengths = None
        self._stop_workers()

    def _data(self, for_ranks: bool = False) -> dict[str, Any]:
        self._plan()
        return self._digests

    def _settings(self) -> dict[str, Any]:
        names = ("batch_size", "max_tokens", "shuffle", "drop_last")
        has_lengths = self._lengths is not None or self._measure is not None
        return {name: getattr(self, f"_{name}") for name in names} | {"has lengths": has_lengths}

    def _identity(self, cursor: Cursor) -> dict[str, Any]:
        """In mid-epoch, the data is that for which the epoch was planned, although the dataset may have grown since."""
        state = super()._identity(cursor) | {"generator": plan.generator_digest()}
        return state if cursor.finished or cursor.notes is None else state | {"data": dict(cursor.notes)}

    def _adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        self._plan(refresh=True)
        is_between_epochs = not cursor.is_in_mid_epoch
        has_grown = state["data"][_SIZE] < self._digests[_SIZE]
        if not is_between_epochs and state.get("generator", plan.generator_digest()) != plan.generator_digest():
            raise BatchMoveError(
                "cannot load this state: this NumPy draws other random numbers than the one that saved it, so the rest "
                "of the epoch would be in another order. Finish the epoch with that NumPy."
            )
        super()._adopt({**state, "data": {}} if is_between_epochs and has_grown else state, cursor)

    def _row_loader(self) -> RowLoader:
        if self._made_loader is None:
            self._made_loader = RowLoader(self.dataset, self._options)
        return self._made_loader

    def _dataloader(self) -> DataLoader[Any]:
        return self._row_loader().dataloader

    def _stop_workers(self) -> None:
        self._made_loader = None

    def _batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        for dataset in datasets_with_epochs(self.dataset):
            dataset.set_epoch(cursor.epoch)
        share = self._plan(refresh=True).open(self._tracker.chosen_seed, cursor, ranks)
        cursor.notes = self._digests
        self._is_late |= bool(cursor.step or cursor.earlier) or cursor.epoch > self._latest_epoch + 1
        self._latest_epoch = cursor.epoch
        check = functools.partial(lengths_argument.check_budget, max_tokens=self._max_tokens)
        return Loading(self._row_loader(), share, cursor, ranks.rank, self._is_late, check).batches()

    def _go_on(self, batches: Iterator[Any], cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        assert isinstance(batches, Batches)
        return batches.loading.go_on()

    def _describe_next(self, cursor: Cursor, ranks: Ranks) -> str:
        return self._plan().describe(self._tracker.chosen_seed, cursor.at(cursor.step + 1), ranks.rank)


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
