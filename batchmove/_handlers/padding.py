"""The `pad` option: bring the shards' tensors to one shape, so that they can be joined.

Each shard may be padded to its own longest sample, so that one has the shape (2, 7) and the next (2, 9). With `pad=0`,
the first is filled up to (2, 9).
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core.errors import Refusal
from batchmove._core.paths import Path, as_pattern
from batchmove._core.patterns import Rule
from batchmove._handlers import tensor_subclasses


def pad_value(rule: Rule | None, path: Path) -> Any:
    for step in path:
        rule = rule and rule.step(step)
    return rule.matched[0].value if rule and rule.matched else None


def padded(values: Sequence[Any], axis: int, fill: Any, path: Path) -> Sequence[Any]:
    """Each of the tensors or arrays, filled up at the end of its other axes to the size of the largest."""
    if fill is None or len({value.ndim for value in values}) > 1:
        return values  # joining them gives any error
    largest = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    results = []
    for value in values:
        extra = [0 if n == axis % value.ndim else size - value.shape[n] for n, size in enumerate(largest)]
        results.append(_pad(value, extra, fill, path) if any(extra) else value)
    return results


def _pad(value: Any, extra: list[int], fill: Any, path: Path) -> Any:
    if not _can_hold(value, fill):
        raise Refusal(
            f"its dtype, {value.dtype}, cannot hold the pad value {fill!r}. "
            f"Give it one of its own, as in pad={{{as_pattern(path)}: 0}}."
        )
    if isinstance(value, np.ndarray):
        return np.pad(value, [(0, size) for size in extra], constant_values=fill)
    if value.layout is not torch.strided:
        raise Refusal("a sparse tensor cannot be padded. Give the shards one shape.")
    result = value.new_full([size + more for size, more in zip(value.shape, extra, strict=True)], fill)
    result[tuple(slice(size) for size in value.shape)] = value
    return tensor_subclasses.with_state_of(value, result)


def _can_hold(value: Any, fill: Any) -> bool:
    """A mask of booleans would take -100 for `True`."""
    is_tensor = isinstance(value, torch.Tensor)
    if is_tensor and value.is_floating_point():
        return not math.isfinite(fill) or abs(fill) <= torch.finfo(value.dtype).max
    if value.is_complex() if is_tensor else value.dtype.kind not in "biu":
        return True
    if str(value.dtype).endswith("bool"):
        return fill in (0, 1)
    limits = torch.iinfo(value.dtype) if is_tensor else np.iinfo(value.dtype)
    return bool(limits.min <= fill <= limits.max and fill == int(fill))
