"""Keep the loader's state in the Trainer's checkpoints, and have a resume go on from it.

The Trainer finds its place by arithmetic: at `global_step` 25, with 10 updates in an epoch, it is halfway through epoch
2. That is wrong for a stream of unknown length, after a callback has ended an epoch early, and whenever the number of
ranks or of accumulated batches has changed. The loader knows its place, so here the Trainer's counts follow from that.

The Trainer counts *batches*, which the loader calls steps, and *updates* of the optimizer.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import BatchMoveError, UsageError
from batchmove._loaders.base import steps_left, tracker_of
from batchmove._loaders.planned import PlannedLoader, has_rows
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import length_of
from batchmove._loaders.stream.loader import IterableLoader, with_agreed_length

_FILE, _VERSION = "batchmove_loader.pt", 1
_START_AFRESH = "To go on from the start of an epoch, pass ignore_data_skip=True to TrainingArguments."


class TrainingValues(NamedTuple):
    """What `Trainer.set_initial_training_values` returns."""

    epochs: int
    updates_in_epoch: int
    examples: int
    samples_in_all: float
    total_batch_size: int
    batches_in_epoch: int
    max_updates: int


class _Saved(NamedTuple):
    """What a checkpoint holds of ours."""

    loader: dict[str, Any]
    updates: int
    is_epoch_cut_short: bool
    pace: list[int | None]
    """The batches in an epoch, those in an update, and the number of ranks."""
    extra_updates: int
    """How many more the whole run takes than the Trainer would reckon, since its earlier part had another pace."""


class Training:
    """One call of `train` with one of our loaders, which may be inside a Prefetcher."""

    def __init__(self, loader: Any, args: Any) -> None:
        self.loader, self._args = loader, args
        self._tracker = tracker_of(inner := innermost(loader))
        ranks = self._tracker.find_ranks()
        if ranks.world_size > 1 and not self._tracker.equal_steps:
            raise UsageError('training with uneven="allow" would hang when one rank runs out of batches. Leave it out.')
        self._scope, self._between_draws = contextlib.ExitStack(), contextlib.ExitStack()
        if isinstance(inner, IterableLoader):
            self._scope.enter_context(with_agreed_length(inner))
        self._accumulated: int = args.gradient_accumulation_steps
        self._saved: _Saved | None = None
        self._start: tuple[int, int] | None = None
        self._extra_updates = 0
        self._states: dict[int, dict[str, Any]] = {}
        """The loader's state for a checkpoint at this many updates."""
        self._ended: Iterator[Any] | None = None

    def close(self) -> None:
        self._between_draws.close()
        self._scope.close()

    def _pace(self) -> list[int | None]:
        return [length_of(self.loader), self._accumulated, self._tracker.find_ranks().world_size]

    # Saving.

    def draw(self, updates: int, iterator: Iterator[Any], fetch: Callable[[], Any]) -> Any:
        """Have `fetch` draw all the batches of the next update. A checkpoint may come before that update, or after.

        At any other time, an iteration is a callback's look at the loader, which must leave the position alone.
        """
        if iterator is self._ended:  # the Trainer goes on asking a stream that has ended, up to max_steps times
            return fetch()
        self._between_draws.close()
        before = self.loader.state_dict()
        batches, items = fetch()
        after = self.loader.state_dict()
        self._between_draws.enter_context(self._tracker.aside())
        self._states = {updates: before, updates + 1: after} if batches else {updates: after}
        self._ended = None if batches else iterator
        return batches, items

    def save(self, folder: str, updates: int, is_epoch_cut_short: bool) -> None:
        state = self._states.get(updates) or self.loader.state_dict()
        saved = _Saved(state, updates, is_epoch_cut_short, self._pace(), self._extra_updates)
        torch.save({"version": _VERSION, **saved._asdict()}, Path(folder, _FILE))

    # Resuming.

    def load(self, folder: str) -> None:
        """A checkpoint from a run with another kind of loader has no state. `start` sees to that."""
        if not (path := Path(folder, _FILE)).exists():
            return
        try:
            self._saved = _read(path)
            self.loader.load_state_dict(self._saved.loader)
        except BatchMoveError as error:
            error.add_note(f"batchmove: raised while loading {path}. {_START_AFRESH}")
            raise

    def schedule(self, reckoned: TrainingValues) -> TrainingValues:
        """The Trainer's schedule, changed so that the epochs that are left are trained whole."""
        self._between_draws.enter_context(self._tracker.aside())
        if self._saved is not None:
            reckoned = self._resumed(reckoned, self._saved)
        inner = innermost(self.loader)
        if isinstance(inner, PlannedLoader) and has_rows(inner):  # the Trainer would count by its own batch size
            epochs = reckoned.max_updates / reckoned.updates_in_epoch
            return reckoned._replace(samples_in_all=reckoned.examples * epochs)
        return reckoned

    def _resumed(self, reckoned: TrainingValues, saved: _Saved) -> TrainingValues:
        cursor, accumulated = self._tracker.cursor, self._accumulated
        is_epoch_over = cursor.finished or saved.is_epoch_cut_short
        epoch = cursor.epoch + is_epoch_over
        if length_of(self.loader) is None:
            # The state may be from after the stream's last batch, and the Trainer stops if an epoch has had none.
            done = 0 if is_epoch_over or not cursor.is_in_mid_epoch else max(1, cursor.step // accumulated)
            done = min(done, saved.updates)
        else:
            left = reckoned.batches_in_epoch if is_epoch_over else steps_left(innermost(self.loader), cursor)
            assert left is not None
            done = (reckoned.batches_in_epoch - left) // accumulated
            by_epochs_end = saved.updates + math.ceil(left / accumulated)
            extra = by_epochs_end - (epoch + 1) * reckoned.updates_in_epoch
            self._extra_updates = saved.extra_updates if saved.pace == self._pace() else extra
            reckoned = self._with_extra_updates(reckoned)
        is_done = saved.updates >= reckoned.max_updates
        self._start = (reckoned.epochs, 0) if is_done else (epoch, done * accumulated)
        return reckoned

    def _with_extra_updates(self, reckoned: TrainingValues) -> TrainingValues:
        if self._args.max_steps <= 0:
            return reckoned._replace(max_updates=reckoned.max_updates + self._extra_updates)
        epochs = math.ceil((reckoned.max_updates - self._extra_updates) / reckoned.updates_in_epoch)
        return reckoned._replace(epochs=epochs)

    def start(self, epoch: int, batches: int) -> tuple[int, int]:
        """The epoch to begin with, and how many of its batches count as trained. It is given the Trainer's guess."""
        if self._start is not None:
            return self._start
        if batches:
            raise BatchMoveError(
                f"cannot resume in the middle of an epoch: the checkpoint has no {_FILE}, so it was not saved with "
                f"BatchMoveTrainerMixin and one of batchmove's loaders. {_START_AFRESH}"
            )
        return epoch, 0


def _read(path: Path) -> _Saved:
    try:
        entries = torch.load(path, weights_only=True)
        if entries.pop("version") == _VERSION:
            return _Saved(**entries)
    except Exception as error:  # torch raises many kinds for a file that was cut short
        raise BatchMoveError("the loader's state is damaged. Resume from an earlier checkpoint.") from error
    raise BatchMoveError("the loader's state is in the format of a later release. Upgrade batchmove.")
