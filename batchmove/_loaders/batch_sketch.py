"""Tell whether two batches, made in other processes, hold the same samples.

Random augmentation may change the pixels of a sample, but not its label or its name. So a sketch has one digest for
each part of the batch, and says how much an agreement or a difference in that part proves.
"""

import enum
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core.inspect import places_in
from batchmove._mover import PLAIN, engine_of

_MOST_PLACES, _MOST_PARTS, _MOST_VALUES = 256, 32, 1 << 14
# The first letter of a part's digest.
_TELLING = "t"  # integers that vary, such as labels or tokens
_AUGMENTED = "a"  # floats or pixels that vary
_CONSTANT = "c"  # one value, which other samples may well have too


class Likeness(enum.Enum):
    SAME = enum.auto()
    UNSURE = enum.auto()
    DIFFERENT = enum.auto()


def sketch(batch: Any) -> list[str]:
    """It is empty if the batch cannot be read. It is stored in states, so its form must not change."""
    try:
        places = itertools.islice(places_in(batch, engine_of(PLAIN).routes), _MOST_PLACES)
        return list(itertools.islice(filter(None, (_sketch_part(place.obj) for place in places)), _MOST_PARTS))
    except Exception:
        return []


def _sketch_part(part: Any) -> str | None:
    if isinstance(part, str | bytes | int | float):
        return (_AUGMENTED if isinstance(part, float) else _CONSTANT) + _digest(repr(part).encode())
    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
        values, may_be_augmented = _some(part), part.dtype.kind == "f" or part.dtype == np.uint8
    elif isinstance(part, torch.Tensor) and part.is_cpu and part.layout is torch.strided and not part.is_nested:
        values = _some(part.detach()).double().numpy() if not (part.is_complex() or part.is_quantized) else np.zeros(0)
        may_be_augmented = part.is_floating_point() or part.dtype is torch.uint8
    else:
        return None
    kind = _AUGMENTED if may_be_augmented else _TELLING
    is_constant = not len(values) or (values == values[0]).all()
    return (_CONSTANT if is_constant else kind) + _digest(values.tobytes())


def _some(array: Any) -> Any:
    flat = array.reshape(-1)
    return flat[:: 1 + len(flat) // _MOST_VALUES]


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def compare(one: Sequence[str], other: Sequence[str]) -> Likeness:
    if not one or not other or list(one) == list(other):
        return Likeness.SAME
    if len(one) != len(other):
        return Likeness.DIFFERENT
    agree = {ours[0] for ours, theirs in zip(one, other, strict=True) if ours == theirs}
    differ = {ours[0] for ours, theirs in zip(one, other, strict=True) if ours != theirs}
    if differ == {_AUGMENTED} and agree:
        return Likeness.SAME if _TELLING in agree else Likeness.UNSURE
    return Likeness.UNSURE if agree - {_CONSTANT} else Likeness.DIFFERENT
