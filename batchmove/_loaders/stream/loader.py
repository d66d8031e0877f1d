"""`IterableLoader`: its arguments, its length and its state. `epochs.py` makes its batches."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, UsageError, brief, quoted, require_choice, require_flag, require_int
from batchmove._core.paths import type_name
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Placement, Ranks
from batchmove._epochs.seeding import LoaderSeed
from batchmove._epochs.tracker import Tracker
from batchmove._loaders import sources
from batchmove._loaders.base import Loader, tracker_of
from batchmove._loaders.stream import distributed_sampler, even_steps
from batchmove._loaders.stream.epochs import SourceEpochs
from batchmove._loaders.stream.reader import PASS_THE_FUNCTION
from batchmove._loaders.stream.sharing import Sharing, dealt_earlier
from batchmove._pickles import migrations, public


@public
class IterableLoader(Loader):
    """Any iterable of batches, or a function that returns one, made picklable, repeatable and resumable.

    No batch is lost, every rank takes the same number of steps, and no two ranks get the same data.

    Args:
        source: It must give the same batches for the same epoch. The loader calls its `set_epoch`, seeds its random
            generators and keeps its `state_dict`, as far as it has those.
        seed: With the epoch, it seeds the source. `None` draws one from torch's generator.
        shard: `True` deals the source's batches out to the ranks in turn, and `False` gives each rank all that its
            source gives. With `None`, the ranks compare their first batches, and deal them out if they are the same.
        rank, world_size, process_group: By default, those of `torch.distributed` when iteration starts.
        uneven: When one rank runs out first, `"pad"` has it repeat batches, `"drop"` stops all, and `"allow"` lets
            each finish alone.

    Raises:
        BatchMoveError: While iterating, if a resume would not be exact, or if it is unclear whether to deal.
    """

    _FORMAT, _SOURCE, _NOT_PICKLED = "IterableLoader", "source", ("_sharing", "_epochs")

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        *,
        seed: int | None = None,
        shard: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        uneven: Literal["drop", "pad", "allow"] = "pad",
    ) -> None:
        if isinstance(source, Iterator) and not object_state.has_attributes(type(source)):
            raise UsageError(f"a {type_name(source)} can be read only once, and cannot be pickled. {PASS_THE_FUNCTION}")
        if not sources.is_iterable(source) and not callable(source):
            raise UsageError(
                f"the source must be an iterable of batches, or a function that returns one, not {quoted(source)}."
            )
        require_choice("uneven", uneven, ("drop", "pad", "allow"))
        self.source, self._uneven = source, uneven
        self._shard = None if shard is None else require_flag("shard", shard)
        self._set_up(Tracker(Placement(rank, world_size, process_group), LoaderSeed.from_argument(seed)))

    def _set_up(self, tracker: Tracker) -> None:
        self._tracker, tracker.equal_steps = tracker, self._uneven != "allow"
        self._sharing = Sharing(self.source, tracker, self._shard, self._uneven)
        self._epochs = SourceEpochs(self._sharing)

    def _forget_source(self) -> None:
        self._sharing.source, self._sharing.is_one_source = self.source, {}
        self._epochs = SourceEpochs(self._sharing)

    def __len__(self) -> int:
        """The number of batches that this rank gets, where that can be known without asking the others."""
        if (length := self._sharing.length()) is None:
            raise TypeError(
                "this IterableLoader has no length: it is not known when its source, or another rank's, ends"
            )
        return length

    def __getattr__(self, name: str) -> Any:
        """Lightning's XLA strategy reads `dataset` of every loader."""
        if name != "dataset":
            raise AttributeError(f"an IterableLoader has no attribute {name!r}; what it wraps is its .source")
        return getattr(self.source, "dataset", None)

    def __bool__(self) -> bool:
        return True

    def _meet(self) -> Ranks:
        return self._epochs.meet()

    def _batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        return self._epochs.batches(cursor, ranks)

    def _go_on(self, batches: Iterator[Any], cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        assert isinstance(batches, even_steps.Steps)
        batches.go_on()
        return batches

    def _steps_left(self, cursor: Cursor) -> int | None:
        return self._sharing.steps_left(cursor)

    def _is_filler(self, cursor: Cursor) -> bool:
        inner = self._sharing.inner
        if super()._is_filler(cursor):
            return True
        return inner is not None and tracker_of(inner).cursor.is_filler(self._sharing.index_before(cursor))

    def _describe(self, cursor: Cursor) -> str:
        return f"batch {self._sharing.index_before(cursor)} of the source in epoch {cursor.epoch}"

    # State.

    def _identity(self, cursor: Cursor) -> dict[str, Any]:
        return {"seed": self._tracker.chosen_seed, "source": self._source_state(cursor)} | self._measures()

    def _measures(self) -> dict[str, Any]:
        is_a_share = (
            self._sharing.has_own_source(self._tracker.find_ranks()) or sources.own_share(self.source) is not None
        )
        length = None if is_a_share else sources.exact_length(self.source)
        return {"length": length, "sampler": distributed_sampler.settings_of(self.source)}

    def _source_state(self, cursor: Cursor) -> dict[str, Any]:
        ranks, notes, used = self._tracker.find_ranks(), cursor.notes, self._sharing.used(cursor)
        if notes is None and self._epochs.log.latest is not None and self._epochs.log.latest[0].epoch <= cursor.epoch:
            notes, latest = self._epochs.log.latest  # this epoch has yet to begin
            used = used if notes.epoch == cursor.epoch else self._sharing.used(latest)
        is_dealt = None if ranks.world_size == 1 or self._sharing.is_undecided(ranks) else self._sharing.deals(ranks)
        return self._epochs.log.saved(notes, used, ranks, is_dealt)

    def _adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        state, ranks = migrations.iterable_state(state), self._tracker.find_ranks()
        seed = require_int("seed", state["seed"], -(2**63))
        if cursor.is_in_mid_epoch:
            self._check_fits(state, cursor, ranks)
        self._epochs.log.load(state["source"])
        self._epochs.restart(has_other_seed=seed != self._tracker.seed.value)
        self._tracker.seed.value = seed
        if state["source"]["dealt"] is None:
            self._epochs.deal_what_all_read_whole(cursor, ranks)

    def _check_fits(self, state: Mapping[str, Any], cursor: Cursor, ranks: Ranks) -> None:
        ours, is_one_source = self._measures(), len(state["source"]["ranks"]) == 1
        pairs = {"length": (state["length"], ours["length"])}
        pairs["the rows, batch size, shuffle and seed"] = state["sampler"], ours["sampler"]
        if cursor.world_size == ranks.world_size > 1 and self._sharing.shard is not None:
            pairs["shard"] = is_one_source, self._sharing.deals(ranks)
        for name, (theirs, mine) in pairs.items():
            if theirs != mine and None not in (theirs, mine):
                raise BatchMoveError(
                    f"cannot load this state: it is from a source with {name} {brief(theirs)}, and this one has "
                    f"{mine}. Build the loader as it was, or load only the model's weights."
                )
        before_last_step = dealt_earlier(cursor) + (cursor.step - 1) * cursor.world_size
        if is_one_source and state["length"] is not None and before_last_step >= state["length"]:
            raise ValueError(f"it is past the end of a source of {state['length']} batches")

    def _inherit(self, state: Mapping[str, Any]) -> None:
        super()._inherit(state)
        if state.get("format") == self._FORMAT:
            self._epochs.log.inherit(migrations.iterable_state(state)["source"], self._tracker.find_ranks())

    def __getstate__(self) -> dict[str, Any]:
        state, log = super().__getstate__(), self._epochs.log
        if log.loaded is not None or log.latest is not None:
            state["_progress"]["source"] = self._source_state(self._tracker.used())
        return state | {"_had_batches": self._sharing.had_batches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.loader(state)
        had_batches, progress = state.pop("_had_batches", False), state["_progress"]
        super().__setstate__(state)
        self._sharing.had_batches = had_batches
        self._sharing.own_seeds.of_generators = list(progress.get("generator seeds", ()))
        if "source" in progress:
            self._epochs.log.load(progress["source"])


def sharing_of(loader: IterableLoader) -> Sharing:
    return loader._sharing


def with_agreed_length(loader: IterableLoader) -> contextlib.AbstractContextManager[None]:
    """Ask all ranks for their lengths, which `len()` may not do, and give a trainer one that suits them all."""
    return loader._epochs.with_agreed_length()
