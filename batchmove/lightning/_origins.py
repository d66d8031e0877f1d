"""Which of which loader's batches a step has, so that the loader can be asked about it.

Lightning tells a step only its `batch_idx` and `dataloader_idx`. With combined loaders, the batch has a part from each:
in `{"images": a, "texts": b}`, the part at `"texts"` is one of `b`'s batches, from its second pass if `b` is cycled.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core.paths import Path
from batchmove._loaders.base import Loader, is_filler
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import length_of
from batchmove.lightning import _compat
from batchmove.lightning._run import Run

_WRAPPED_BY_STRATEGY = WeakIdKeyDictionary()
"""The user's loader, by what the strategy has put in its place. XLA's does that."""


class Origin(NamedTuple):
    loader: Any
    """Without the Prefetchers or the strategy's wrapper around it."""
    path: Path
    """Where its part lies in the step's batch."""
    batch_idx: int | None
    """For our loaders, the number of the step; for others, that within the pass. `None` if not known."""
    is_outlasted: bool = False
    """Whether a longer loader makes its part `None` in this step, or has it cycled. Its fillers then do not matter."""

    def is_filler(self) -> bool:
        return isinstance(self.loader, Loader) and self.batch_idx is not None and is_filler(self.loader, self.batch_idx)


def attach(run: Run) -> None:
    """This must be the innermost wrapper of `process_dataloader`, so that it sees what the strategy itself does."""

    def process(original: Callable[[Any], Any], loader: Any) -> Any:
        processed = original(loader)
        if processed is not loader:
            with contextlib.suppress(TypeError):  # it takes no weak reference
                _WRAPPED_BY_STRATEGY[processed] = loader
        return processed

    run.wrap(run.trainer.strategy, "process_dataloader", process)


def _unwrapped(loader: Any) -> Any:
    loader = innermost(loader)
    if _WRAPPED_BY_STRATEGY and loader in _WRAPPED_BY_STRATEGY:
        return innermost(_WRAPPED_BY_STRATEGY[loader])
    return loader


def origins_of(trainer: Any, stage: str | None, dataloader_idx: int, batch_idx: int) -> list[Origin]:
    """One for each loader that has a part in the running stage's batch with these numbers."""
    assert stage is not None
    combined = _compat.loaders_of(trainer, stage)
    if _compat.is_sequential(combined):
        loader = _unwrapped(combined.flattened[dataloader_idx])
        return [Origin(loader, (), batch_idx)]
    parts = _compat.parts_of(combined)
    return [_origin(trainer, stage == "train", combined, path, loader, batch_idx) for path, loader in parts]


def _origin(trainer: Any, is_training: bool, combined: Any, path: Path, wrapped: Any, batch_idx: int) -> Origin:
    loader = _unwrapped(wrapped)
    if is_training and isinstance(loader, Loader):  # it follows the fit, through its cycles and resumes
        return Origin(loader, path, batch_idx)
    if is_training:
        batch_idx = _compat.training_batches_handed_over(trainer) - 1
    if len(combined.flattened) == 1:
        return Origin(loader, path, batch_idx)
    length, cycles = length_of(loader), _compat.cycles(combined)
    if not length:
        has_run_out = _compat.has_run_out(combined, wrapped)
        return Origin(loader, path, None if has_run_out else batch_idx, is_outlasted=has_run_out)
    if cycles:
        longest = max(length_of(other) or 0 for other in combined.flattened)
        return Origin(loader, path, batch_idx % length, is_outlasted=length < longest or batch_idx >= length)
    return Origin(loader, path, batch_idx if batch_idx < length else None, is_outlasted=batch_idx >= length)
