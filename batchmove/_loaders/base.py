"""`Loader`: what our three loaders share, which is iterating, saving a state and pickling.

Each kind of loader supplies the batches from any place in an epoch, and what a state must hold besides the place.
Its `Tracker` knows the place. Users subclass loaders and set attributes on them, so all of this has private names, and
the rest of the package asks through the functions below the class.
"""

import enum
import numbers
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from torch.utils.data import SequentialSampler

from batchmove._core.errors import BatchMoveError, UsageError, brief, require_int
from batchmove._core.operations import operation
from batchmove._core.routes import SharedState
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import ALONE, Ranks
from batchmove._epochs.tracker import Bookmark, Tracker, read_position
from batchmove._loaders import accelerate_loaders
from batchmove._pickles import lasting, migrations
from batchmove._spawn import Portable
from batchmove._torch_compat import hidden_from_dynamo, is_profiling

END: Any = object()
"""The default for `next(batches, END)`, since a batch may be `None`."""
_DAMAGE = (LookupError, TypeError, ValueError, RuntimeError, ArithmeticError)
"""What reading a state raises if an entry is missing or of another type. A tensor has errors of its own."""
_NONE_YET: Iterator[Any] = iter(())
_FORMATS, _STATE_VERSION = ("DatasetLoader", "IterableLoader", "TorchtextLoader"), 2
_Sampler, _Iteration = migrations.OldPosition, migrations.OldIteration  # pickles of release 0.1 look for them here


