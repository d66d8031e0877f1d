"""Have what is logged with `sync_dist=True` reduced by name, and not by position.

Lightning runs one collective for each logged name, in the order in which this rank first met them. If rank 0 logs
"cat" and rank 1 logs "dog", the two are averaged together, and a rank with fewer names leaves the others waiting.

So the ranks hold `_meetings` before Lightning would sync. They meet whenever a loader or an epoch ends, whether or not
they have logged anything. Within a step, only a rank that has a per-step value to sync asks for a meeting.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from batchmove._epochs import ranks
from batchmove.lightning import _compat
from batchmove.lightning._logs_compat import Entry
from batchmove.lightning._meetings import Meetings, Moment, Stage
from batchmove.lightning._run import Run, overrides


def attach(run: Run) -> None:
    @functools.cache  # once
    def begin() -> None:
        # A Trainer on one device may run inside a process group, and under XLA there is none.
        world = ranks.world()
        if world.connected and world.world_size == run.trainer.world_size:
            run.require(_compat.LOGGED_VALUES)
            _Schedule(run, Meetings(run, world._replace(device=run.trainer.strategy.root_device)))

    if run.trainer.world_size > 1 and run.trainer.state.fn != "predict":
        run.after_setup(begin)
        # `estimated_stepping_batches` sets the loaders up earlier, and `_fillers` must wrap the results after we have.
        run.on_loader(lambda loader: begin())


class _Schedule:
    """Holds the meetings at the right places in Lightning's loops."""

    def __init__(self, run: Run, meetings: Meetings) -> None:
        self._run, self._meetings, self._trainer = run, meetings, run.trainer
        self._steps = 0  # since a loader or an epoch last ended
        self._has_ended_epoch = False
        for loop in _compat.logging_loops(run.trainer):
            results = _compat.results_of(loop)
            run.wrap(results, "update_metrics", functools.partial(self._log, results))
            run.wrap(results, "metrics", self._read)
            run.before(loop.batch_progress, "increment_processed", functools.partial(self._in_step, 0))
        connector = _compat.logger_connector(run.trainer)
        run.before(connector, "on_batch_end", self._end_step)
        run.before(connector, "on_epoch_end", self._end_epoch)
        self._watch_training()
        for loop in _compat.evaluation_loops(run.trainer):
            run.wrap(loop, "run", functools.partial(self._evaluate, loop))
            run.before(loop, "on_run_end", self._end_evaluation_steps)
            meetings.store_outputs[id(_compat.results_of(loop))] = getattr(loop, _compat.STORE_LOADER_OUTPUTS)
            run.wrap(loop, _compat.STORE_LOADER_OUTPUTS, lambda original: self._end_loader())

    def _watch_training(self) -> None:
        """Checkpoints and early stopping read the values after the other callbacks' hooks, and the module's."""

        def after_hook(original: Callable[[], None]) -> None:
            original()
            self._among_epoch_hooks()

        self._run.before(self._trainer.fit_loop, "on_advance_end", self._end_training_steps)
        hooks: dict[str, Callable[..., None]] = {"on_train_epoch_end": lambda *_: self._among_epoch_hooks()}
        if overrides(self._run.module, "on_train_batch_end"):  # the step then ends after the checkpoints' hooks
            hooks["on_train_batch_end"] = lambda *_: self._in_step(1)
        else:
            self._run.at_step_end.append(functools.partial(self._in_step, 1))
        self._run.add_callback(hooks)
        if overrides(self._run.module, "on_train_epoch_end"):
            self._run.wrap(self._run.module, "on_train_epoch_end", after_hook)

    def _log(self, results: Any, original: Callable[..., None], key: str, value: Any, weight: Any) -> None:
        entry = Entry(results[key])
        if not (entry.on_step and isinstance(value, torch.Tensor) and entry.is_synced):
            original(key, value, weight)
            return
        with entry.unsynced():
            original(key, value, weight)
        self._meetings.add_step_value(key, entry, counts=self._trainer.training or not self._run.is_filler())

    def _read(self, original: Callable[[bool], Any], on_step: bool) -> Any:
        waiting = math.inf
        while not on_step and 0 < len(unreduced := self._meetings.unreduced()) < waiting:
            waiting = len(unreduced)
            self._meetings.hold(Moment(Stage.READING))
        return original(on_step)

    def _in_step(self, moment: int) -> None:
        if self._meetings.step_values:
            phase = Stage.TRAINING if self._trainer.training else Stage.EVALUATING
            self._meetings.hold_for_step(Moment(phase, self._dataloader_idx(), self._steps, moment))

    def _end_step(self) -> None:
        self._in_step(2)
        self._steps += 1

    def _dataloader_idx(self) -> int:
        return _compat.running_results(self._trainer).dataloader_idx or 0

    def _end_loader(self) -> None:
        self._in_step(2)  # a step that ran out of batches to draw has had no end
        self._steps = 0
        self._meetings.hold(Moment(Stage.EVALUATING, self._dataloader_idx()))
        _compat.end_steps(self._trainer)

    def _end_training_steps(self) -> None:
        self._in_step(2)
        self._among_epoch_hooks()

    def _end_evaluation_steps(self) -> None:
        _compat.running_results(self._trainer).dataloader_idx = None  # as Lightning is about to
        self._among_epoch_hooks()

    def _among_epoch_hooks(self) -> None:
        self._meetings.hold(Moment(Stage.EPOCH_HOOKS))

    def _end_epoch(self) -> None:
        self._steps, self._has_ended_epoch = 0, True
        self._meetings.hold(Moment(Stage.EPOCH_END))

    def _evaluate(self, loop: Any, original: Callable[[], Any]) -> Any:
        """Lightning skips the whole loop on a rank whose loaders have a length of 0. The others wait for that rank."""
        self._steps, self._has_ended_epoch = 0, False
        outputs = original()
        if not self._has_ended_epoch:
            self._end_epoch()
            _compat.results_of(loop).reset()
        return outputs
