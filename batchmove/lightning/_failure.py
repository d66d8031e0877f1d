"""Say which batch a step had when it raised, and save that batch.

A traceback from step 40,000 names a line of the model, but not the data that broke it. So the exception gets notes with
the rank, the epoch, the dataset rows and what is odd about the batch. With `failed_batch_dir`, the batch is saved too.
"""

import contextlib
import itertools
import os
import pathlib
import traceback
from collections.abc import Callable
from typing import Any

from batchmove._core.errors import BatchMoveError, UsageError, quoted
from batchmove._core.paths import escape, type_name
from batchmove._diagnostics.explain import diagnose
from batchmove._diagnostics.saved import save_batch
from batchmove._loaders.base import Loader, describe_step
from batchmove._loaders.prefetch import batches_ahead, innermost
from batchmove.lightning import _compat
from batchmove.lightning._run import Run, Step
from batchmove.lightning._transfer import Transfer


def attach(run: Run, transfer: Transfer) -> None:
    def run_loop(original: Callable[[], Any]) -> Any:
        try:
            return original()
        except Exception as error:
            step, run.step = run.step, None  # so that the loop around this one adds no second note
            if step is not None:
                with contextlib.suppress(Exception):
                    _annotate(error, run, step, transfer.host_batch.get())
            raise

    run.after_setup(lambda: _directory(run))  # so that a bad one is refused now, and not when it is needed
    if run.can(_compat.FAILURE_NOTES):
        for loop in _compat.loops(run.trainer):
            run.wrap(loop, "run", run_loop)  # not `on_exception`, which a spawned rank never calls


def _directory(run: Run) -> pathlib.Path | None:
    given = run.setting("failed_batch_dir")
    if given is None or given is False:
        return None
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"failed_batch_dir must be the path of a directory, or None, not {quoted(given)}.")
    return pathlib.Path(given)


def _annotate(error: Exception, run: Run, step: Step, host_batch: Any) -> None:
    """Each part is on its own, so that a fault in one loses neither the others nor the real error."""
    trainer = run.trainer
    context = {
        "rank": trainer.global_rank,
        "stage": str(getattr(trainer.state.stage, "value", trainer.state.stage)),
        "epoch": trainer.current_epoch,
        "batch": step.batch_idx,
        "dataloader": step.dataloader_idx,
    }
    told = {name: value for name, value in context.items() if value is not None and (name, value) != ("dataloader", 0)}
    moment = ", before a batch's step began" if step.batch_idx is None else ""
    error.add_note(f"batchmove: raised on {', '.join(f'{name} {value}' for name, value in told.items())}{moment}.")
    with contextlib.suppress(Exception):
        for origin in _origins(trainer, step):
            error.add_note(f"batchmove: the batch came from {origin}.")
    for note in diagnose(error, step.batch, run.module, run.mover()):
        error.add_note(note)
    if (directory := _directory(run)) is not None:
        error.add_note(_save(step.batch, host_batch, directory, context, error))


def _origins(trainer: Any, step: Step) -> list[str]:
    combined = _compat.loaders_of(trainer)
    is_from_one = _compat.mode_of(combined) == "sequential"
    loaders = [combined.flattened[step.dataloader_idx]] if is_from_one else combined.flattened
    ours = [loader for loader in loaders if isinstance(innermost(loader), Loader)]
    return [describe_step(innermost(loader), step.batch_idx, batches_ahead(loader)) for loader in ours]


def _save(batch: Any, host_batch: Any, directory: pathlib.Path, context: dict[str, Any], error: Exception) -> str:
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
        return f"batchmove: could not save the batch in {os.fspath(directory)!r} ({_reason(failure, error)})."
    return f"batchmove: saved {which}. Replay it with batchmove.load_batch({os.fspath(path)!r})."


def _reason(failure: Exception, steps_error: Exception) -> str:
    """Why saving failed. A message from the batch's own code may quote a sample, so that one is left out."""
    cause: BaseException | None = failure
    while cause is not None and cause is not steps_error:  # on a full disk, torch goes on to raise one of its own
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__context__
    *_, (frame, _) = traceback.walk_tb(failure.__traceback__)
    is_raised_in_a_library = frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "batchmove")
    if isinstance(failure, RuntimeError) and not isinstance(failure, BatchMoveError) and is_raised_in_a_library:
        return f"{type_name(failure)}: {escape(str(failure).partition(chr(10))[0]):.200}"
    return f"{type_name(failure)} in {frame.f_code.co_qualname}"
