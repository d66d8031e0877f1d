"""The note on an exception in a step, and the saved batch."""

import contextlib
import itertools
import os
import pathlib
import weakref
from collections.abc import Callable
from typing import Any

from batchmove._core.inspect import tensors_in
from batchmove._core.paths import type_name
from batchmove._diagnostics.explain import diagnose
from batchmove._diagnostics.saved import save_batch
from batchmove._loaders.base import Loader, describe_step
from batchmove._loaders.prefetch import batches_ahead, innermost
from batchmove._mover import Mover, routes_of
from batchmove.lightning import _compat
from batchmove.lightning._run import Run, Step


def attach(run: Run) -> None:
    if not run.can(_compat.FAILURE_NOTES):
        return
    host_batch = _HostBatch()

    def run_loop(original: Callable[[], Any]) -> Any:
        try:
            return original()
        except Exception as error:
            step, run.step = run.step, None  # so that the loop around this one adds no second note
            if step is not None:
                with contextlib.suppress(Exception):
                    _annotate(error, run, step, host_batch.get())
            raise

    def transfer(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if (moved := original(batch, *args, **kwargs)) is not batch:
            host_batch.hold(batch, moved, run.mover())
        return moved

    def hold_host_batches() -> None:
        leaves_host = run.trainer.strategy.root_device.type != "cpu" or run.has_own_transfer()
        if leaves_host and run.setting("failed_batch_dir") is not None:
            run.wrap(run.trainer.strategy, "batch_to_device", transfer)

    for loop in _compat.loops(run.trainer):
        run.wrap(loop, "run", run_loop)  # not `on_exception`, which a spawned rank never calls
    run.after_setup(hold_host_batches)
    run.on_end(host_batch.clear)


class _HostBatch:
    """The batch from before its transfer, in case the device fails so that the copy cannot be read."""

    def __init__(self) -> None:
        self._held: list[Any] = []
        self.clear = self._held.clear

    def hold(self, batch: Any, moved: Any, mover: Mover) -> None:
        """For as long as its copy lives."""
        self.clear()
        with contextlib.suppress(Exception):  # a handler's fault is for the move to report
            places = tensors_in(moved, routes_of(mover))
            if (place := next((place for place in places if not place.obj.is_cpu), None)) is not None:
                self._held += [batch, weakref.ref(place.obj, lambda _: self.clear())]

    def get(self) -> Any:
        return self._held[0] if self._held else None


def _annotate(error: Exception, run: Run, step: Step, host_batch: Any) -> None:
    """Each part is on its own, so that a fault in one loses neither the others nor the real error."""
    trainer, directory = run.trainer, run.setting("failed_batch_dir")
    context = {
        "rank": trainer.global_rank,
        "stage": str(getattr(trainer.state.stage, "value", trainer.state.stage)),
        "epoch": trainer.current_epoch,
        "batch": step.batch_idx,
        "dataloader": step.dataloader_idx,
    }
    told = {name: value for name, value in context.items() if value is not None and (value or name != "dataloader")}
    moment = ", before a batch's step began" if step.batch_idx is None else ""
    error.add_note(f"batchmove: raised on {', '.join(f'{name} {value}' for name, value in told.items())}{moment}.")
    with contextlib.suppress(Exception):
        for origin in _origins(trainer, step):
            error.add_note(f"batchmove: the batch came from {origin}.")
    for note in diagnose(error, step.batch, run.module, run.mover()):
        error.add_note(note)
    if directory is not None:
        error.add_note(_save(step.batch, host_batch, pathlib.Path(directory), context))


def _origins(trainer: Any, step: Step) -> list[str]:
    combined = _compat.combined_loader(trainer)
    loaders = [combined.flattened[step.dataloader_idx]] if _compat.is_sequential(combined) else combined.flattened
    ours = [loader for loader in loaders if isinstance(innermost(loader), Loader)]
    return [describe_step(innermost(loader), step.batch_idx, batches_ahead(loader)) for loader in ours]


def _save(batch: Any, host_batch: Any, directory: pathlib.Path, context: dict[str, Any]) -> str:
    step = "transfer" if context["batch"] is None else f"batch{context['batch']}"
    stem = "{stage}-epoch{epoch}-{step}-rank{rank}".format(step=step, **context)
    try:
        names = (f"{stem}{f'-{n}' if n else ''}.pt" for n in itertools.count())
        path = next(directory / name for name in names if not (directory / name).exists())
        which = "the batch"
        try:
            save_batch(batch, path, context)
        except RuntimeError:  # after a device-side assert, nothing can be read back from the device
            if host_batch is None:
                raise
            save_batch(host_batch, path, context)
            which = "the batch as it was before its transfer"
    except Exception as failure:
        # Any other message may come from the batch's own code, and quote a sample.
        reason = (isinstance(failure, OSError) and failure.strerror) or type_name(failure)
        return f"batchmove: could not save the batch in {os.fspath(directory)!r} ({reason})."
    return f"batchmove: saved {which}. Replay it with batchmove.load_batch({os.fspath(path)!r})."
