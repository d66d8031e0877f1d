"""Give a `BasePredictionWriter` the dataset rows of our loaders' batches."""

import functools
from collections.abc import Callable
from typing import Any

from batchmove._loaders.base import loader_engine
from batchmove._loaders.planned import PlannedEngine
from batchmove._loaders.prefetch import innermost
from batchmove.lightning import _compat
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    # Lightning asks at each step for the indices of all steps.
    rows_of = functools.cache(PlannedEngine.rows)

    def indices(original: Callable[[Any], Any], loader: Any) -> Any:
        engine = loader_engine(innermost(loader))
        return rows_of(engine) if isinstance(engine, PlannedEngine) and engine.has_rows else original(loader)

    def look_at(loader: Any) -> None:
        if run.trainer.predicting and loader_engine(innermost(loader)) and run.can(_compat.PREDICTION_INDICES):
            run.wrap(run.trainer.predict_loop, _compat.BATCH_INDICES, indices)

    run.on_loader(look_at)
