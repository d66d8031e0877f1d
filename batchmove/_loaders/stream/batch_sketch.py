"""Tell whether two readings of a source, perhaps in other processes, gave the same samples.

A *sketch* of a batch is a short digest for each of its parts. Random augmentation may change the pixels of a sample,
but not its label or its name, so `compare` says which parts differ and what that proves.
"""

import enum
import hashlib
import itertools
from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np
import torch

from batchmove._core.inspect import Place, places_in
from batchmove._mover import PLAIN, routes_of

Sketch = list[str]

_MOST_PLACES, _MOST_PARTS = 256, 32
_VALUES_OF_THE_FIRST, _VALUES_OF_OTHERS = 1 << 14, 1 << 8
# The first letter of a part's digest.
_INTEGERS = "t"  # integers that vary, such as labels or tokens
_PIXELS = "a"  # floats or pixels that vary
_CONSTANT = "c"  # one value, which other samples may well have too
_UNREAD = "?"
_PLAIN = (str, bytes, int, float)


def sketch(batch: Any, index: int) -> Sketch:
    """Sketch a source's batch number `index`. It is stored in states, so its form must not change.

    Reading from a device waits for it, so that is done only for batches 0, 1, 2, 4, 8 and so on. The sketch is empty
    if the batch cannot be read at all.
    """
    most, reads_devices = _VALUES_OF_OTHERS if index else _VALUES_OF_THE_FIRST, index.bit_count() <= 1
    try:
        return _sketch_parts(batch, most, reads_devices, reads_tables=index > 0) or _sketch_as_array(batch, most)
    except Exception:
        return []


def _sketch_parts(batch: Any, most: int, reads_devices: bool, reads_tables: bool) -> Sketch:
    """A DataFrame's attributes do not hold its values. It is read only in later batches, whose form is newer."""

    def is_a_table(part: Any) -> bool:
        return reads_tables and hasattr(type(part), "__array__") and hasattr(type(part), "columns")

    def enter(place: Place) -> bool:
        return not (isinstance(place.obj, Set) or is_a_table(place.obj))

    parts: Iterable[Any] = batch.values() if type(batch) is dict else batch if type(batch) in (list, tuple) else [batch]
    if not all(type(part) is torch.Tensor for part in parts):  # the usual batch is spared the walk
        parts = (place.obj for place in itertools.islice(places_in(batch, routes_of(PLAIN), enter=enter), _MOST_PLACES))
    digests = (
        "".join(_sketch_as_array(part, most)) if is_a_table(part) else _sketch_part(part, most, reads_devices)
        for part in parts
    )
    return list(itertools.islice(filter(None, digests), _MOST_PARTS))


