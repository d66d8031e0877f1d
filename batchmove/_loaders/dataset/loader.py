"""`DatasetLoader`: a DataLoader whose epochs are planned beforehand, so that they can be shared out and resumed.

`epochs.py` plans the batches, or `sampled_epochs.py` if a sampler gives the rows. `loading.py` has torch's DataLoader
load them. This file holds the arguments, and what a state says about the data.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, cast

from torch.utils.data import DataLoader

from batchmove._core.errors import BatchMoveError, UsageError, require_choice, require_flag, require_int
from batchmove._epochs import plan
from batchmove._epochs.fingerprint import digest
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._epochs.seeding import LoaderSeed, host_seeded
from batchmove._epochs.tracker import Tracker
from batchmove._epochs.trainer_epochs import AnnouncedEpochs
from batchmove._loaders import dataset_identity as identity
from batchmove._loaders.base import LoaderIterator
from batchmove._loaders.dataset import arguments
from batchmove._loaders.dataset import lengths as lengths_argument
from batchmove._loaders.dataset.arguments import OPTIONS
from batchmove._loaders.dataset.default_collate import chosen_collate
from batchmove._loaders.dataset.epoch_teller import EpochTeller
from batchmove._loaders.dataset.epochs import DatasetEpochs
from batchmove._loaders.dataset.in_worker import in_a_worker
from batchmove._loaders.dataset.loading import Assignment, Batches, Loading, RowLoader, SkippedRows, choose_spares
from batchmove._loaders.dataset.sampled_epochs import SampledEpochs
from batchmove._loaders.dataset.sampling import UsersSampler
from batchmove._loaders.dataset.views import BatchSamplerView, SamplerView
from batchmove._loaders.planned import PLANNED_PARTS, PlannedLoader
from batchmove._loaders.sources import datasets_with_epochs
from batchmove._pickles import public
from batchmove._torch_compat import WORKERS

_SIZE, _ROWS, _SAMPLES = "number of samples", "the rows that were selected", "the samples"
_READ_ONLY = ("batch_size", "drop_last", "sampler", "batch_sampler")


class _SizedIterator(LoaderIterator):
    _loader: "DatasetLoader"

    def __len__(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        cursor = self._cursor
        was_a_look = cursor is not None and cursor.running and cursor.drawn == 1 and not cursor.exhausted
        super().close()
        if was_a_look:
            self._loader._after_a_look(cursor)

    __del__ = close


@public
class DatasetLoader(PlannedLoader):
    """A DataLoader for any map-style dataset that is sharded, bucketed and resumable.

    Over all ranks every sample appears once an epoch, or as often as a sampler draws it. Every rank takes the same
    number of steps.

    Args:
        dataset: Anything with `len(dataset)` and `dataset[row]`.
        batch_size: The most rows in a batch, on each rank.
        shuffle: Give a new order each epoch.
        sampler: Gives an epoch's rows, for all ranks together. It is drawn once an epoch, under the loader's seed.
        batch_sampler: The same for whole batches.
        max_tokens: The most that a batch's rows times its longest length may be. It needs `lengths`.
        lengths: One for each row, or a function of a sample. Rows of similar length are then batched together.
            They and `max_tokens` may be floats, such as seconds.
        seed: With the epoch, it decides the order. `None` draws one from `generator`, or else from torch's.
        shard: `False` gives all the data to whichever rank iterates, for work on one rank.
        rank, world_size, process_group: By default, those of `torch.distributed` when iteration starts.
        drop_last: Give full batches only.
        seed_batches: Seed the global generators for each batch, so that augmentation does not depend on workers or
            on resumes.
        on_error: `"skip"` leaves out a sample that raises.
        pack: With workers, send each batch as `PackedCollate` does. `False` is torch's own route.
        **dataloader_options: For torch's DataLoader, such as `collate_fn`, `num_workers` and `pin_memory`.

    Raises:
        BatchMoveError: For a bad argument; and while iterating, if the ranks have other data or are out of step.

    >>> [[batch.tolist() for batch in DatasetLoader(range(5), 2, rank=rank, world_size=2)] for rank in (0, 1)]
    [[[0], [2, 3]], [[1], [4]]]
    """

    _FORMAT, _SOURCE = "DatasetLoader", "dataset"
    _NOT_PICKLED = (
        *PLANNED_PARTS,
        *("_epochs", "_digests", "_made_loader", "_latest_pass", "_is_late", "_skipped", "_view", "_first_length"),
        "_teller",
    )

    _made_loader: RowLoader | None

    # Older pickles lack these.
    _sampler: UsersSampler | None = None
    _seed_batches, _skips, _pack = False, False, True
    _pickled_draw: dict[str, Any] | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        *,
        max_tokens: float | None = None,
        lengths: Any = None,
        seed: int | None = None,
        shard: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        drop_last: bool = False,
        seed_batches: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        pack: bool = True,
        **dataloader_options: Any,
    ) -> None:
        arguments.check_dataset(dataset)
        arguments.check_options(dataloader_options)
        arguments.check_batching(batch_size, max_tokens, lengths, batch_sampler)
        require_choice("on_error", on_error, ("raise", "skip"))
        is_listed = lengths is not None and not callable(lengths)
        self.dataset = dataset
        for name in (*_READ_ONLY, *OPTIONS):
            vars(self).pop(name, None)  # a subclass may have kept them here before it passed them on
        self._shard, self._shuffle = require_flag("shard", shard), require_flag("shuffle", shuffle)
        self._drop_last, self._pack = require_flag("drop_last", drop_last), require_flag("pack", pack)
        self._seed_batches, self._skips = require_flag("seed_batches", seed_batches), on_error == "skip"
        has_batch_size = batch_size is not None and batch_sampler is None
        self._batch_size = require_int("batch_size", batch_size, 1) if has_batch_size else None
        self._max_tokens = None if max_tokens is None else lengths_argument.checked_budget(max_tokens)
        self._lengths = lengths_argument.checked(lengths, len(dataset)) if is_listed else None
        self._measure: Callable[[Any], Any] | None = None if is_listed else lengths
        self._options = dataloader_options
        self._sampler, generator = arguments.users_sampler(shuffle, sampler, batch_sampler), self.generator
        if self._sampler is not None:
            self._shard = shard or self._sampler.own_ranks() is not None
            self._drop_last |= self._sampler.drops_last()
            if seed is None and generator is None:
                generator = self._sampler.own_generator()
        placement = arguments.placement(rank, world_size, process_group, self._sampler)
        self._set_up(Tracker(placement, LoaderSeed.from_argument(seed, generator)))
        try:
            self._made_loader = self._new_row_loader(self._options)
        except (TypeError, ValueError) as error:
            raise UsageError(f"torch's DataLoader refuses these options: {error}") from error

    def _set_up(self, tracker: Tracker) -> None:
        super()._set_up(tracker)
        self._epochs: DatasetEpochs | SampledEpochs | None = None
        self._digests: dict[str, Any] = {}
        self._stop_workers()
        self._latest_pass, self._is_late = Cursor(-1), False
        self._skipped, self._teller = SkippedRows(), EpochTeller()
        self._view: Callable[[], SamplerView | None] = lambda: None
        self._first_length: int | None = None

    # The attributes of a DataLoader.

    @property
    def sampler(self) -> SamplerView:
        """This rank's rows in the current epoch. Its other attributes are those of the sampler that was given."""
        if "_tracker" not in vars(self):
            return cast(SamplerView, vars(self).get("sampler"))
        view = self._view()  # Lightning tells the epoch to each different sampler that it finds
        if view is None:
            given = None if self._sampler is None else self._sampler.of_rows()
            self._view = weakref.ref(view := SamplerView(self, given))
        return view

    @property
    def batch_sampler(self) -> BatchSamplerView:
        """As `sampler`, for this rank's batches."""
        if "_tracker" not in vars(self):
            return cast(BatchSamplerView, vars(self).get("batch_sampler"))
        return BatchSamplerView(self, None if self._sampler is None else self._sampler.of_batches())

    def __getattr__(self, name: str) -> Any:
        if name == WORKERS:
            return None
        if name == "collate_fn":
            return chosen_collate(self._options.get(name))
        if name in ("generator", "worker_init_fn"):
            return self._options.get(name)
        if name in ("batch_size", "drop_last"):
            return getattr(self, f"_{name}")
        if name in OPTIONS:
            return getattr(self._dataloader(), name)
        raise AttributeError(f"a DatasetLoader has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in _READ_ONLY or name in OPTIONS or name == WORKERS):
            super().__setattr__(name, value)
            return
        if "_tracker" not in vars(self):  # in a subclass's `__init__`, before ours
            vars(self)[name] = value
            return
        if name in _READ_ONLY and value is not getattr(self, name) and value != getattr(self, name):
            raise UsageError(f"the {name} of a DatasetLoader cannot be changed. Make a new one.")
        if name in OPTIONS:
            arguments.check_options({name: value})
            self._options = self._options | {name: value}
        self._stop_workers()

    def __class_getitem__(cls, sample_type: Any) -> Any:
        return types.GenericAlias(cls, sample_type)

    def __iter__(self) -> Iterator[Any]:
        return _SizedIterator(self)

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        length = super().__len__()
        self._first_length = self._first_length or length
        return length

    def _count_rows(self) -> int:
        epochs = self._plan(refresh=self._current()[0] is not self._tracker.cursor)
        with epochs.keeping_no_new_draw() if isinstance(epochs, SampledEpochs) else contextlib.nullcontext():
            return super()._count_rows()

    # Planning.

    def _makes_new_batches(self) -> bool:
        return bool(self._dataloader().num_workers)

    def _plan(self, refresh: bool = False) -> DatasetEpochs | SampledEpochs:
        if self._epochs is not None and not refresh:
            return self._epochs
        is_epoch_chosen = self._tracker.epochs.position.choices > 0
        if is_epoch_chosen and datasets_with_epochs(self.dataset) and (seed := self._common_seed()) is not None:
            self._teller.tell(self.dataset, self._current()[0].epoch, seed)  # its length may depend on the epoch
        epochs = self._follow_dataset()
        if isinstance(epochs, SampledEpochs):
            epochs.turn_to(self._common_seed(), self._current()[0])
        return epochs

    def _common_seed(self) -> int | None:
        """`None` if the ranks have yet to agree on one."""
        cursor, ranks = self._current()
        is_common = self._tracker.seed.is_given or cursor.is_in_mid_epoch  # a state holds the seed of all ranks
        must_agree = ranks.connected and ranks != self._compared_with and not is_common
        return None if must_agree else self._tracker.chosen_seed

    def _follow_dataset(self) -> DatasetEpochs | SampledEpochs:
        """Plan for the dataset as it is now."""
        if self._epochs is None or self._epochs.size != len(self.dataset):
            self._read_dataset()
            self._epochs = self._new_epochs(self._pickled_draw, self._tracker.cursor)
            self._pickled_draw = None
        self._digests = self._digests | {_ROWS: digest([identity.selection(self.dataset)])}
        return self._epochs

    def _read_dataset(self) -> None:
        size = len(self.dataset)
        if self._sampler is None:
            arguments.check_size(size)
        if self._measure is not None and (self._lengths is None or len(self._lengths) != size):
            self._lengths = self._read_samples(lengths_argument.measured, self._measure, self._skips)
        self._digests = {_SIZE: size, _SAMPLES: digest([identity.some_samples(self.dataset)])}
        self._digests |= {f"the samples in .{name}": digest([rows]) for name, rows in identity.tables_in(self.dataset)}
        if self._lengths is not None:
            lengths_argument.check_count(len(self._lengths), size)
            if lengths_argument.may_count_fields(self._lengths, self._budget_of_tokens()):
                self._read_samples(lengths_argument.check_they_measure, self._lengths[0])
            lengths_argument.warn_of_long_rows(self._lengths, self._max_tokens)
            self._digests["the lengths"] = lengths_argument.lengths_digest(self._lengths)
        self._stop_workers()  # they hold the dataset as it was

    def _read_samples(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """`read(dataset, *arguments)`, with no effect on what the workers will load."""
        return in_a_worker(self, functools.partial(_read_seeded, read, arguments, 0 if self._seed_batches else None))

    def _budget_of_tokens(self) -> int | None:
        return lengths_argument.budget_of_tokens(self._lengths, self._max_tokens)

    def _new_epochs(self, saved_draw: Mapping[str, Any] | None, cursor: Cursor) -> DatasetEpochs | SampledEpochs:
        lengths, budget = lengths_argument.in_whole_units(self._lengths, self._max_tokens)
        size, limits = len(self.dataset), {"batch_size": self._batch_size, "max_tokens": budget}
        if self._sampler is None:
            return DatasetEpochs(size, lengths, shuffle=self._shuffle, drop_last=self._drop_last, **limits)
        epochs = SampledEpochs(self._sampler, size, lengths, drop_last=self._drop_last, **limits)
        if saved_draw is not None:
            epochs.load(saved_draw, cursor)
        return epochs

    def _current(self) -> tuple[Cursor, Ranks]:
        """A script may choose the epoch on its own reference to the sampler. Under the mixin, the trainer does."""
        if self._sampler is not None and isinstance(self._tracker.epochs, AnnouncedEpochs):
            epoch, position = self._sampler.epoch_set_by_user(), self._tracker.epochs.position
            if epoch is not None and position.is_waiting_to_resume and epoch < position.cursor.epoch:
                # A pass before the script's first epoch has put the loader one ahead, and so also the saved state.
                self._sampler.tell(self._tracker.chosen_seed, epoch := position.cursor.epoch)
            if epoch is not None:
                self.set_epoch(epoch)
        return super()._current()

    def _show_epoch_after(self, cursor: Cursor) -> None:
        """Only a change of the sampler's epoch is noticed, so it must not show the one that a script may set again."""
        if self._sampler is not None:
            self._sampler.tell(self._tracker.chosen_seed, cursor.epoch + 1)

    def _after_a_look(self, cursor: Cursor | None) -> None:
        if self._sampler is not None and cursor is (current := self._current()[0]):
            self._show_epoch_after(current)

    def _forget_source(self) -> None:
        self._epochs, self._teller = None, EpochTeller()
        if self._measure is not None:
            self._lengths = None
        self._stop_workers()

    # Storing, and comparing with the other ranks.

    def _data(self, for_ranks: bool = False) -> dict[str, Any]:
        self._plan()
        return self._digests

    def _settings(self) -> dict[str, Any]:
        names = ("batch_size", "max_tokens", "shuffle", "drop_last")
        has_lengths = self._lengths is not None or self._measure is not None
        settings = {name: getattr(self, f"_{name}") for name in names} | {"has lengths": has_lengths}
        return settings if self._sampler is None else settings | {"shuffle": f"by a {self._sampler.argument}"}

    def _epoch_digest(self, cursor: Cursor) -> str:
        epochs = self._plan()
        if not isinstance(epochs, SampledEpochs):
            return ""
        return f"{epochs.digest(self._tracker.chosen_seed, cursor.epoch)} in {cursor.steps} steps"

    def __getstate__(self) -> dict[str, Any]:
        if not isinstance(self._epochs, SampledEpochs) or not (cursor := self._tracker.used()).is_in_mid_epoch:
            return super().__getstate__()
        return super().__getstate__() | {"_pickled_draw": self._epochs.state(self._tracker.chosen_seed, cursor)}

    def _identity(self, cursor: Cursor) -> dict[str, Any]:
        """In mid-epoch, the data is that for which the epoch was planned, although the dataset may have grown since."""
        state = super()._identity(cursor) | {"generator": plan.generator_digest()}
        if isinstance(epochs := self._plan(), SampledEpochs):
            state["draw"] = epochs.state(self._tracker.chosen_seed, cursor)
        return state if cursor.finished or cursor.notes is None else state | {"data": dict(cursor.notes)}

    def _adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        self._plan(refresh=True)
        is_between_epochs = not cursor.is_in_mid_epoch
        if not is_between_epochs:
            self._teller.tell(self.dataset, cursor.epoch, require_int("seed", state["seed"], -(2**63)))
            self._follow_dataset()
        growth = self._digests[_SIZE] - state["data"][_SIZE]
        may_be_later_data = growth > 0 or (growth < 0 and bool(datasets_with_epochs(self.dataset)))
        if not is_between_epochs and state.get("generator", plan.generator_digest()) != plan.generator_digest():
            raise BatchMoveError(
                "cannot load this state: this NumPy draws other random numbers than the one that saved it, so the rest "
                "of the epoch would be in another order. Finish the epoch with that NumPy."
            )
        before = self._epochs
        if self._sampler is not None:
            has_same_limits = state["settings"] == self._settings()  # a promise of steps holds only for those
            self._epochs = self._new_epochs(state["draw"] if has_same_limits else None, cursor)
        try:
            super()._adopt({**state, "data": {}} if is_between_epochs and may_be_later_data else state, cursor)
        except BaseException:
            self._epochs = before
            raise
        if cursor.finished:
            self._show_epoch_after(cursor)

    # Loading.

    def _row_loader(self) -> RowLoader:
        if self._made_loader is None:
            self._made_loader = self._new_row_loader(arguments.in_effect(self._options))
        return self._made_loader

    def _new_row_loader(self, options: dict[str, Any]) -> RowLoader:
        return RowLoader(self.dataset, self._teller, options, pack=self._pack, skips=self._skips)

    def _dataloader(self) -> DataLoader[Any]:
        return self._row_loader().dataloader

    def _stop_workers(self) -> None:
        self._made_loader = None

    def _batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        batch_seed = self._tracker.chosen_seed if self._seed_batches else None
        last, self._latest_pass = self._latest_pass, cursor
        is_new_pass = cursor is self._tracker.cursor and cursor is not last  # and no hook's peek
        tell = self._teller.begin_pass if is_new_pass else self._teller.tell
        tell(self.dataset, cursor.epoch, self._tracker.chosen_seed)
        self._teller.remind(self.dataset)
        self._check_was_whole(last)
        epochs, seed = self._plan(refresh=True), self._tracker.chosen_seed
        share = epochs.open(seed, cursor, ranks)
        cursor.notes = self._digests
        self._is_late |= bool(cursor.step or cursor.earlier) or cursor.epoch > last.epoch + 1
        spares = choose_spares(epochs.rows_in(seed, cursor.epoch), seed, cursor.epoch) if self._skips else None
        work = Assignment(share, cursor, ranks, batch_seed, spares)
        check = functools.partial(lengths_argument.check_budget, max_tokens=self._budget_of_tokens())
        return Loading(self._row_loader(), work, self._skipped, self._is_late, check).batches()

    def _check_was_whole(self, last: Cursor) -> None:
        """Lightning ends every epoch at the length that it was first told, unless the mixin has it ask again."""
        has_a_trainer = self._tracker.epochs.signs() is not None
        was_cut_short = last.step == self._first_length and not last.finished and last is not self._latest_pass
        if epochs_may_differ(self) and has_a_trainer and was_cut_short:
            cause = "dataset" if self._sampler is None else self._sampler.argument
            raise BatchMoveError(
                f"epoch {last.epoch} was ended after the {last.step} steps that len(loader) first gave, but the "
                f"{cause} made {last.steps}, so samples were lost. Correct its __len__. If its "
                "epochs differ, ask for the length in each, as batchmove.lightning.BatchMoveMixin has Lightning do."
            )

    def _go_on(self, batches: Iterator[Any], cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        assert isinstance(batches, Batches)
        return batches.loading.go_on()

    def _describe_next(self, cursor: Cursor, ranks: Ranks) -> str:
        return self._plan().describe(self._tracker.chosen_seed, cursor.at(cursor.step + 1), ranks.rank)


def epochs_may_differ(loader: object) -> bool:
    """Whether a sampler, or the dataset's own `set_epoch`, decides how long each is."""
    if not isinstance(loader, DatasetLoader):
        return False
    return loader._sampler is not None or bool(datasets_with_epochs(loader.dataset))


def _read_seeded(read: Callable[..., Any], arguments: tuple[Any, ...], seed: int | None, dataset: Any) -> Any:
    with host_seeded(seed):
        return read(dataset, *arguments)


def skips_bad_samples(loader: object) -> bool:
    return isinstance(loader, DatasetLoader) and loader._skips


def is_packing(loader: DatasetLoader) -> bool:
    """What it was given as `pack`."""
    return loader._pack


def row_loader_of(loader: DatasetLoader) -> RowLoader:
    """There is a new one whenever the dataset or an option is replaced."""
    return loader._row_loader()
