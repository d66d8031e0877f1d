"""Make Lightning work with an `IterableLoader` whose ranks have different numbers of batches.

The ranks agree on the length that Lightning sees. And in evaluation, a rank that has no batch takes part in syncing
the others' metrics, with no weight: Lightning syncs only what a rank has logged, so they would wait for it for ever.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from batchmove._core.errors import BatchMoveError
from batchmove._loaders import ranks
from batchmove._loaders.base import loader_engine
from batchmove._loaders.iterable_engine import IterableEngine
from batchmove._loaders.prefetch import innermost
from batchmove.lightning import _compat
from batchmove.lightning._run import Run

_NEUTRAL = {"max": -math.inf, "min": math.inf}


def attach(run: Run) -> None:
    watched: list[Any] = []

    def look_at(loader: Any) -> None:
        trainer, engine = run.trainer, loader_engine(loader := innermost(loader))
        if not isinstance(engine, IterableEngine) or trainer.world_size == 1:
            return
        is_evaluation = not (trainer.training or trainer.predicting)
        if is_evaluation and not engine.equal_steps and ranks.world().connected:
            if not run.can(_compat.IDLE_RANKS):
                return
            if (loop := _compat.evaluation_loop(trainer)) not in watched:
                watched.append(loop)
                _IdleRanks(run, loop)
        run.stay_in(engine.with_agreed_length(), loader)

    run.on_loader(look_at)


class _Report(NamedTuple):
    """Of a loader that a rank has just finished."""

    dataloader_idx: int | None
    metrics: list[_compat.SyncedMetric]


class _IdleRanks:
    """Lightning syncs a loader's metrics when a rank moves on from it. A rank that never began it catches up."""

    def __init__(self, run: Run, loop: Any) -> None:
        self._run, self._loop, self._results = run, loop, _compat.results_of(loop)
        self._ranks = ranks.world()._replace(device=run.trainer.strategy.root_device)
        self._sync: Callable[[], None] = getattr(loop, _compat.SYNC_LOADERS_METRICS)
        self._steps_synced = 0
        run.before(loop, "on_run_start", self._note_steps)
        run.wrap(loop, _compat.SYNC_LOADERS_METRICS, lambda original: self._finish_loader())
        run.before(loop, "on_run_end", lambda: self._catch_up(None))

    def _note_steps(self) -> None:
        self._steps_synced = self._loop.batch_progress.current.ready

    def _finish_loader(self) -> None:
        if self._loop.batch_progress.current.ready != self._steps_synced:
            self._note_steps()
            self._catch_up(_Report(self._results.dataloader_idx, _compat.synced_metrics(self._results)))
            self._sync()

    def _catch_up(self, mine: _Report | None) -> None:
        """Take part for each loader that another rank has finished, up to this rank's own."""
        while any(reports := self._ranks.exchange(mine)):
            due = min(filter(None, reports), key=lambda report: report.dataloader_idx or 0)
            if any(report is None or report.dataloader_idx != due.dataloader_idx for report in reports):
                _check_groups(due)
            if mine is not None and mine.dataloader_idx == due.dataloader_idx:
                return
            before, self._results.dataloader_idx = self._results.dataloader_idx, due.dataloader_idx
            for metric in due.metrics:
                self._log_nothing(metric)
            self._sync()
            self._results.dataloader_idx = before

    def _log_nothing(self, metric: _compat.SyncedMetric) -> None:
        arguments, device = metric.arguments, self._ranks.device
        if metric.dtypes is None:
            value, weight = self._run.module.get_submodule(arguments["metric_attribute"]), None
        else:
            neutral = _NEUTRAL.get(arguments["reduce_fx"].__name__, 0)
            value = torch.tensor(neutral, dtype=metric.dtypes[0], device=device)
            weight = torch.zeros((), dtype=metric.dtypes[1], device=device)
        self._results.log(value=value, batch_size=weight, sync_dist_fn=self._run.trainer.strategy.reduce, **arguments)


def _check_groups(report: _Report) -> None:
    if names := [metric.arguments["name"] for metric in report.metrics if metric.has_own_group]:
        raise BatchMoveError(
            f'with uneven="allow" a rank has no batch, and cannot tell the sync_dist_group of {names[0]!r}. Leave '
            f"sync_dist_group out, or give each of the {dist.get_world_size()} ranks a batch."
        )
