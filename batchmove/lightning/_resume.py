"""Have a resumed fit go on from the exact batch, however it stopped.

Lightning saves a loader's state as it is, which may be batches ahead of what the weights have learnt from. And it
resumes by counters of its own, which may disagree with that state. So:

- While a fit runs, our training loaders *follow* it. They ask `_FollowedFit` how many steps have been learnt from, and
  any checkpoint holds their place after the last of those.
- When a fit resumes, `_fit` has Lightning's counters set to the loaders' place (`_rewind`). It then has the loaders set
  up (`_start_loaders`), in the course of which Lightning calls `_load_states`.

A *label* is Lightning's number for an epoch. `_fit_progress` does the work on the counters.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from batchmove._epochs.trainer_epochs import FollowedEpochs, Progress
from batchmove._loaders.base import Loader, inherit, saved_position, state_at, steps_left, tracker_of
from batchmove._loaders.planned import OtherSplit
from batchmove._loaders.prefetch import innermost, is_resumable
from batchmove._loaders.sources import length_of
from batchmove.lightning import _compat, _epoch_lengths, _fit_progress
from batchmove.lightning._fit_progress import LearntSteps, StepStart, Stop, Stopped
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    if _compat.missing_names(run.trainer, _compat.RESUMING):
        run.loader_watchers.append(functools.partial(_report_missing_names, run))
    else:
        _FollowedFit(run)


def _report_missing_names(run: Run, loader: Any) -> None:
    if run.trainer.training and isinstance(innermost(loader), Loader):
        # A fit from the start is right without this feature. A resumed one would lose or repeat samples.
        run.can(_compat.RESUMING._replace(essential=run.trainer.ckpt_path is not None))


class _FollowedFit:
    """Wraps the fit loop. Its public methods are those of the `Trainer` protocol, which `FollowedEpochs` asks."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._loop = run, run.trainer, run.trainer.fit_loop
        self._batches = self._loop.epoch_loop.batch_progress
        self._followed: dict[int, tuple[Loader, FollowedEpochs]] = {}  # by the index among the loaders
        self._resuming: Stopped | None = None
        """Where the checkpoint's fit stopped, from the rewind until the loaders have started."""
        self._nothing_left = False
        """Whether the resumed epoch has no more steps, and only its end is to come."""
        self._is_setting_up = False
        self._learnt = LearntSteps(run.trainer)
        self._loaded_in = 0
        """The label of the epoch in which Lightning last asked for the loaders."""
        self._standing_states: list[Any] = []
        """What a checkpoint gets, while the loaders' own states would be wrong."""
        self._watches_steps = False
        run.wrap(self._loop, "run", self._fit)
        run.wrap(self._loop, "setup_data", self._set_up_data)
        run.wrap(self._loop, _compat.LOAD_LOADER_STATES, self._load_states)
        run.wrap(self._loop, "on_save_checkpoint", self._save)
        run.on_end(self._release)

    def steps_finished(self) -> int:
        steps, running = self._batches.current, self._learnt.running
        if not self._learnt.step_draws:
            return int(steps.processed)
        if running is not None and steps.processed == running.steps:
            return running.fetched
        return int(_compat.train_fetcher(self._trainer).fetched)

    def progress(self, label: int) -> Progress:
        return Progress(*self._learnt.in_epoch(label), self._loaded_in)

    def is_evaluating(self) -> bool:
        return not self._trainer.training

    def is_drawing(self) -> bool:
        steps, running = self._batches.current, self._learnt.running
        if running is None:
            return self._is_setting_up
        return bool(steps.started > steps.processed if self._learnt.step_draws else steps.ready == running.steps)

    def _positions_to_load(self) -> list[Mapping[str, Any]]:
        return list(filter(None, map(saved_position, _compat.loader_states_to_load(self._trainer))))

    def _save(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A resumed job may stop again before its loaders have been given their states, as in the sanity check."""
        if self._learnt.note_running_step():
            self._standing_states = []
        states = self._standing_states
        if not states and self._positions_to_load():
            states = _compat.loader_states_to_load(self._trainer)
        return original() | ({_compat.SAVED_LOADER_STATES: list(states)} if states else {})

    def _states_now(self) -> list[Any]:
        return list(self._loop.on_save_checkpoint().get(_compat.SAVED_LOADER_STATES, ()))

    def _set_up_data(self, original: Callable[[], None]) -> None:
        """For a moment Lightning has new loaders that know nothing yet, and a signal may save a checkpoint then."""
        standing = self._standing_states
        may_reload = self._followed and self._trainer.reload_dataloaders_every_n_epochs
        if may_reload or self._positions_to_load():
            self._standing_states = self._states_now()
        self._set_up(original)
        self._standing_states = standing

    def _fit(self, original: Callable[[], None]) -> None:
        for state in _compat.loader_states_to_load(self._trainer):
            if "signs" in (saved_position(state) or ()):  # it was saved without the mixin
                _fit_progress.give_back_untrained_batch(self._loop, state["position"])
        if positions := self._positions_to_load():
            self._rewind(positions)
        self._standing_states = []
        is_resumed = self._trainer.ckpt_path is not None or positions
        if is_resumed or not self._followed:
            self._start_loaders()
        original()
        self._release()

    def _rewind(self, positions: list[Mapping[str, Any]]) -> None:
        steps, saved = self._batches.current, positions[0].get("trainer")
        if saved is not None:
            _fit_progress.count_only_trained(self._loop, Progress(**saved))
        self._resuming = _fit_progress.find_place(self._loop, positions)
        was_saved_in_batch_end = steps.completed < steps.processed and self._loop.restarting
        if was_saved_in_batch_end and self._resuming.stop is Stop.BETWEEN_EPOCHS:
            _compat.count_step_for_loggers(self._trainer)  # Lightning would, if it went on with that epoch
        _fit_progress.go_to(self._loop, self._resuming)
        self._loaded_in = self._resuming.epoch if saved is None else saved["loaded_in"]

    def _reloads_at(self, place: Stopped) -> bool:
        """Whether the unbroken fit would go on with new loaders."""
        every = self._trainer.reload_dataloaders_every_n_epochs
        if place.stop is not Stop.BETWEEN_EPOCHS or not every:
            return False
        return bool(every == 1 or place.epoch - self._loaded_in >= every)

    def _set_up_as_before(self, place: Stopped) -> None:
        """Ask for the loaders in the name of the epoch in which the unbroken fit did, since they may depend on it."""
        epochs = self._loop.epoch_progress.current
        if self._trainer.reload_dataloaders_every_n_epochs > 1 and not self._reloads_at(place):
            epochs.processed = epochs.completed = self._loaded_in
        try:
            self._loop.setup_data()
        finally:
            epochs.processed = epochs.completed = place.epoch

    def _start_loaders(self) -> None:
        """Set the loaders up before Lightning would, since its counters may have to be fitted to them."""
        self._release()
        if self._resuming is None:
            self._loop.setup_data()
        else:
            self._set_up_as_before(self._resuming)
        if not self._followed and self._ours():
            # Reading `estimated_stepping_batches` started the loaders before the checkpoint was restored.
            self._set_up(functools.partial(_compat.start_train_loaders_again, self._trainer))
        place, self._resuming = self._resuming, None
        if place is None or not self._followed or place.stop is Stop.BETWEEN_EPOCHS:
            return
        _epoch_lengths.recount_training(self._trainer)
        self._nothing_left = place.stop is Stop.AFTER_LAST_STEP
        for index, (_, epochs) in self._followed.items():
            if epochs.has_cycled:
                _compat.mark_as_cycled(_compat.loaders_of(self._trainer, "train"), index)
        if not self._nothing_left and not self._learnt.step_draws:
            self._fit_count_to_world_size()
        self._learnt.note_all(self._nothing_left)

    def _set_up(self, original: Callable[[], None]) -> None:
        """Batches that are drawn during this call are Lightning's own reading ahead, and not a user's look."""
        self._is_setting_up = True
        try:
            original()
        finally:
            self._is_setting_up = False

    def _loaders(self) -> list[Any]:
        combined = _compat.loaders_of(self._trainer, "train")
        return [] if combined is None else combined.flattened

    def _ours(self) -> dict[int, Loader]:
        loaders = enumerate(map(innermost, self._loaders()))
        return {index: loader for index, loader in loaders if isinstance(loader, Loader)}

    def _load_states(self, original: Callable[[], None]) -> None:
        """Lightning calls this whenever it has new training loaders, just before it begins to iterate them."""
        earlier = {index: state_at(loader, None) for index, (loader, _) in self._followed.items()}
        self._release()
        place = self._resuming
        if place is None:
            self._pass_seeds_on(earlier)
            original()
        else:
            self._load_or_move_on(original, place)
            if place.stop is Stop.BETWEEN_EPOCHS:
                _compat.forget_restart(self._trainer)
        self._loaded_in = self._loop.epoch_progress.current.processed
        label = self._loaded_in if place is None else place.epoch
        self._learnt.begin_at(label, 0 if place is None else self._batches.current.ready)
        for index, loader in self._ours().items():
            epochs = tracker_of(loader).follow(self, repeats_first_epoch=self._trainer.overfit_batches > 0)
            self._followed[index] = loader, epochs
            if place is None and epochs.position.is_waiting_to_resume:
                epochs.enter_as_loaded(label)
            elif place is None or place.stop is Stop.BETWEEN_EPOCHS:
                epochs.enter(label)
        if self._followed and not self._watches_steps:
            self._watches_steps = True
            self._learnt.step_draws = self._run.hands_over_iterator("train")
            self._run.wrap(self._loop.epoch_loop, "on_run_start", self._start_steps)
            self._run.wrap(self._loop.epoch_loop, "advance", self._step)

    def _pass_seeds_on(self, states: Mapping[int, Mapping[str, Any]]) -> None:
        """Reloaded loaders keep their forerunners' seeds. Those drawn after a resume would be other ones."""
        for index, loader in self._ours().items() if states else ():
            inherit(loader, states.get(index) or {"seed": states[min(states)]["seed"] // 2 + index})

    def _load_or_move_on(self, load: Callable[[], None], place: Stopped) -> None:
        """Between epochs a fit may go on with other data: reloaded, or for fine-tuning. Within one, it may not."""
        states = _compat.loader_states_to_load(self._trainer)
        stateful = [index for index, loader in enumerate(self._loaders()) if is_resumable(loader)]
        ours = {index: state for index, state in zip(stateful, states, strict=False) if saved_position(state)}
        if self._reloads_at(place):
            self._pass_seeds_on(ours)
            states.clear()
            return
        _compat.insist_on_restart(self._trainer)  # between epochs too, since the states hold the seeds
        try:
            load()
        except RuntimeError as error:
            if place.stop is not Stop.BETWEEN_EPOCHS or isinstance(error, OtherSplit):
                raise
            self._pass_seeds_on(ours)
            states.clear()

    def _fit_count_to_world_size(self) -> None:
        """On another world size the epoch has another length, and Lightning stops when its own count gets there."""
        total, done = self._trainer.num_training_batches, self._batches.current.processed
        lengths = [length_of(loader) for loader in self._loaders()]
        if None in lengths:
            return
        pick = min if _compat.mode_of(_compat.loaders_of(self._trainer, "train")) == "min_size" else max
        whole = pick(filter(None, lengths), default=0)
        deciding = [(loader, epochs.start) for i, (loader, epochs) in self._followed.items() if lengths[i] == whole]
        world_sizes = [(start.world_size, tracker_of(loader).find_ranks().world_size) for loader, start in deciding]
        has_changed_before = any(start.earlier for _, start in deciding)
        if not has_changed_before and all(saved == present for saved, present in world_sizes):
            return
        left = pick(steps_left(loader, start) or 0 for loader, start in deciding)
        if total < whole:  # under `limit_train_batches`, the steps so far still count
            left = min(left, max(1, total - done))
        _fit_progress.set_steps_done(self._loop, max(0, total - left))

    def _start_steps(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self._learnt.note_all(self._nothing_left)
        with contextlib.ExitStack() as scope:
            for _, epochs in self._followed.values():
                scope.enter_context(epochs.starting(self._batches.current.ready))
            self._set_up(functools.partial(original, fetcher))
        _epoch_lengths.recount_training(self._trainer)

    def _step(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Around Lightning's `advance`, which draws one batch and trains on it."""
        learnt = self._learnt
        is_over, self._nothing_left = self._nothing_left, False
        if is_over:
            _compat.empty_fetcher(fetcher)
        learnt.running = StepStart(self._batches.current.ready, fetcher.fetched, self._trainer.global_step)
        try:
            original(fetcher)
        except StopIteration:
            if learnt.has_gradients_waiting:  # Lightning did not see the end coming, and keeps them for the next epoch
                self._standing_states = self._states_now()
            else:
                learnt.note_all(is_epoch_over=True)
            raise
        finally:
            if learnt.note_running_step():
                self._standing_states = []
            learnt.running = None

    def _release(self) -> None:
        for loader, _ in self._followed.values():
            tracker_of(loader).release()
        self._followed, self._learnt.running = {}, None
