"""Tell our loaders what Lightning is about to do with them, when it starts or resumes a fit."""

import functools
import weakref
from typing import Any

from batchmove._loaders.base import Loader
from batchmove._loaders.prefetch import innermost
from batchmove.lightning import _compat, _resume
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    trainer = run.trainer
    ours_in_use = False

    def take_charge(loader: Any) -> None:
        nonlocal ours_in_use
        if isinstance(inner := innermost(loader), Loader) and trainer.training and run.can(_compat.RESUMING):
            ours_in_use = True
            _resume.prepare(trainer, inner, run.hands_over_iterator())
            run.on_end(functools.partial(_resume.release, weakref.ref(inner)))

    def start_again() -> None:
        """Reading `estimated_stepping_batches` starts the loaders before the checkpoint is restored."""
        if ours_in_use and trainer.ckpt_path is not None:
            for loader in _compat.combined_loader(trainer).flattened:
                take_charge(loader)
            _compat.start_train_loaders_again(trainer)

    def align() -> None:
        if ours_in_use:
            _resume.align(trainer, _compat.combined_loader(trainer).flattened)

    run.on_loader(take_charge)
    run.before(trainer.fit_loop, "run", start_again)
    run.before(trainer.strategy, "on_train_start", align)
