"""The note on an exception in a step, and the saved batch."""

import contextlib
import itertools
import os
import pathlib
from typing import Any

from batchmove._core.paths import escape, type_name
from batchmove._diagnostics.explain import diagnose
from batchmove._diagnostics.saved import save_batch
from batchmove._loaders.base import Loader
from batchmove._loaders.prefetch import batches_ahead, innermost
from batchmove._mover import Mover
from batchmove.lightning import _internals


def annotate(error: Exception, trainer: Any, mover: Mover, directory: Any, host_batch: Any) -> None:
    """Each part is on its own, so that a fault in one loses neither the others nor the real error."""
    step = _internals.failing_step(error)
    if step is None:
        return
    context = {
        "rank": trainer.global_rank,
        "stage": str(getattr(trainer.state.stage, "value", trainer.state.stage)),
        "epoch": trainer.current_epoch,
        "batch": step.batch_idx,
        "dataloader": step.dataloader_idx,
    }
    place = ", ".join(f"{name} {value}" for name, value in context.items() if name != "dataloader" or value)
    error.add_note(f"batchmove: raised on {place}.")
    with contextlib.suppress(Exception):
        for origin in _origins(trainer, step.dataloader_idx):
            error.add_note(f"batchmove: the batch came from {origin}.")
    for note in diagnose(error, step.batch, trainer.lightning_module, mover):
        error.add_note(note)
    if directory is not None:
        error.add_note(_save(step.batch, host_batch, pathlib.Path(directory), context))


def _origins(trainer: Any, dataloader_idx: int) -> list[str]:
    combined = _internals.combined_loader(trainer)
    origins = []
    for loader in [combined.flattened[dataloader_idx]] if _internals.is_sequential(combined) else combined.flattened:
        inner = innermost(loader)
        if isinstance(inner, Loader):
            origins.append(inner._origin(inner._position.consumed - 1 - batches_ahead(loader)))
    return origins


def _save(batch: Any, host_batch: Any, directory: pathlib.Path, context: dict[str, Any]) -> str:
    stem = "{stage}-epoch{epoch}-batch{batch}-rank{rank}".format(**context)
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
        reason = f"{type_name(failure)}: {escape(str(failure)[:200])}"
        return f"batchmove: could not save the batch in {os.fspath(directory)!r} ({reason})."
    return f"batchmove: saved {which}. Replay it with batchmove.load_batch({os.fspath(path)!r})."
