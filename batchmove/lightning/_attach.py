"""Begin a `Run` when the Trainer starts, attach the features to it, and end it when the Trainer tears down."""

import functools
from collections.abc import Callable
from typing import Any

from batchmove.lightning import (
    _compat,
    _example_input,
    _failure,
    _fillers,
    _host_batches,
    _logging,
    _origins,
    _precision,
    _predictions,
    _prefetch,
    _resume,
    _shadowing,
    _sharding,
    _steps,
    _synced_logs,
    _wrappers,
)
from batchmove.lightning._replacing import Replacement
from batchmove.lightning._run import Run

# A later feature's wrappers are the outer ones: `_sharding` sees a loader before `_resume` does.
FEATURES: list[Callable[[Run], None]] = [
    _origins.attach,
    _shadowing.attach,
    _precision.attach,
    _example_input.attach,
    _wrappers.attach,
    _logging.attach,
    _resume.attach,
    _predictions.attach,
    _fillers.attach,
    _synced_logs.attach,
    _sharding.attach,
    _host_batches.attach,
    _prefetch.attach,
    _failure.attach,
    _steps.attach,
]

RUNS: dict[int, Run] = {}
"""By the id of the module or DataModule, which stays free of anything unpicklable."""

_FIRST_CALL = "setup_environment"  # the strategy's first task in a run, in every process


def expect_run(trainer: Any, mixin: type) -> None:
    """Begin a run when this Trainer next starts."""
    if not _compat.is_trainer(trainer):
        return
    strategy = trainer.strategy
    if isinstance(_compat.method(trainer, strategy, _FIRST_CALL), Replacement):
        return

    def begin(original: Callable[[], None]) -> None:
        waiting.undo()
        _begin(trainer, mixin)
        original()

    waiting = Replacement(strategy, _FIRST_CALL, begin)


def _begin(trainer: Any, mixin: type) -> None:
    for unfinished in [run for run in RUNS.values() if run.trainer is trainer]:
        unfinished.end()  # an `on_exception` hook raised, so Lightning did not tear down
    run = Run(trainer, mixin)
    if not run.owners:
        return
    for key in map(id, run.owners):
        # A callback may run the module in a Trainer of its own, and then the outer run goes on.
        run.on_end(
            functools.partial(RUNS.update, {key: RUNS[key]}) if key in RUNS else functools.partial(RUNS.pop, key)
        )
        RUNS[key] = run
    run.before(trainer.strategy, "teardown", run.end)
    run.rules()  # so that a bad `batch_mover` is refused at once
    for attach in FEATURES:
        attach(run)
