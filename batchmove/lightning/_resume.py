"""Keep Lightning's count of steps and epochs in line with the position of our training loaders.

While a fit runs, the loaders follow it, so that any checkpoint holds their place after the last trained batch.
When a fit resumes, Lightning's counters are set to that place.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from batchmove._core.errors import BatchMoveError, warn
from batchmove._loaders.base import LoaderEngine, loader_engine
from batchmove._loaders.engine import saved_position
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import length_of
from batchmove._loaders.trainer_epochs import FollowedEpochs
from batchmove.lightning import _compat, _fit_progress
from batchmove.lightning._fit_progress import Place, Stop
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    if _compat.missing_names(run.trainer, _compat.RESUMING):
        run.on_loader(functools.partial(_report_missing_names, run))
    else:
        _Fit(run)


def _report_missing_names(run: Run, loader: Any) -> None:
    if run.trainer.training and loader_engine(innermost(loader)):
        # A fit from the start is right without this feature. A resumed one would lose or repeat samples.
        run.can(_compat.RESUMING._replace(essential=run.trainer.ckpt_path is not None))


class _Fit:
    """It is the `Trainer` that `FollowedEpochs` asks."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._loop = run, run.trainer, run.trainer.fit_loop
        self._batches = self._loop.epoch_loop.batch_progress
        self._followed: dict[int, tuple[LoaderEngine, FollowedEpochs]] = {}  # by the index among the loaders
        self._resuming: Place | None = None
        self._lightning_would_load = False
        self._nothing_left = False
        self._is_setting_up = False
        self._step_draws = False  # the step takes `dataloader_iter`
        self._before_step: tuple[int, int] | None = None  # the steps that were ready, and the batches fetched
        self._watches_steps = False
        run.wrap(self._loop, "run", self._fit)
        run.wrap(self._loop, "setup_data", self._set_up)
        run.wrap(self._loop, _compat.LOAD_LOADER_STATES, self._load_states)
        run.wrap(self._loop, "on_save_checkpoint", self._save)
        run.on_end(self._release)

    def batches_trained(self) -> int:
        steps = self._batches.current
        if not self._step_draws:
            return int(steps.processed)
        if self._before_step is not None and steps.processed == self._before_step[0]:
            return self._before_step[1]
        return int(_compat.train_fetcher(self._trainer).fetched)

    def is_drawing(self) -> bool:
        steps = self._batches.current
        if self._before_step is None:
            return self._is_setting_up
        return bool(steps.started > steps.processed if self._step_draws else steps.ready == self._before_step[0])

    def _positions_to_load(self) -> list[Mapping[str, Any]]:
        return list(filter(None, map(saved_position, _compat.loader_states_to_load(self._trainer))))

    def _save(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A resumed job may stop again before its loaders have been given their states, as in the sanity check."""
        waiting = _compat.loader_states_to_load(self._trainer) if self._positions_to_load() else None
        return original() | ({_compat.SAVED_LOADER_STATES: list(waiting)} if waiting else {})

    def _fit(self, original: Callable[[], None]) -> None:
        if positions := self._positions_to_load():
            self._rewind(positions)
        if self._trainer.ckpt_path is not None or not self._followed:
            self._start_loaders()
        original()
        self._release()

    def _rewind(self, positions: list[Mapping[str, Any]]) -> None:
        steps = self._batches.current
        self._resuming = _fit_progress.find_place(self._loop, positions)
        self._lightning_would_load = self._loop.restarting
        if self._resuming.stop is Stop.BETWEEN_EPOCHS and steps.completed < steps.processed and self._loop.restarting:
            _compat.count_step_for_loggers(self._trainer)
        _fit_progress.go_to(self._loop, self._resuming)

    def _start_loaders(self) -> None:
        self._release()
        self._loop.setup_data()
        if not self._followed and self._engines():
            # Reading `estimated_stepping_batches` started the loaders before the checkpoint was restored.
            self._set_up(functools.partial(_compat.start_train_loaders_again, self._trainer))
        place, self._resuming = self._resuming, None
        if place is None or not self._followed or place.stop is Stop.BETWEEN_EPOCHS:
            return
        self._nothing_left = place.stop is Stop.AFTER_LAST_STEP
        for index, (_, epochs) in self._followed.items():
            if epochs.has_cycled:
                _compat.mark_as_cycled(_compat.train_loaders(self._trainer), index)
        if not self._nothing_left and not self._step_draws:
            self._fit_count_to_world_size()

    def _set_up(self, original: Callable[[], None]) -> None:
        self._is_setting_up = True
        try:
            original()
        finally:
            self._is_setting_up = False

    def _loaders(self) -> list[Any]:
        combined = _compat.train_loaders(self._trainer)
        return [] if combined is None else combined.flattened

    def _engines(self) -> dict[int, LoaderEngine]:
        engines = enumerate(loader_engine(innermost(loader)) for loader in self._loaders())
        return {index: engine for index, engine in engines if engine is not None}

    def _load_states(self, original: Callable[[], None]) -> None:
        """Lightning calls this whenever it has new training loaders, just before it begins to iterate them."""
        self._release()
        place = self._resuming
        if place is None:
            original()
        else:
            place = self._resuming = self._load_or_move_on(original, place)
            if place.stop is Stop.BETWEEN_EPOCHS:
                _compat.forget_restart(self._trainer)
        label = self._loop.epoch_progress.current.processed
        for index, engine in self._engines().items():
            epochs = engine.follow(self, repeats_first_epoch=self._trainer.overfit_batches > 0)
            self._followed[index] = engine, epochs
            if place is None and epochs.position.is_waiting_to_resume:
                epochs.enter_as_loaded(label)
            elif place is None or place.stop is Stop.BETWEEN_EPOCHS:
                epochs.enter(label)
        if self._followed and not self._watches_steps:
            self._watches_steps = True
            self._step_draws = "dataloader_iter" in inspect.signature(self._run.module.training_step).parameters
            self._run.wrap(self._loop.epoch_loop, "on_run_start", self._start_steps)
            self._run.wrap(self._loop.epoch_loop, "advance", self._step)

    def _load_or_move_on(self, load: Callable[[], None], place: Place) -> Place:
        """After an epoch that it has counted, Lightning lets a fit go on with other data, as for fine-tuning."""
        _compat.insist_on_restart(self._trainer)  # between epochs too, since the states hold the seeds
        try:
            load()
        except RuntimeError as error:
            if self._lightning_would_load:
                raise
            _compat.loader_states_to_load(self._trainer).clear()
            if place.stop is not Stop.BETWEEN_EPOCHS:
                reason = str(error).partition("\n")[0] if isinstance(error, BatchMoveError) else "the loaders differ."
                warn(f"the checkpoint stopped within epoch {place.epoch}, whose rest is skipped: {reason}")
                _fit_progress.go_to(self._loop, place := Place(Stop.BETWEEN_EPOCHS, place.epoch + 1))
        return place

    def _fit_count_to_world_size(self) -> None:
        """On another world size the epoch has another length, and Lightning stops when its own count gets there."""
        total, done = self._trainer.num_training_batches, self._batches.current.processed
        lengths = [length_of(loader) for loader in self._loaders()]
        if None in lengths:
            return
        pick = min if _compat.ends_with_shortest(_compat.train_loaders(self._trainer)) else max
        whole = pick(filter(None, lengths), default=0)
        deciding = [(engine, epochs.start) for i, (engine, epochs) in self._followed.items() if lengths[i] == whole]
        if not any(start.earlier or start.world_size != engine.find_ranks().world_size for engine, start in deciding):
            return
        left = pick(engine.steps_left(start) or 0 for engine, start in deciding)
        if total < whole:  # under `limit_train_batches`, the steps so far still count
            left = min(left, max(1, total - done))
        _fit_progress.set_steps_done(self._loop, max(0, total - left))

    def _start_steps(self, original: Callable[[Any], None], fetcher: Any) -> None:
        with contextlib.ExitStack() as scope:
            for _, epochs in self._followed.values():
                scope.enter_context(epochs.starting(self._batches.current.ready))
            self._set_up(functools.partial(original, fetcher))

    def _step(self, original: Callable[[Any], None], fetcher: Any) -> None:
        steps = self._batches.current
        is_over, self._nothing_left = self._nothing_left, False
        if is_over:
            _compat.empty_fetcher(fetcher)
        self._before_step = steps.ready, fetcher.fetched
        try:
            original(fetcher)
        except StopIteration:
            self._before_step = None
            raise
        except BaseException:
            if steps.processed == self._before_step[0] and not is_over:
                self._batches.is_last_batch = False  # that batch was not trained, so the epoch is not over
            raise
        self._before_step = None

    def _release(self) -> None:
        for engine, _ in self._followed.values():
            engine.release()
        self._followed, self._before_step = {}, None
