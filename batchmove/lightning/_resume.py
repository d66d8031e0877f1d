"""Keep Lightning's count of steps and epochs in line with the position of our loaders."""

import weakref
from typing import Any

from batchmove._loaders.base import Loader
from batchmove._loaders.iterable import length_of
from batchmove._loaders.prefetch import innermost


def ours_among(loaders: list[Any]) -> list[Loader]:
    return [loader for loader in map(innermost, loaders) if isinstance(loader, Loader)]


def prepare(trainer: Any, loader: Loader, hands_over_iterator: bool) -> None:
    """Before Lightning loads the loader's state and draws from it."""
    progress, epochs = trainer.fit_loop.epoch_loop.batch_progress, trainer.fit_loop.epoch_progress.current
    # Saved within the last step of an epoch, which Lightning is about to count as done.
    just_ended = progress.is_last_batch and progress.total.completed < progress.total.processed
    has_length = length_of(loader) is not None or isinstance(trainer.limit_train_batches, int)
    loader._position.prepare(
        epochs.processed + (just_ended and trainer.fit_loop.restarting and epochs.processed < epochs.ready),
        continues=not progress.is_last_batch,
        reads_ahead=not has_length and not hands_over_iterator,
        repeats=trainer.overfit_batches > 0,
    )


def release(loader: "weakref.ref[Loader]") -> None:
    if (alive := loader()) is not None:
        alive._position.release()


def align(trainer: Any, loaders: list[Any]) -> None:
    """After it has loaded the state, and before the first step."""
    loop = trainer.fit_loop
    ours = ours_among(loaders)
    if not loop.restarting or not ours:
        return
    progress = loop.epoch_loop.batch_progress
    epochs = loop.epoch_progress.current
    if progress.is_last_batch and epochs.processed >= epochs.ready:
        # The saved epoch is over and counted. Left alone, Lightning would spend the next one on finding that out.
        progress.total.completed = progress.total.processed
        progress.reset_on_run()
        loop.epoch_loop.reset_restart_stage()
    elif len(loaders) == 1 and (left := ours[0]._steps_left()) is not None and (steps := length_of(ours[0])):
        # On another world size the epoch has another length, and Lightning stops when its own count gets there.
        shift = max(0, steps - left) - progress.current.ready
        for count in ("ready", "started", "processed", "completed"):
            setattr(progress.current, count, max(0, getattr(progress.current, count) + shift))