class Loader(Portable, SharedState):
    batch_sampler: Any = None  # Lightning expects it of whatever has a `sampler`

    _tracker: Tracker
    _FORMAT: ClassVar[str]
    _SOURCE: ClassVar[str]
    """The public attribute that holds the dataset, the iterator or the source."""
    _NOT_PICKLED: ClassVar[tuple[str, ...]]
    """The attributes that `_set_up` and `_forget_source` make."""

    @property
    def sampler(self) -> "EpochListener":
        return EpochListener(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Without it, each iteration is the next epoch.

        Args:
            epoch: With the seed, it decides the order. Give every rank the same.

        Raises:
            BatchMoveError: If it is not a whole number of at least 0.
        """
        self._tracker.epochs.set_epoch(require_int("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        return LoaderIterator(self)

    def state_dict(self) -> dict[str, Any]:
        """Say where the loader is.

        Returns:
            The position after the last batch and the seed, as plain data. One rank's state serves all ranks.
        """
        return state_at(self, None)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position.

        Args:
            state: What `state_dict` returned, on any rank of any world size.

        Raises:
            BatchMoveError: If it is damaged, or if its digests show other data or settings. The loader is then
                unchanged.
        """
        _check_format(state, self._FORMAT)
        try:
            position = read_position(state["position"])
            self._adopt(state, position[0])
        except _DAMAGE as error:
            if isinstance(error, BatchMoveError) and not isinstance(error, UsageError):
                raise
            what = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise BatchMoveError(
                f"cannot load this state: it is damaged ({what:.300}). Load an earlier one, or only the weights."
            ) from error
        self._tracker.epochs.load(*position)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == self._SOURCE and "_tracker" in vars(self):
            self._forget_source()

    def __getstate__(self) -> dict[str, Any]:
        parts = ("_tracker", *self._NOT_PICKLED)
        return {name: value for name, value in vars(self).items() if name not in parts} | self._tracker.pickled()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The source may be a method of a module that is still being unpickled, so nothing here looks into it.
        state = migrations.loader(state)
        tracker = Tracker.unpickled(state)
        vars(self).update(state)
        self._set_up(tracker)

    # What each kind of loader supplies.

    @abstractmethod
    def _set_up(self, tracker: Tracker) -> None:
        """Take the tracker, and make the other parts. It is the last step of `__init__` and of unpickling."""

    @abstractmethod
    def _forget_source(self) -> None:
        """Drop what was learnt from the source, which the user has replaced."""

    @abstractmethod
    def _meet(self) -> Ranks:
        """The ranks to share an iteration with. All of them call this, so it may compare notes with them."""

    @abstractmethod
    def _batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        """This rank's batches from `cursor.step` on."""

    @abstractmethod
    def _steps_left(self, cursor: Cursor) -> int | None:
        """The steps from `cursor` to the end of its epoch at the present world size, if that is known."""

    @abstractmethod
    def _identity(self, cursor: Cursor) -> dict[str, Any]:
        """What a state holds besides the position."""

    @abstractmethod
    def _adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        """Take over what `_identity` saved. Refuse a state that is not for this loader, and change nothing then."""

    @abstractmethod
    def _describe(self, cursor: Cursor) -> str:
        """Where the last batch before `cursor` came from."""

    def _describe_next(self, cursor: Cursor, ranks: Ranks) -> str | None:
        """Where the batch after `cursor` comes from, if an error in making it should say so."""
        return None

    def _makes_new_batches(self) -> bool:
        return False

    def _go_on(self, batches: Iterator[Any], cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        """The rest of a pass, after `batches` raised an error that the loop has caught."""
        cursor.skip()
        return self._batches(cursor, ranks)

    def _check_in_step(self, cursor: Cursor) -> None:
        """Called before the second and the last batch of a pass, to compare the ranks' places."""

    def _is_filler(self, cursor: Cursor) -> bool:
        """Whether the last batch before `cursor` only repeats samples."""
        return cursor.is_filler(cursor.step - 1)

    def _inherit(self, state: Mapping[str, Any]) -> None:
        self._tracker.seed.inherit(state["seed"])


@lasting("EpochListener")
class EpochListener(SequentialSampler):
    """Lightning tells a loader the epoch only through `loader.sampler.set_epoch`.

    For `overfit_batches` it tries to replace any sampler that is not a `SequentialSampler`.
    """

    def __init__(self, loader: Loader) -> None:
        super().__init__(())
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader._tracker.epochs.announce(require_int("epoch", epoch, 0))


def tracker_of(loader: Loader) -> Tracker:
    return loader._tracker


def source_of(loader: Loader) -> Any:
    return getattr(loader, loader._SOURCE)


def steps_left(loader: Loader, cursor: Cursor) -> int | None:
    return loader._steps_left(cursor)


def makes_new_batches(loader: Loader) -> bool:
    """Whether it is certain that no batch shares memory with a later one."""
    return loader._makes_new_batches()


def describe_step(loader: Loader, batch_idx: int | None = None, ahead: int = 0) -> str:
    """Where the batch in hand came from. If the trainer's number for it is not known, say how many are `ahead`."""
    return loader._describe(loader._tracker.epochs.in_hand(batch_idx, ahead))


def is_filler(loader: Loader, batch_idx: int) -> bool:
    """Whether the trainer's step of this number only repeats samples, to keep this rank in step with the others."""
    return loader._is_filler(loader._tracker.epochs.in_hand(batch_idx, 0))


def inherit(loader: Loader, state: Mapping[str, Any]) -> None:
    """Take the place of the loader that saved `state`, as a trainer's reloaded loader does, with its seed."""
    loader._inherit(state)


def state_at(loader: Loader, mark: Bookmark | None) -> dict[str, Any]:
    """The state at `mark`, unless the loader has since been moved to another pass."""
    cursor = loader._tracker.used(mark)
    header = {"format": loader._FORMAT, "version": _STATE_VERSION}
    return header | {"position": loader._tracker.position_state(cursor)} | loader._identity(cursor)


def saved_position(state: object) -> Mapping[str, Any] | None:
    """The position in a state, if one of our loaders saved it and it is sound."""
    if not isinstance(state, Mapping) or state.get("format") not in _FORMATS:
        return None
    try:
        read_position(position := state["position"])
    except _DAMAGE:
        return None  # loading the state says what is wrong with it
    return dict(position)


def _check_format(state: object, kind: str) -> None:
    found, version = (state.get("format"), state.get("version")) if isinstance(state, Mapping) else (None, None)
    if not isinstance(found, str) or found != kind:
        what = f"is from a {brief(found)}" if isinstance(found, str) else "was not saved by batchmove"
        raise BatchMoveError(
            f"cannot load this state into a {kind}: it {what}. Pass what state_dict() of the same "
            "kind of loader returned."
        )
    if not isinstance(version, numbers.Integral) or int(version) not in range(1, _STATE_VERSION + 1):
        raise BatchMoveError(
            f"cannot load this state: its format version is {brief(version)}, and this batchmove "
            f"reads up to {_STATE_VERSION}. Upgrade batchmove."
        )


class _After(enum.Enum):
    """What the last call of `next` ended in, if not a batch."""

    ERROR = enum.auto()
    INTERRUPT = enum.auto()


class LoaderIterator:
    """Begins at the first batch and not before, since Lightning calls `iter()` just to see that it can.

    After an error it goes on with the next batch, as a DataLoader's iterator does. After Ctrl-C, with the same one.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._cursor: Cursor | None = None
        self._batches: Iterator[Any] = _NONE_YET
        self._ranks = ALONE
        self._after: _After | None = None
        self._epoch_end: accelerate_loaders.EpochEnd | None = None
        self._is_usual = False

    def __iter__(self) -> Self:
        return self

    @hidden_from_dynamo
    def __next__(self) -> Any:
        # The usual step calls no other function of ours: with small batches, each would cost 3% of the throughput.
        try:
            batch = next(self._batches, END) if self._is_usual and not is_profiling() else self._draw()
        except BaseException as error:
            self._note_failure(error)
            raise
        cursor = self._cursor
        assert cursor is not None
        if batch is END:
            cursor.exhausted = cursor.exhausted or cursor.running
            self.close()
            raise StopIteration
        if cursor.step == cursor.first_step + 1 or cursor.step + 1 == cursor.steps:
            self._loader._check_in_step(cursor)
        cursor.step += 1
        return batch

    @operation("load")
    def _draw(self) -> Any:
        after, self._after = self._after, None
        if self._cursor is None:
            batch = self._begin()
        elif after is None or not self._cursor.running:
            batch = self._next(self._cursor)
        elif after is _After.INTERRUPT or self._batches is _NONE_YET:
            batch = self._open(self._cursor)
        else:
            self._batches = self._loader._go_on(self._batches, self._cursor, self._ranks)
            batch = self._next(self._cursor)
        self._is_usual = self._epoch_end is None
        return batch

    def _next(self, cursor: Cursor) -> Any:
        if self._epoch_end is None:
            return next(self._batches, END)
        return self._epoch_end.draw(self._batches, cursor, END)

    def _note_failure(self, error: BaseException) -> None:
        self._is_usual = False
        if (cursor := self._cursor) is None:
            return
        self._after = _After.ERROR if isinstance(error, Exception) else _After.INTERRUPT
        is_in_a_batch = self._after is _After.ERROR and cursor.step < (cursor.steps or 0)
        if is_in_a_batch and (origin := self._loader._describe_next(cursor, self._ranks)):
            error.add_note(f"batchmove: raised while loading {origin}.")

    def _begin(self) -> Any:
        tracker, self._ranks = self._loader._tracker, self._loader._meet()
        cursor, may_roll_over = tracker.begin(self._ranks.world_size)
        batch = self._open(cursor)
        if batch is END and may_roll_over:
            batch = self._open(tracker.release().roll_over(self._ranks.world_size))
        return batch

    def _open(self, cursor: Cursor) -> Any:
        self._cursor, self._batches = cursor, _NONE_YET
        self._leave_accelerate()
        self._epoch_end = accelerate_loaders.EpochEnd.if_needed()
        self._batches = iter(()) if cursor.finished else self._loader._batches(cursor, self._ranks)
        return self._next(cursor)

    def _leave_accelerate(self) -> None:
        if self._epoch_end is not None:
            self._epoch_end.close()
            self._epoch_end = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._cursor is not None and self._cursor.running:
            raise TypeError("cannot pickle an iteration that has begun. Pickle the loader, or its state_dict()")
        return iter, (self._loader if self._cursor is None else (),)

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.running = False
        self._batches = iter(())
        self._leave_accelerate()

    __del__ = close