def _sketch_as_array(batch: Any, most: int) -> Sketch:
    """For a batch with no part that we read, such as a table or an array of strings."""
    if not hasattr(type(batch), "__array__"):
        return []
    array = np.asarray(batch)
    values = [value for value in array.flat[:: 1 + array.size // most].tolist() if isinstance(value, _PLAIN)]
    kind = _PIXELS if array.dtype.kind == "f" or array.dtype == np.uint8 else _INTEGERS
    return [kind + _digest(repr(values).encode())] if values else []


def _sketch_part(part: Any, most: int, reads_devices: bool) -> str | None:
    if isinstance(part, _PLAIN):
        return (_PIXELS if isinstance(part, float) else _CONSTANT) + _digest(repr(part).encode())
    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
        values, may_be_pixels = part.flat[:: 1 + part.size // most], part.dtype.kind == "f" or part.dtype == np.uint8
    elif isinstance(part, torch.Tensor) and part.layout is torch.strided and not (part.is_nested or part.is_meta):
        if not (part.is_cpu or reads_devices):
            return _UNREAD
        values, may_be_pixels = _some_values(part.detach(), most), part.is_floating_point() or part.dtype is torch.uint8
    else:
        return None
    is_constant = not len(values) or (values == values[0]).all()
    return (_CONSTANT if is_constant else _PIXELS if may_be_pixels else _INTEGERS) + _digest(values.tobytes())


def _some_values(tensor: torch.Tensor, most: int) -> Any:
    if tensor.is_complex() or tensor.is_quantized:
        return np.zeros(0)
    stride = 1 + tensor.numel() // most
    if tensor.is_cpu and tensor.dtype in (torch.float32, torch.int64, torch.uint8):
        return tensor.numpy().flat[::stride].astype(np.float64)
    return tensor.reshape(-1)[::stride].cpu().double().numpy()


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def extend_trail(trail: str | None, batch: Sketch) -> str | None:
    """A *trail* stands for all batches so far: a digest of their labels and names, a space, and one of all their parts.

    It is `None` once a part was not read.
    """
    if trail is None or _UNREAD in batch:
        return None
    labels = [trail.partition(" ")[0], *(part for part in batch if part[0] != _PIXELS)]
    return f"{_digest(''.join(labels).encode())} {_digest(''.join([trail, *batch]).encode())}"


def same_trail(one: str | None, other: str | None, only_labels: bool) -> bool:
    if one is None or other is None:
        return True
    return one.split()[:1] == other.split()[:1] if only_labels else one == other


def share_a_part(one: Sketch, other: Sketch) -> bool:
    """Whether both have the same values in some part, and not just one value throughout."""
    return any(ours == theirs and ours[0] in (_INTEGERS, _PIXELS) for ours, theirs in zip(one, other, strict=False))


class Likeness(enum.Enum):
    SAME = enum.auto()
    AUGMENTED = enum.auto()
    """Only parts that may be random differ, and another part shows that the samples are the same."""
    UNKNOWN = enum.auto()
    """Only parts that may be random differ, and no other part tells the samples apart."""
    DIFFERENT = enum.auto()


ALIKE = (Likeness.SAME, Likeness.AUGMENTED)


def compare(ours: Sequence[Sketch], theirs: Sequence[Sketch], again: Sequence[Sketch] | None = None) -> Likeness:
    """Compare two readings of the same few batches.

    The parts that may be random are those that differ in `again`, which is a second reading of ours. Without that,
    they are the floats and pixels.
    """
    if len(ours) != len(theirs):
        return Likeness.DIFFERENT
    differing, random = _differing_parts(ours, theirs), _random_parts(ours, again)
    if not differing:
        return Likeness.SAME
    if _HOW_MANY in random:  # then no part can be matched with another
        return Likeness.UNKNOWN
    if differing - random:
        return Likeness.DIFFERENT
    return Likeness.AUGMENTED if agree_on_samples(ours, theirs) else Likeness.UNKNOWN


def agree_on_samples(ours: Sequence[Sketch], theirs: Sequence[Sketch]) -> bool:
    """Whether some part that tells samples apart is the same throughout both readings."""
    if len(ours) != len(theirs) or not ours:
        return False
    equal = set(range(min(map(len, [*ours, *theirs])))) - _differing_parts(ours, theirs)
    return any(_tells_samples_apart(ours, part) for part in equal)


_HOW_MANY = -1
"""Stands among the numbers of parts for the count of them."""


def _differing_parts(ours: Sequence[Sketch], theirs: Sequence[Sketch]) -> set[int]:
    found = set()
    for one, other in zip(ours, theirs, strict=False):
        if len(one) != len(other):
            found.add(_HOW_MANY)
            continue
        pairs = enumerate(zip(one, other, strict=True))
        found |= {number for number, pair in pairs if pair[0] != pair[1] and _UNREAD not in pair}
    return found


def _random_parts(ours: Sequence[Sketch], again: Sequence[Sketch] | None) -> set[int]:
    if again is not None:
        return _differing_parts(ours, again)
    return {number for batch in ours for number, part in enumerate(batch) if part[0] == _PIXELS}


def _tells_samples_apart(batches: Sequence[Sketch], part: int) -> bool:
    """Labels do. Position ids, which are the same in every batch, do not."""
    if len(batches) == 1:
        return batches[0][part][0] in (_INTEGERS, _PIXELS)
    return len({batch[part] for batch in batches} - {_UNREAD}) > 1
