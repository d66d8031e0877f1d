"""Add a way of cutting to a type that is opened and moved in the usual way.

A batch of graphs moves like any object, but its samples are not the rows of its tensors. With a `Splitter`, its
integration need only say how to count, cut and join it. `Sliceable` is the one for any class that has `obj[a:b]`.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, Bounds, Children, ExtendedHandler, Samples
from batchmove._core.inspect import places_in
from batchmove._core.paths import type_name
from batchmove._core.routes import Kind
from batchmove._handlers.storage import STORAGE_ROUTES


class Splitter(ExtendedHandler):
    """`inner` opens and rebuilds the object. A subclass defines `size`, `take` and `concat`."""

    def __init__(self, inner: ExtendedHandler) -> None:
        self.inner, self.name, self.traits = inner, inner.name, inner.traits

    def flatten(self, obj: Any) -> Children:
        return self.inner.flatten(obj)

    def rebuild(self, obj: Any, children: Children) -> Any:
        return self.inner.rebuild(obj, children)

    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.OWN


class Closed(ExtendedHandler):
    """The `inner` handler of a type that is written in C, and so has nothing to open."""

    def flatten(self, obj: Any) -> Children:
        return {}

    def rebuild(self, obj: Any, children: Children) -> Any:
        return obj


def refuse_rules_inside(obj: Any, along: Along) -> None:
    """For an object that is cut as a whole, so that a `dims` rule for one of its parts would be ignored."""
    if along.rule is not None and along.rule.points_inside:
        raise Refusal(
            f"a dims pattern points inside it, but a {type_name(obj)} is cut as a whole. "
            "Remove the pattern, or take that entry out of it."
        )


def refuse_empty_shards(bounds: Bounds, what: str) -> None:
    if len(set(bounds)) < len(bounds):
        raise Refusal(f"{what} cannot be empty. Give no shard the size 0.")


# Objects with slicing of their own


def own_size(obj: Any) -> int | None:
    """What the object itself says: its `len`, or else the first number of its `shape`."""
    try:
        return len(obj) if object_state.definer(type(obj), "__len__") else int(obj.shape[0])
    except Exception:
        return None


class Sliceable(Splitter):
    """For an object that has a length or a shape, and can be sliced.

    Cutting each of its tensors by rows could cut one that all its samples share. `obj[start:stop]` is the author's own
    answer, so it is used, and its result is checked. An object that turns out not to be sliceable, or that has no way
    to be joined, is opened instead.
    """

    _can_slice: bool | None = None

    def samples(self, obj: Any, along: Along) -> Samples:
        has_other_rules = along.axis != 0 or (along.rule is not None and along.rule.may_point_inside)
        cannot_be_joined = along.joining and _own_concatenation(type(obj)) is None
        if has_other_rules or cannot_be_joined or not self._slices(obj):
            return Samples.IN_CHILDREN
        return Samples.OWN if _tensors(obj) else Samples.OWN_OR_SHARED

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return own_size(obj) or 0

    def take(self, obj: Any, start: int, stop: int, along: Along = FIRST_AXIS) -> Any:
        return _checked(obj[start:stop], obj, stop - start, "slicing")

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        join = _own_concatenation(type(shards[0]))
        assert join is not None
        return _checked(join(list(shards)), shards[0], sum(map(self.size, shards)), "concatenation")

    def _slices(self, obj: Any) -> bool:
        """Tried once for the class, on the first object that has two samples."""
        size, can_slice = own_size(obj), self._can_slice
        if can_slice is None and size:
            try:
                first = obj[0:1]
                can_slice = type(first) is type(obj) and own_size(first) == 1
                can_slice = can_slice and (size == 1 or not _leaves_rows_whole(obj, first))
            except Exception:  # it takes only an index, or a key
                can_slice = False
            self._can_slice = can_slice if size > 1 else None
        return bool(can_slice) and size is not None


def _tensors(obj: Any) -> list[Any]:
    near = places_in(obj, STORAGE_ROUTES, enter=lambda place: len(place.path) < 3)
    return [place.obj for place in near if place.route.kind in (Kind.TENSOR, Kind.ARRAY)]


def _leaves_rows_whole(obj: Any, piece: Any) -> bool:
    """Whether slicing passes on a tensor, such as the labels, that has as many rows as one that it takes apart."""
    tensors = [tensor for tensor in _tensors(obj) if tensor.ndim]
    kept = {id(tensor) for tensor in _tensors(piece)}
    whole = {len(tensor) for tensor in tensors if id(tensor) in kept}
    return not whole.isdisjoint(len(tensor) for tensor in tensors if id(tensor) not in kept)


def _checked(result: Any, like: Any, size: int, how: str) -> Any:
    if type(result) is not type(like) or own_size(result) != size:
        raise Refusal(
            f"its own {how} gave a {type_name(result)} of length {own_size(result)}, where a {type_name(like)} of "
            f"{size} was due. Register a Handler with size, take and concat for it."
        )
    return result


@object_state.per_class
def _own_concatenation(cls: type) -> Callable[[list[Any]], Any] | None:
    """A static or class method such as `Boxes.cat([a, b])` or `Boxes.cat(a, b)`."""
    for name in ("cat", "concat", "concatenate"):
        if isinstance(inspect.getattr_static(cls, name, None), staticmethod | classmethod):
            method: Callable[..., Any] = getattr(cls, name)
            needed = [p for p in object_state.parameters_of(method).values() if p.default is p.empty]
            kinds = [p.kind for p in needed if p.kind is not p.VAR_KEYWORD]
            if kinds == [inspect.Parameter.VAR_POSITIONAL]:
                return lambda shards: method(*shards)
            if len(kinds) == 1:
                return method
    return None
