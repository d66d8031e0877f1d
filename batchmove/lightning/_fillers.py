"""Keep a filler step out of every result.

Every rank takes the same number of steps, so that FSDP, per-step syncing and a user's own `all_gather` never wait in
vain. A rank whose batches have run out gets *fillers*, which repeat earlier ones: of three batches on two ranks, the
second rank's second step is a filler. With `on_error="skip"`, so is any batch that had no good sample, on one rank too.

The step and its hooks run as usual, but what it logs is left out here, what it gives to a Metric in `_metrics`, and
what it predicts in `_predictions`.
"""

import functools
from collections.abc import Callable
from typing import Any

from batchmove._core.errors import BatchMoveError
from batchmove._epochs import ranks
from batchmove._loaders.base import Loader, source_of, tracker_of
from batchmove._loaders.dataset.loader import skips_bad_samples
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import is_iterable
from batchmove._loaders.stream.loader import IterableLoader, with_agreed_length
from batchmove._torch_compat import hidden_from_dynamo
from batchmove.lightning import _compat, _metrics, _steps
from batchmove.lightning._logs_compat import Entry
from batchmove.lightning._run import Run, Step


def attach(run: Run) -> None:
    def look_at(wrapped: Any) -> None:
        loader = innermost(wrapped)
        if not isinstance(loader, Loader):
            return
        if not run.has_fillers and _may_give_fillers(loader):  # the usual run on one rank is spared the cost
            _Fillers(run)
        if isinstance(loader, IterableLoader) and run.trainer.world_size > 1:
            run.stay_in(with_agreed_length(loader), loader)

    run.loader_watchers.append(look_at)


def _may_give_fillers(loader: Any) -> bool:
    if not isinstance(loader, Loader):
        return not is_iterable(loader) and callable(loader)  # a function may return any loader
    is_shared = tracker_of(loader).find_ranks().world_size > 1
    return is_shared or skips_bad_samples(loader) or _may_give_fillers(innermost(source_of(loader)))


def is_filler(run: Run) -> bool:
    """Whether the running step only repeats a batch. In evaluation, it raises if only a part of the step does."""
    return run.has_fillers and _ask_loaders(run)


@hidden_from_dynamo
def _ask_loaders(run: Run) -> bool:
    step = _steps.current(run)
    if step is None:
        return False
    if step.is_filler is None:
        answers = _answers(run.trainer, step)
        if len(answers) > 1 and step.stage != "train":  # an epoch's mean over training steps is only a guide
            raise BatchMoveError(_mixed_step(step))
        step.is_filler = answers == {True}
    return step.is_filler


class _Fillers:
    """Keeps fillers out of logged values, and has the Metrics guarded while one runs."""

    def __init__(self, run: Run) -> None:
        for needs in (_compat.STEP_ORIGINS, _compat.LOGGED_VALUES, _compat.PREDICTIONS):
            run.require(needs)
        self._run, self._trainer = run, run.trainer
        self._guard = _metrics.FillerGuard(run, functools.partial(is_filler, run))
        self._is_guarding = self._has_just_looked = False
        self._has_peers = run.trainer.world_size > 1
        self._stand_ins: set[tuple[int, str]] = set()
        """The keys, with the id of their results, that hold a filler's value for want of a real one."""
        run.has_fillers = True
        run.at_step_start.append(self._start_step)
        run.at_step_end.append(self._end_step)
        for results in map(_compat.results_of, _compat.loops(run.trainer, _compat.LOGGING_LOOPS)):
            run.wrap(results, "update_metrics", functools.partial(self._log, results))
        if self._has_peers and ranks.world().connected:
            for loop in (*_compat.loops(run.trainer, _compat.EVALUATION_LOOPS), run.trainer.predict_loop):
                run.wrap(loop, "on_run_start", self._start_loop)

    def _start_loop(self, original: Callable[[], None]) -> None:
        """Prepare the Metrics that every rank is sure to have. For the others, `_synced_logs` asks the ranks."""
        original()
        is_before_any_data = self._trainer.state.fn != "fit"
        found = _metrics.find_metrics(self._run).values()
        _metrics.allow_uneven_states(
            metric for metric in found if is_before_any_data or getattr(metric, "dist_sync_on_step", False)
        )

    def _start_step(self, step: Step) -> None:
        """Looking for metrics takes time, so it is done only at the first of a series of fillers."""
        may_be_filler = step.drawn is not None or True in _answers(self._trainer, step)
        if not may_be_filler:
            step.is_filler = False
        is_first = not self._is_guarding or step.batch_idx == 0
        self._is_guarding, self._has_just_looked = may_be_filler, may_be_filler and is_first
        if self._has_just_looked:
            self._guard.guard_all()

    def _end_step(self) -> None:
        has_just_looked, self._has_just_looked = self._has_just_looked, False
        step = _steps.current(self._run) if has_just_looked else None
        if step is not None:
            self._guard.guard_new_ones(reset=_answers(self._trainer, step) == {True})

    def _log(self, results: Any, original: Callable[..., None], key: str, value: Any, weight: Any) -> None:
        if not is_filler(self._run):
            if (id(results), key) in self._stand_ins:
                self._stand_ins.remove((id(results), key))
                Entry(results[key]).clear_totals()
            original(key, value, weight)
            return
        entry = Entry(results[key])
        if entry.reduction == "metric":
            original(key, value, weight)
        elif self._has_nothing_better(entry):
            self._stand_ins.add((id(results), key))
            original(key, value, weight)
        else:
            with entry.keeping_totals():
                original(key, value, weight)
        # A filler is trained on like any batch, so in training the step's own values stand.
        if not self._trainer.training and not (self._has_peers and _is_synced_each_step(entry)):
            entry.set_step_value(None)

    def _has_nothing_better(self, entry: Entry) -> bool:
        """A rank with only fillers has no mean of its own. It keeps a filler's, since a checkpoint may monitor it."""
        return entry.is_empty and not (self._has_peers and entry.is_synced) and entry.reduction != "sum"


def _answers(trainer: Any, step: Step) -> set[bool]:
    """For each batch in the step's hands, whether it is a filler."""
    assert step.batch_idx is not None
    numbers = range(max(0, step.batch_idx + 1 - step.batches), step.batch_idx + 1)
    return {
        origin.is_filler()
        for number in numbers
        for origin in _steps.origins_of(trainer, step.stage, step.dataloader_idx, number)
        if not origin.is_outlasted
    }


def _is_synced_each_step(entry: Entry) -> bool:
    return bool(entry.metric.dist_sync_on_step) if entry.reduction == "metric" else entry.is_synced


def _mixed_step(step: Step) -> str:
    if step.batches > 1:
        what = f"this step drew {step.batches} batches at once"
        cure = "Log, update or return the results of each batch before you draw the next"
    else:
        what = "this step's batch has a part from each of several loaders"
        cure = 'Evaluate the loaders one after the other, with a list of them or CombinedLoader(..., mode="sequential")'
    return (
        f"cannot count each sample once: {what}, and only some are fillers, which repeat earlier batches so that every "
        f"rank takes the same number of steps. It is not known which of them a result comes from.\n{cure}."
    )
