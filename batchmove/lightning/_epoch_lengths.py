"""Have Lightning count the steps of our loaders again as each epoch begins.

Lightning asks a loader for its length once, and ends every epoch there. But a batch sampler may make 40 batches in one
epoch and 43 in the next, and a dataset may grow. The last batches would be lost, or an epoch that ends early would get
no validation. So the counts are set anew, after the hooks at the epoch's start, since those may change the data.
"""

import functools
from collections.abc import Callable
from typing import Any

from batchmove._loaders.dataset.loader import epochs_may_differ
from batchmove._loaders.planned import PlannedLoader, settled_length
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import length_of
from batchmove.lightning import _compat, _steps
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    """For the loops that evaluate and predict. `_resume` calls `recount_training` itself."""

    def start(loop: Any, original: Callable[[], None]) -> None:
        original()
        _recount_evaluation(run.trainer, loop)

    @functools.cache  # once
    def begin() -> None:
        for loop in (*_compat.loops(run.trainer, _compat.EVALUATION_LOOPS), run.trainer.predict_loop):
            run.wrap(loop, "on_run_start", functools.partial(start, loop))

    def look_at(wrapped: Any) -> None:
        loader = innermost(wrapped)
        if epochs_may_differ(loader):
            run.require(_compat.EPOCH_LENGTHS)
        if isinstance(loader, PlannedLoader) and not _compat.missing_names(run.trainer, _compat.EPOCH_LENGTHS):
            begin()

    run.loader_watchers.append(look_at)


def recount_training(trainer: Any) -> None:
    if _compat.missing_names(trainer, _compat.EPOCH_LENGTHS):
        return  # `attach` has refused the loaders whose length is likely to change
    loop = trainer.fit_loop
    counts = _counts(loop, trainer.limit_train_batches)
    steps = _set_limits(loop, counts) if counts else None
    if steps is None:
        return
    loop.max_batches = max(1, steps)  # with none, Lightning would end the whole fit
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(1, int(steps * trainer.val_check_interval))


def _recount_evaluation(trainer: Any, loop: Any) -> None:
    counts = _counts(loop, getattr(trainer, f"limit_{trainer.state.stage.dataloader_prefix}_batches"))
    for index, count in counts.items():
        _compat.batch_counts(trainer, loop)[index] = count
    if counts:
        _set_limits(loop, {index: loop.max_batches[index] for index in counts})  # a sanity check takes fewer


def _counts(loop: Any, limit: float) -> dict[int, int]:
    """The steps to take from each of our planned loaders, by its index, under the Trainer's `limit_*_batches`."""
    counts = {}
    for index, loader in enumerate(map(_steps.unwrapped, _compat.loaders_of_loop(loop).flattened)):
        if isinstance(loader, PlannedLoader):
            length = settled_length(loader) if epochs_may_differ(loader) else len(loader)
            counts[index] = min(length, limit if isinstance(limit, int) else max(1, int(length * limit)))
    return counts


def _set_limits(loop: Any, counts: dict[int, int]) -> int | None:
    """Returns the steps of all the loop's loaders together, unless one with no length decides that."""
    combined = _compat.loaders_of_loop(loop)
    for index, count in counts.items():
        combined.limits[index] = count  # in place, since the iterator has been made, and holds this list
    steps = length_of(combined)
    if steps is not None:
        _compat.set_fetchers_length(loop, steps)
    return steps
