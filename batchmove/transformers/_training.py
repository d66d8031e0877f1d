"""Keep the loader's state in the Trainer's checkpoints, and have a resume go on from it.

The Trainer finds its place by arithmetic: at `global_step` 25, with 10 updates in an epoch, it is halfway through epoch
2. That is wrong for a stream of unknown length, after a callback has ended an epoch early, and whenever the number of
ranks, of accumulated batches or of a sampler's batches has changed. The loader knows its place, so here the Trainer's
counts follow from that.

The Trainer counts *batches*, which the loader calls steps, and *updates* of the optimizer.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import BatchMoveError, UsageError
from batchmove._epochs.fingerprint import digest
from batchmove._loaders.base import steps_left, tracker_of
from batchmove._loaders.planned import PlannedLoader, has_rows, settled_length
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
    pace: str
    """A digest of all that `max_updates` depends on."""
    max_updates: int
    """The learning rate's schedule was made for so many. At the same pace, a resumed run must get the same."""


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
        self._max_updates = self.reckoned_epochs = 0
        self._states: dict[int, dict[str, Any]] = {}
        """The loader's state for a checkpoint at this many updates."""
        self._ended: Iterator[Any] | None = None

    def close(self) -> None:
        self._between_draws.close()
        self._scope.close()

    def _pace(self) -> str:
        state, args = self.loader.state_dict(), self._args
        size = length_of(self.loader) if isinstance(innermost(self.loader), IterableLoader) else state["data"]
        ranks = self._tracker.find_ranks().world_size
        return digest([size, state.get("settings"), ranks, self._accumulated, args.max_steps, args.num_train_epochs])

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
        saved = _Saved(state, updates, is_epoch_cut_short, self._pace(), self._max_updates)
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
        self._max_updates, self.reckoned_epochs = reckoned.max_updates, reckoned.epochs
        inner = innermost(self.loader)
        if isinstance(inner, PlannedLoader) and has_rows(inner):  # the Trainer would count by its own batch size
            epochs = reckoned.max_updates / reckoned.updates_in_epoch
            reckoned = reckoned._replace(samples_in_all=reckoned.examples * epochs)
        # As the Trainer does for a stream: `max_steps` ends the run, however many epochs that takes.
        return reckoned._replace(epochs=sys.maxsize) if self._args.max_steps > 0 else reckoned

    def _resumed(self, reckoned: TrainingValues, saved: _Saved) -> TrainingValues:
        cursor, batches = self._tracker.cursor, reckoned.batches_in_epoch
        is_epoch_over = cursor.finished or saved.is_epoch_cut_short
        epoch = cursor.epoch + is_epoch_over
        left = batches if is_epoch_over else steps_left(innermost(self.loader), cursor)
        if length_of(self.loader) is None or left is None:
            # The state may be from after the stream's last batch, and the Trainer stops if an epoch has had none.
            done = 0 if is_epoch_over or not cursor.is_in_mid_epoch else max(1, cursor.step // self._accumulated)
            done, last_update = min(done, saved.updates), reckoned.max_updates
        else:
            done = 0  # `begin_epoch` counts them
            last_update = self._last_update(saved.updates, epoch, batches, left)
        self._start = (sys.maxsize, 0) if saved.updates >= last_update else (epoch, done * self._accumulated)
        return reckoned._replace(max_updates=saved.max_updates if saved.pace == self._pace() else last_update)

    def _last_update(self, updates: int, epoch: int, batches: int, left: int) -> int:
        """Where the run ends, if `left` of this epoch's `batches` are still to come, and later epochs are as long."""
        if self._args.max_steps > 0:
            return int(self._args.max_steps)
        in_epoch = max(1, math.ceil(batches / self._accumulated))
        in_later_epochs: int = math.ceil(self._args.num_train_epochs * in_epoch) - (epoch + 1) * in_epoch
        return updates + math.ceil(left / self._accumulated) + in_later_epochs

    def begin_epoch(self, epoch: int, state: Any) -> dict[str, int]:
        """Count this epoch's batches, since a sampler may give more or fewer than the last time.

        Returns:
            The arguments of `Trainer._run_epoch` to replace. The end of the run is moved in the Trainer's `state`.
        """
        inner = innermost(self.loader)
        if length_of(self.loader) is None:
            return {}
        self.loader.set_epoch(epoch)
        batches = settled_length(inner) if isinstance(inner, PlannedLoader) else len(self.loader)
        cursor = self._tracker.cursor
        left = steps_left(inner, cursor) if cursor.epoch == epoch and cursor.is_in_mid_epoch else batches
        assert left is not None
        state.max_steps = self._last_update(state.global_step, epoch, batches, left)
        return {
            "steps_in_epoch": batches,
            "num_update_steps_per_epoch": math.ceil(batches / self._accumulated),
            "steps_trained_in_current_epoch": max(0, batches - left) // self._accumulated * self._accumulated,
        }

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
