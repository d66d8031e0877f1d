"""`check_handler`: the handler laws, for your own tests.

A handler with a mistake in it rarely fails at once. One whose `flatten` forgets an attribute moves every batch without
complaint, until the model reads that attribute. So each operation is tried on an example, and the result is compared
with what Python stores for the original, which no handler has a say in.
"""

from typing import Any, Unpack

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.handler import FIRST_AXIS, Samples
from batchmove._core.inspect import places_in, tensors_in
from batchmove._core.paths import Path, show, type_name
from batchmove._core.routes import Kind, Route, Routes
from batchmove._handlers.user import Fields, UserHandler
from batchmove._integrations import BUILT_IN_ROUTES
from batchmove._mover import Mover, Options, move_rules, routes_of, with_options
from batchmove._pickles import lasting, public_in

__all__ = ["check_handler"]


@lasting("BrokenLaw")
class _Broken(BatchMoveError, AssertionError):
    """A law does not hold."""


@public_in("testing")
def check_handler(example: Any, **options: Unpack[Options]) -> None:
    """Check that the handlers get an example right. The laws are:

    1. No operation changes the example.
    2. Rebuilding it from its own children gives an equal object of the same type.
    3. Moving it moves every tensor that the handler shows, unless a rule keeps it, and changes nothing else.
    4. A `Handler` shows every tensor that the object holds.
    5. If it has a batch size, the shards' sizes add up to that, and `concat` undoes `split`.

    Args:
        example: An object of your type, on the CPU, with at least two samples.
        **options: Those of `Mover`, such as `registry` and `dims`.

    Returns:
        Nothing, if every law holds.

    Raises:
        AssertionError: If a law does not hold. It names the law and the path, and is also a `BatchMoveError`.
    """
    mover = Mover(**options)
    routes, bare = routes_of(mover), BUILT_IN_ROUTES
    route = routes[type(example)]
    if route.kind in (Kind.VALUE, Kind.SHARED):
        raise _Broken(f"a {type_name(example)} is never opened or moved. Register a handler for it.")
    before = _contents(example, bare, copy=True)
    originals = {place.path: place.obj for place in places_in(example, bare) if place.route.kind is Kind.TENSOR}

    def check_unchanged(by: str) -> None:
        _compare(f"{by} changed the example", before, _contents(example, bare))
        for place in places_in(example, bare):
            if originals.get(place.path, place.obj) is not place.obj:
                raise _Broken(f"{by} changed the example: {show(place.path)} is another tensor.")

    opening = routes.opening[type(example)]
    if opening.kind is Kind.OPEN:
        rebuilt = opening.handler.rebuild(example, dict(opening.handler.flatten(example)))
        check_unchanged("rebuild")
        _compare("rebuilding from its own children does not give it back", before, _contents(rebuilt, bare))

    moved = with_options(mover, dtype=None).move(example, "meta")
    check_unchanged("move")
    _check_moved(example, moved, mover, route, bare)
    if route.kind is not Kind.OPEN:
        return  # a function or a `.to` decides moving only
    _compare("moving changed more than the device", before, _contents(moved, bare))
    _check_split(example, mover, bare)
    check_unchanged("split or concat")


def _check_moved(example: Any, moved: Any, mover: Mover, route: Route, bare: Routes) -> None:
    """Laws 3 and 4. Of a function or a `.to` it asks only that something has moved."""
    if type(moved) is not type(example) and route.kind is Kind.OPEN:
        raise _Broken(f"moving turned a {type_name(example)} into a {type_name(moved)}.")
    places = list(places_in(moved, routes_of(mover), move_rules(mover).rule))
    tensors = [place for place in places if isinstance(place.obj, torch.Tensor)]
    if route.kind is not Kind.OPEN:
        held = next(tensors_in(example, bare), None)
        if held is not None and not any(place.obj.is_meta for place in tensors):
            raise _Broken(f"{route.name} moved nothing: {show(held.path)} is not on the device.")
        return
    decided = [place.path for place in places if routes_of(mover)[type(place.obj)].call is not None]
    for place in tensors:
        if not (place.obj.is_meta or place.kept or any(place.path[: len(path)] == path for path in decided)):
            raise _Broken(f"{show(place.path)} did not move: rebuild does not use the children that it is given.")
    shown = {id(place.obj) for place in tensors}
    for owner in places:
        handler = owner.route.handler
        if isinstance(handler, UserHandler) and not isinstance(handler.handler, Fields) and not owner.kept:
            for place in tensors_in(owner.obj, bare):
                if not place.obj.is_meta and id(place.obj) not in shown:
                    raise _Broken(f"{show((*owner.path, *place.path))} is left behind: flatten does not return it.")


def _check_split(example: Any, mover: Mover, bare: Routes) -> None:
    """Law 5, for two shards and for one shard a sample."""
    try:
        size = mover.batch_size(example)
    except BatchMoveError as error:
        if error.__cause__ is None and "cannot count this" in str(error):
            return  # not every type has rows that agree, and it can still be moved
        raise
    for parts in sorted({min(2, size), size} - {0, 1}):
        shards = mover.split(example, parts)
        if routes_of(mover)[type(example)].handler.samples(example, FIRST_AXIS) is Samples.OWN:
            sizes = [mover.batch_size(shard) for shard in shards]
            if sum(sizes) != size or 0 in sizes:
                raise _Broken(f"its size is {size}, but take gives shards of the sizes {sizes}.")
        again = _contents(mover.concat(shards), bare)
        _compare(f"concat does not undo a split into {parts}", _contents(example, bare), again)


def _contents(obj: Any, routes: Routes, copy: bool = False) -> dict[Path, Any]:
    """Every leaf by path, as Python stores it, and the type of everything else."""
    found: dict[Path, Any] = {}
    for place in places_in(obj, routes):
        value = place.obj
        if place.route.kind is Kind.OPEN:
            value = object_state.full_name(type(value))
        elif copy and isinstance(value, torch.Tensor | np.ndarray):
            value = value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()
        found[place.path] = value
    return found


def _compare(law: str, wanted: dict[Path, Any], found: dict[Path, Any]) -> None:
    for path in [*wanted, *found]:
        if path not in found or path not in wanted:
            raise _Broken(f"{law}: {show(path)} is {'new' if path in found else 'missing'}.")
        if not _equal(wanted[path], found[path]):
            raise _Broken(f"{law}: {show(path)} was {wanted[path]!r:.200} and is {found[path]!r:.200}.")


def _equal(a: Any, b: Any) -> bool:
    """Stricter than `all_equal`, which takes 1 for 1.0. A tensor on the meta device has no values to differ in."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and object_state.all_equal([a, b])
    if a.is_nested and b.is_nested:
        return b.is_meta or (a.size(0) == b.size(0) and all(map(_equal, a.unbind(), b.unbind())))
    return a.dtype == b.dtype and object_state.all_equal([a, b])
