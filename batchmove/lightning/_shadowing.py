"""Warn when a DataModule's transfer hook or rules hide the module's."""

from batchmove._core.errors import warn
from batchmove._core.paths import type_name
from batchmove.lightning._run import HOOK, Run, overrides
from batchmove.lightning._settings import rules_of


def attach(run: Run) -> None:
    module, datamodule = run.module, run.datamodule
    if datamodule is None or not overrides(datamodule, HOOK) or run.owners[-1] is not module:
        return
    ignored = "BatchMoveMixin" if module.batch_mover is None else "batch_mover"
    lost = f"Lightning calls only the DataModule's {HOOK}, so the {ignored} of {type_name(module)} is ignored"
    if len(run.owners) == 1:
        warn(
            f"{type_name(datamodule)} has its own hook. {lost}. Add BatchMoveMixin to it and "
            "call super() in that hook, or remove the hook."
        )
    elif len({repr(rules_of(owner).mover) for owner in run.owners if owner.batch_mover is not None}) > 1:
        warn(f"{type_name(datamodule)} has its own batch_mover. {lost}. Set batch_mover on only one of them.")
