"""`LoaderEngine`: what is behind each of our loaders, and the interface that the rest of the package uses."""

import abc
import contextlib
import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch

from batchmove._core.errors import BatchMoveError, require_int
from batchmove._core.operations import operation
from batchmove._epochs.positions import Cursor, Next, Position
from batchmove._epochs.ranks import ALONE, Placement, Ranks, connected, world
from batchmove._epochs.seeding import common_seed, draw_seed
from batchmove._epochs.trainer_epochs import AnnouncedEpochs, FollowedEpochs, Progress, Signs, Trainer
from batchmove._loaders import accelerate_loaders
from batchmove._torch_compat import hidden_from_dynamo, is_profiling

END: Any = object()
"""The default for `next(batches, END)`, since a batch may be `None`."""
_NONE_YET: Iterator[Any] = iter(())
_FORMATS = ("DatasetLoader", "IterableLoader", "TorchtextLoader")


class Bookmark(NamedTuple):
    """A place in one pass, for `LoaderEngine.state`."""

    cursor: Cursor
    step: int


@dataclasses.dataclass(eq=False, repr=False)
class LoaderEngine(abc.ABC):
    """The fields of an engine are what its loader pickles. Whatever can be made again is set in `__post_init__`."""

    FORMAT: ClassVar[str]
    STATE_VERSION: ClassVar[int] = 2

    source: Any
    placement: Placement
    _: dataclasses.KW_ONLY
    seed: int | None = None
    """It is `None` until the first use, unless it was given."""
    seed_is_given: bool = False
    drawn_seed: int | None = None
    drawn_under: int | None = None
    """torch's own seed when `drawn_seed` was drawn. If the program sets another before the first use, we draw again."""

    def __post_init__(self) -> None:
        self.epochs: AnnouncedEpochs | FollowedEpochs = AnnouncedEpochs(Position())
        self.builds_on_host = False
        self._trainers_ranks: Ranks | None = None
        self._is_aside = False

    # What each kind of loader supplies.

    @abc.abstractmethod
    def length(self) -> int | None:
        """The steps in a whole epoch on this rank, if that is known."""

    @abc.abstractmethod
    def meet(self) -> Ranks:
        """The ranks to share an iteration with. All of them call this, so it may compare notes with them."""

    @abc.abstractmethod
    def batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        """This rank's batches from `cursor.step` on."""

    @abc.abstractmethod
    def steps_left(self, cursor: Cursor) -> int | None:
        """The steps from `cursor` to the end of its epoch at the present world size, if that is known."""

    @abc.abstractmethod
    def identity(self, cursor: Cursor) -> dict[str, Any]:
        """What a state holds besides the position."""

    @abc.abstractmethod
    def adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        """Take over what `identity` saved. Refuse a state that is not for this loader, and change nothing then."""

    @abc.abstractmethod
    def describe(self, cursor: Cursor) -> str:
        """Where the last batch before `cursor` came from."""

    def describe_next(self, cursor: Cursor, ranks: Ranks) -> str | None:
        """Where the batch after `cursor` comes from, if an error in making it should say so."""
        return None

    @property
    def equal_steps(self) -> bool:
        """Whether every rank takes the same number of steps."""
        return True

    @property
    def makes_new_batches(self) -> bool:
        """Whether it is certain that no batch shares memory with a later one."""
        return False

    def go_on(self, batches: Iterator[Any], cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        """The rest of a pass, after `batches` raised an error that the loop has caught."""
        cursor.skip()
        return self.batches(cursor, ranks)

    def check_in_step(self, cursor: Cursor) -> None:  # noqa: B027
        """Called before the second and the last batch of a pass, to compare the ranks' places."""

    def replace_source(self, source: Any) -> None:
        self.source = source

    # The seed.

    @property
    def chosen_seed(self) -> int:
        if self.seed is None:
            self.seed = self.own_seed() if self.ranks_can_agree() else common_seed()
        return self.seed

    def own_seed(self) -> int:
        """The seed that this process would take if it were alone."""
        if self.seed is not None:
            return self.seed
        if self.drawn_under not in (None, torch.initial_seed()):
            self.drawn_seed = draw_seed()
        self.drawn_under = None
        return common_seed() if self.drawn_seed is None else self.drawn_seed

    def ranks_can_agree(self) -> bool:
        """Whether all processes will take rank 0's seed. If not, each one's own would give them different orders."""
        ranks = self.find_ranks()
        can_talk = ranks.world_size == 1 or (ranks.connected and self.equal_steps)
        return can_talk and ranks.world_size == world().world_size

    def inherit(self, state: Mapping[str, Any]) -> None:
        """Take the place of the loader that saved `state`, as a trainer's reloaded loader does, with its seed."""
        if not self.seed_is_given:
            self.seed = require_int("seed", state["seed"], -(2**63))

    # Ranks.

    def find_ranks(self, quiet: bool = True) -> Ranks:
        if self._trainers_ranks is not None and self.placement.is_default:
            return self._trainers_ranks
        return self.placement.find(quiet)

    @contextlib.contextmanager
    def placed(
        self, rank: int, world_size: int, group: Any = None, device: torch.device | None = None
    ) -> Iterator[None]:
        """Use a trainer's data rank, unless the user gave the loader one. `device` is for collectives."""
        before = self._trainers_ranks
        self._trainers_ranks = Ranks(rank, world_size, connected(rank, world_size, group), group, device)
        try:
            yield
        finally:
            self._trainers_ranks = before

    # Iterations and epochs.

    def begin(self, world_size: int) -> tuple[Cursor, bool]:
        """The cursor of a new iteration, and whether the next epoch follows if it gives no batch."""
        if self._is_aside:
            return Cursor(self.epochs.position.cursor.epoch).begun(world_size), False
        return self.epochs.begin(world_size)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Iterations that begin inside read the current epoch from its start, and leave the position alone."""
        before, self._is_aside = self._is_aside, True
        try:
            yield
        finally:
            self._is_aside = before

    def follow(self, trainer: Trainer, repeats_first_epoch: bool) -> FollowedEpochs:
        self.epochs = FollowedEpochs(self.release(), trainer, repeats_first_epoch)
        return self.epochs

    def release(self) -> AnnouncedEpochs:
        """Stop following a trainer."""
        if isinstance(self.epochs, FollowedEpochs):
            self.epochs = self.epochs.released()
        return self.epochs

    def origin(self, batch_idx: int | None = None, ahead: int = 0) -> str:
        """Where the batch in hand came from. If the trainer's number for it is not known, say how many are `ahead`."""
        return self.describe(self.epochs.in_hand(batch_idx, ahead))

    def is_filler(self, batch_idx: int) -> bool:
        """Whether the trainer's step of this number only repeats samples, to keep this rank in step with the others."""
        cursor = self.epochs.in_hand(batch_idx, 0)
        return cursor.own_steps is not None and cursor.step > cursor.own_steps

    # State.

    def mark(self) -> Bookmark:
        """The place after the last batch that was drawn, for a consumer that reads ahead."""
        cursor = self.epochs.position.cursor
        return Bookmark(cursor, cursor.step)

    def mark_at_start(self) -> Bookmark:
        """The place at which the latest pass began."""
        cursor = self.epochs.position.cursor
        return Bookmark(cursor, cursor.first_step)

    def state(self, mark: Bookmark | None = None) -> dict[str, Any]:
        """The state at `mark`, unless the loader has since been moved to another pass."""
        is_current = isinstance(mark, Bookmark) and mark.cursor is self.epochs.position.cursor
        cursor = self.epochs.used(mark.step if mark and is_current else None)
        header = {"format": self.FORMAT, "version": self.STATE_VERSION, "position": self._position_state(cursor)}
        return header | self.identity(cursor)

    def _position_state(self, cursor: Cursor) -> dict[str, Any]:
        epochs = self.epochs
        trainers = {"trainer": epochs.progress(), "signs": epochs.signs()}
        known = {name: facts._asdict() for name, facts in trainers.items() if facts is not None}
        return cursor.state() | {"label": epochs.label, "lag": epochs.lag} | known

    def load(self, state: Mapping[str, Any]) -> None:
        self._check_format(state)
        try:
            position = _read_position(state["position"])
            self.adopt(state, position[0])
        except (KeyError, TypeError, ValueError) as error:
            what = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise BatchMoveError(
                f"cannot load this state: it is damaged ({what:.300}). Load an earlier one, or only the weights."
            ) from error
        self.epochs.load(*position)

    def _check_format(self, state: object) -> None:
        found = state.get("format") if isinstance(state, Mapping) else None
        if not isinstance(state, Mapping) or found != self.FORMAT:
            what = f"is from a {found!r}" if found else "was not saved by batchmove"
            raise BatchMoveError(
                f"cannot load this state into a {self.FORMAT}: it {what}. Pass what state_dict() of the same "
                "kind of loader returned."
            )
        if state.get("version") not in range(1, self.STATE_VERSION + 1):
            raise BatchMoveError(
                f"cannot load this state: its format version is {state.get('version')!r}, and this batchmove "
                f"reads up to {self.STATE_VERSION}. Upgrade batchmove."
            )

    def saved_progress(self) -> dict[str, Any]:
        """For a pickle. Unlike a state, it also says whether the next iteration goes on with this epoch."""
        return self._position_state(self.epochs.used()) | {"next": self.epochs.position.next.value}

    def restore_progress(self, saved: Mapping[str, Any]) -> None:
        self.epochs.load(*_read_position(saved))
        self.epochs.position.next = Next(saved["next"])


def saved_position(state: object) -> Mapping[str, Any] | None:
    """The position in a state, if one of our loaders saved it and it is sound."""
    if not isinstance(state, Mapping) or state.get("format") not in _FORMATS:
        return None
    try:
        _read_position(position := state["position"])
    except (KeyError, TypeError, ValueError):
        return None  # loading the state says what is wrong with it
    return dict(position)


def _read_position(saved: Mapping[str, Any]) -> tuple[Cursor, int, int, Signs | None]:
    label, lag = (require_int(name, saved[name], -(2**63)) for name in ("label", "lag"))
    if "trainer" in saved:
        for name, count in Progress(**saved["trainer"])._asdict().items():
            require_int(name, int(count), 0)
    return Cursor.from_state(saved), label, lag, Signs(**saved["signs"]) if "signs" in saved else None


class _After(enum.Enum):
    """What the last call of `next` ended in, if not a batch."""

    ERROR = enum.auto()
    INTERRUPT = enum.auto()


class Iteration:
    """Begins at the first batch and not before, since Lightning calls `iter()` just to see that it can.

    After an error it goes on with the next batch, as a DataLoader's iterator does. After Ctrl-C, with the same one.
    """

    def __init__(self, engine: LoaderEngine, loader: object) -> None:
        self._engine, self._loader = engine, loader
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
            self._engine.check_in_step(cursor)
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
            self._batches = self._engine.go_on(self._batches, self._cursor, self._ranks)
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
        if is_in_a_batch and (origin := self._engine.describe_next(cursor, self._ranks)):
            error.add_note(f"batchmove: raised while loading {origin}.")

    def _begin(self) -> Any:
        engine = self._engine
        self._ranks = engine.meet()
        cursor, may_roll_over = engine.begin(self._ranks.world_size)
        batch = self._open(cursor)
        if batch is END and may_roll_over:
            batch = self._open(engine.release().roll_over(self._ranks.world_size))
        return batch

    def _open(self, cursor: Cursor) -> Any:
        self._cursor, self._batches = cursor, _NONE_YET
        self._leave_accelerate()
        self._epoch_end = accelerate_loaders.EpochEnd.if_needed()
        self._batches = iter(()) if cursor.finished else self._engine.batches(cursor, self._ranks)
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
