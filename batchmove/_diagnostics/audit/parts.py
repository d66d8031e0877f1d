"""Take one sample apart, and judge each part by itself: its length, its kind, and what is wrong with its values.

The difficulty is that a list or tuple can be either of two things. `[4, 8, 15]` is one value, whose length varies from
sample to sample. `("a fine film", 1)` is a record, each of whose items has a kind of its own.
"""

import cmath
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import Path, escape, type_name
from batchmove._core.patterns import Rule
from batchmove._core.routes import Kind
from batchmove._diagnostics.audit.structures import EMPTY
from batchmove._mover import PLAIN, routes_of


def parts_of(sample: Any, rule: Rule | None) -> Iterator[tuple[Place, Path]]:
    """Each part, and its path with "*" for each position in a list: `boxes.3.area` is `boxes.*.area`."""
    general: dict[Path, Path] = {(): ()}
    lists: set[Path] = set()
    for place in places_in(sample, routes_of(PLAIN), rule, enter=lambda place: not _is_one_value(place)):
        if path := place.path:
            parent = path[:-1]
            general[path] = (*general[parent], "*" if parent in lists else path[-1])
            if isinstance(place.obj, list):
                lists.add(path)
        yield place, general[path]


def _is_one_value(place: Place) -> bool:
    """Whether a part is judged as a whole, and not item by item."""
    obj, is_the_sample = place.obj, not place.path
    if _is_flat(obj):
        is_of_one_type = len(_type_names(obj)) <= 1
        if is_the_sample:  # a tuple is then `(input, target)`, even if both are texts
            return is_of_one_type and type(obj) is list
        return is_of_one_type or type(obj) is list
    if is_the_sample or not place.route.handler.traits.is_guess:
        return False
    # An unknown object with no tensor in it, such as a PIL image, has only its own bookkeeping inside.
    return not any(inner.route.kind in (Kind.TENSOR, Kind.ARRAY) for inner in places_in(obj, routes_of(PLAIN)))


def _is_flat(obj: Any) -> bool:
    """Whether it is a list or tuple of plain values, such as numbers and texts."""
    return type(obj) in (list, tuple) and routes_of(PLAIN).holds_only_values(obj)


def _type_names(values: Any) -> list[str]:
    return sorted({"number" if cls in (int, float) else escape(cls.__name__) for cls in set(map(type, values))})


def length_of(place: Place) -> int | None:
    obj = place.obj
    is_the_sample = not place.path
    if is_the_sample and place.route.kind is Kind.OPEN and not _is_one_value(place):
        return None  # the two of `(text, label)` is no length
    if isinstance(obj, torch.Tensor):
        return obj.size(0) if obj.ndim else None
    if isinstance(obj, np.ndarray):
        return len(obj) if obj.ndim else None
    return len(obj) if isinstance(obj, str | bytes | list | tuple) else None


def kind_of(place: Place) -> str:
    """A phrase that is the same for parts that can be collated together, such as "a 1-d int64 tensor"."""
    obj = place.obj
    if isinstance(obj, torch.Tensor):
        return f"a {obj.ndim}-d {str(obj.dtype).removeprefix('torch.')} tensor"
    if isinstance(obj, np.ndarray):
        return f"a {obj.ndim}-d {obj.dtype.type.__name__} array"
    if type(obj) in (list, tuple) and not obj:
        return EMPTY
    if _is_flat(obj) and _is_one_value(place):
        return f"a {type_name(obj)} of {' and '.join(_type_names(obj))}"
    return "None" if obj is None else f"a {type_name(obj)}"


def fault_of(obj: Any) -> str | None:
    """The end of a sentence about the part, such as "holds NaN"."""
    if isinstance(obj, str | bytes):
        return None if obj.strip() else "is empty"
    if isinstance(obj, list | tuple):
        if not obj:
            return "is empty"
        floats = [item for item in obj if isinstance(item, float | np.floating)] if _is_flat(obj) else []
        return _array_fault(np.array(floats)) if floats else None
    if isinstance(obj, torch.Tensor):
        return _tensor_fault(obj)
    if isinstance(obj, np.ndarray | np.inexact):
        return _array_fault(obj)
    if isinstance(obj, float | complex) and not cmath.isfinite(obj):
        return "is NaN" if cmath.isnan(obj) else "is infinity"
    return None


def _tensor_fault(tensor: torch.Tensor) -> str | None:
    if not tensor.numel():
        return "is empty"
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if tensor.is_nested or tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.itemsize == 1:
        tensor = tensor.float()  # float8 has no `isfinite`
    if tensor.isfinite().all():
        return None
    return "holds NaN" if tensor.isnan().any() else "holds infinity"


def _array_fault(array: Any) -> str | None:
    if not array.size:
        return "is empty"
    if array.dtype.kind not in "fc" or np.isfinite(array).all():
        return None
    return "holds NaN" if np.isnan(array).any() else "holds infinity"
