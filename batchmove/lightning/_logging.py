"""The weight of a logged value in its epoch's mean."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from batchmove._mover import Mover
from batchmove.lightning import _internals


def weigh(
    trainer: Any,
    mover: Callable[[], Mover],
    results: Any,
    guess: Callable[..., Any],
    value: Any,
    batch_size: Any,
    meta: Any,
) -> Any:
    averages = value.is_tensor and meta.on_epoch and meta.is_mean_reduction
    if averages and batch_size is None and results.batch_size is None and results.batch is not None:
        with contextlib.suppress(Exception):  # then Lightning guesses, as it would without us
            results.batch_size = mover().batch_size(_first_part(trainer, results.batch))
    weight = guess(value, batch_size, meta)
    if averages and meta.sync.should and isinstance(weight, int):
        # Lightning averages the ranks' counts, and would round an integer mean down. A Python float would
        # not do: it takes the default dtype, which is bfloat16 under bf16-true.
        return torch.tensor(weight, dtype=torch.float32)
    return weight


def _first_part(trainer: Any, batch: Any) -> Any:
    """Of a batch from several loaders, the first one's part, at the same path so that the patterns still fit."""
    with contextlib.suppress(LookupError, TypeError):  # a hook has given the batch another structure
        for path, _ in _internals.batch_parts(trainer):
            if (part := functools.reduce(lambda inner, key: inner[key], path, batch)) is not None:
                return functools.reduce(lambda inner, key: {key: inner}, reversed(path), part)
    return batch
