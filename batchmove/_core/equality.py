"""Whether the shards hold the same value at some place, so that keeping one of them loses nothing.

`concat` keeps one `"rate": 0.5` for all the shards. Python's `==` cannot say whether it may: it gives no plain answer
for tensors, denies that NaN is NaN, and compares most objects by identity.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state


def all_equal(values: Sequence[Any]) -> bool:
    return all(_equal(values[0], value) for value in values[1:])


def _equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and (a.is_meta or b.is_meta or _same_values(a.to_dense().cpu(), b.to_dense().cpu()))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and _same_values(a, b)
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    try:
        if type(a) is type(b) and object_state.definer(type(a), "__eq__") is object and not callable(a):
            return bool(object_state.attributes(a)) and _equal(object_state.attributes(a), object_state.attributes(b))
        return bool(a.equals(b) if hasattr(type(a), "equals") else a == b or (a != a and b != b))
    except Exception:  # its `==` gives something that is neither true nor false
        return False


def _same_values(a: Any, b: Any) -> bool:
    """NaN equals NaN here."""
    return bool(((a == b) | ((a != a) & (b != b))).all())
