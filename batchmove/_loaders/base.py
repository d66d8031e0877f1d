"""What `TorchtextLoader` and `IterableLoader` share: epochs, iteration, state and pickling."""

import contextlib
import copy
import os
import random
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.routes import SharedState
from batchmove._integrations.torchtext import pickling as torchtext_pickling
from batchmove._loaders.position import Cursor, Position
from batchmove._loaders.ranks import Placement, Ranks
from batchmove._spawn.pickling import Portable

STATE_VERSION = 1
END: Any = object()


def global_seed() -> int | None:
    """What Lightning's `seed_everything` was given, if it was called."""
    text = os.environ.get("PL_GLOBAL_SEED", "")
    return int(text) if text.isdecimal() else None


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch (host only), and put them back afterwards."""
    saved = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])


def reseeded(iterator: Any, seed: int, **changes: Any) -> Any:
    """An unstarted copy of a torchtext iterator whose own randomness follows `seed`."""
    state: dict[str, Any] = dict(
        torchtext_pickling.state_of(iterator), _restored_from_state=False, repeat=False, **changes
    )
    for name, value in state.items():
        if isinstance(value, random.Random | np.random.RandomState):
            state[name] = type(value)(seed % 2**32)
        elif isinstance(value, np.random.Generator):
            state[name] = np.random.default_rng(seed)
    state["random_shuffler"] = copy.copy(iterator.random_shuffler)
    state["random_shuffler"].random_state = random.Random(seed).getstate()
    return object_state.assign(object_state.shell(iterator), state)


class _Sampler(torch.utils.data.SequentialSampler):
    """Lightning tells a loader the epoch only through `loader.sampler.set_epoch`.

    For `overfit_batches` it tries to replace any sampler that is not a `SequentialSampler`.
    """

    def __init__(self, position: Position) -> None:
        super().__init__(())
        self.set_epoch = position.announce


class Loader(Portable, SharedState):
    batch_sampler = None  # Lightning expects it of whatever has a `sampler`

    def __init__(self, rank: int | None, world_size: int | None, process_group: Any) -> None:
        self._placement = Placement(rank, world_size, process_group)
        self._position = Position()

    @property
    def sampler(self) -> _Sampler:
        return _Sampler(self._position)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Without it, each iteration is the next epoch."""
        self._position.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return _Iteration(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch, as plain data. It is the same on every rank."""
        header = {"format": self._format, "version": STATE_VERSION}
        return header | {"position": self._position.state()} | self._identity()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position."""
        found = state.get("format") if isinstance(state, Mapping) else None
        if found != self._format:
            what = f"is from a {found!r}" if found else "was not saved by batchmove"
            raise BatchMoveError(
                f"cannot load this state into a {self._format}: it {what}. Pass what state_dict() of the same "
                "kind of loader returned."
            )
        if state.get("version") != STATE_VERSION:
            raise BatchMoveError(
                f"cannot load this state: its format version is {state.get('version')!r}, and this batchmove "
                f"reads {STATE_VERSION}. Upgrade batchmove."
            )
        try:
            Position().load(state["position"])  # so that a damaged state changes nothing
            self._adopt(state)
        except (KeyError, TypeError, ValueError) as error:
            raise BatchMoveError(f"cannot load this state: it is damaged ({error!r}).") from error
        self._position.load(state["position"])

    def __copy__(self) -> Self:
        new = super().__copy__()
        new._position = copy.deepcopy(self._position)
        return new

    _format: str

    def _ranks(self) -> Ranks:
        """The ranks to share with, ready for an iteration."""
        raise NotImplementedError

    def _batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        """This rank's batches from `cursor.step` on."""
        raise NotImplementedError

    def _identity(self) -> dict[str, Any]:
        """What a saved position is only valid for."""
        raise NotImplementedError

    def _adopt(self, state: Mapping[str, Any]) -> None:
        """Refuse a state whose identity is not ours."""
        raise NotImplementedError

    def _origin(self, step: int) -> str:
        """Where the batch of a step of the current epoch came from, for error notes."""
        raise NotImplementedError

    def _steps_left(self) -> int | None:
        """The steps left in a resumed epoch, if the world size has changed and so changed their number."""
        raise NotImplementedError


class _Iteration:
    """Begins at the first batch and not before, since Lightning calls `iter()` just to see that it can."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._cursor: Cursor | None = None
        self._batches: Iterator[Any] = iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = self._begin() if self._cursor is None else next(self._batches, END)
        cursor = self._cursor
        assert cursor is not None
        if batch is END:
            cursor.exhausted, cursor.running = cursor.exhausted or cursor.running, False
            raise StopIteration
        cursor.step += 1
        cursor.drawn += 1
        return batch

    def _begin(self) -> Any:
        position, ranks = self._loader._position, self._loader._ranks()
        cursor = position.begin(ranks.world_size)
        batch = self._open(cursor, ranks)
        if cursor.resumed and (following := position.settle(ranks.world_size, batch is not END)):
            batch = self._open(following, ranks)
        return batch

    def _open(self, cursor: Cursor, ranks: Ranks) -> Any:
        self._cursor = cursor
        self._batches = iter(()) if cursor.exhausted else self._loader._batches(cursor, ranks)
        return next(self._batches, END)

    def close(self) -> None:
        if self._cursor is not None:
            self._loader._position.abandon(self._cursor)
        self._batches = iter(())

    __del__ = close
