"""Take over the precision plugin's cast of the batch, so that it reaches every type and yields to the rules."""

from collections.abc import Callable
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._mover import engine_of
from batchmove.lightning import _compat
from batchmove.lightning._run import HOOK, Run

_TRUE_PRECISIONS = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}


def attach(run: Run) -> None:
    plugin = run.trainer.precision_plugin
    if _compat.is_lightnings(object_state.definer(type(plugin), "convert_input")):
        run.dtype = _TRUE_PRECISIONS.get(plugin.precision)
    if run.dtype is None:
        return

    def cast_first(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        return original(engine_of(run.mover()).moving.cast(batch), *args, **kwargs)

    run.wrap(plugin, "convert_input", lambda original, batch: batch)
    if not all(getattr(obj, HOOK).__module__.startswith("batchmove.") for obj in run.overriding(HOOK)):
        run.wrap(run.trainer.strategy, "batch_to_device", cast_first)  # the user's hook may never call ours
