"""Keep each sample's prediction once, on the host, and give a `BasePredictionWriter` the dataset rows of our loaders.

Lightning keeps what every `predict_step` returns, a filler's too. It moves that to the host with its own mover, which
leaves a plain object on the device and raises on a frozen dataclass. So the mixin does the keeping instead.
"""

import functools
from collections.abc import Callable
from typing import Any

from batchmove._core.errors import BatchMoveError
from batchmove._loaders.planned import PlannedLoader, has_rows, rows_in_step
from batchmove._loaders.prefetch import innermost
from batchmove._mover import mover_for, options_of
from batchmove._torch_compat import collectives_so_far
from batchmove.lightning import _compat, _fillers, _steps
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    if run.trainer.state.fn != "predict":
        return
    run.loader_watchers.append(functools.partial(_tell_rows, run))
    if run.can(_compat.PREDICTIONS):
        _Keeper(run)


def _tell_rows(run: Run, loader: Any) -> None:
    planned = innermost(loader)
    if not isinstance(planned, PlannedLoader) or not run.can(_compat.PREDICTION_INDICES):
        return

    def indices(original: Callable[[Any], Any], asked: Any) -> Any:
        return _RowsByStep(planned) if innermost(asked) is planned and has_rows(planned) else original(asked)

    run.wrap(run.trainer.predict_loop, _compat.BATCH_INDICES, indices)


class _RowsByStep:
    """Lightning asks for the rows of all steps, and takes one. A step's rows are sure only once it has been loaded."""

    def __init__(self, loader: PlannedLoader) -> None:
        self._loader = loader

    def __getitem__(self, step: int) -> list[int]:
        return rows_in_step(self._loader, step)


class _Keeper:
    """Keeps the predictions in Lightning's place, and in its lists."""

    def __init__(self, run: Run) -> None:
        self._run, self._loop = run, run.trainer.predict_loop
        self._is_wanted_by_a_writer = self._writer_talks = False
        self._made: list[tuple[int, Any]] = []  # the loader's number and the predictions, unless the step was a filler
        run.wrap(self._loop, _compat.PREDICT_BATCH, self._predict_batch)
        run.wrap(self._loop, _compat.NOTE_INDICES, self._note_indices)
        run.wrap(run.trainer.strategy, "predict_step", self._predict)
        for callback in run.trainer.callbacks:
            if isinstance(callback, _compat.package_of(run.trainer).callbacks.BasePredictionWriter):
                run.wrap(callback, "on_predict_batch_end", self._write)

    def _predict_batch(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with _compat.not_returning_predictions(self._loop):
            original(*args, **kwargs)
        made, self._made = self._made, []
        if made and (self._loop.return_predictions or self._is_wanted_by_a_writer):
            dataloader_idx, predictions = made[-1]
            _compat.kept_predictions(self._loop)[dataloader_idx].append(self._on_host(predictions))

    def _note_indices(self, original: Callable[[int, int], bool], batch_idx: int, dataloader_idx: int) -> bool:
        """Lightning is told that no writer wants the predictions, so that it keeps none itself."""
        (origin,) = _steps.origins_of(self._run.trainer, "predict", dataloader_idx, batch_idx)
        if not origin.is_filler():
            self._is_wanted_by_a_writer = original(batch_idx, dataloader_idx)
        return False

    def _predict(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        predictions = original(*args, **kwargs)
        step = _steps.current(self._run)
        if step is not None and not _fillers.is_filler(self._run):
            self._made.append((step.dataloader_idx, predictions))
        return predictions

    def _write(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A writer is not shown a filler. If it talks to the other ranks, they would then wait for it for ever."""
        if self._made:
            before = collectives_so_far()
            original(*args, **kwargs)
            self._writer_talks |= collectives_so_far() != before
        elif self._writer_talks:
            raise BatchMoveError(
                "this rank has no more predictions to write, but write_on_batch_end waits for all ranks at each step.\n"
                "Have each rank write its own, or gather them in write_on_epoch_end; or gather in the "
                "on_predict_batch_end of a plain Callback, which runs on every rank and can ask is_filler_step()."
            )

    def _on_host(self, predictions: Any) -> Any:
        """The user's handlers apply. The rules do not, since their patterns are for batches."""
        registry = options_of(self._run.rules().mover)["registry"]
        return mover_for({"registry": registry}).move(predictions, "cpu")
