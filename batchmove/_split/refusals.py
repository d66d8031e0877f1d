"""Errors for batches whose shards would be wrong although their sizes agree."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError, Refusal
from batchmove._core.inspect import places_in
from batchmove._core.paths import show, type_name
from batchmove._core.patterns import Pattern
from batchmove._core.routes import Kind, Routes
from batchmove._handlers.sliceable import own_size
from batchmove._split.lists import IN_DOUBT, Reading
from batchmove._split.tree import MIXED, Container, List, Part

_SCALARS = (type(None), bool, int, float, str, torch.device, torch.dtype)
HANDLER = "a Handler with size, take and concat"


def refuse_closed_objects(reached: list[Part], routes: Routes, verb: str) -> None:
    """An object that knows how to move, but shows us nothing that it could be moving, hides its samples."""
    for part in reached:
        if not isinstance(part, Container) or part.rows is not None:
            continue
        cls = type(part.obj)
        if routes.opening[cls].kind is Kind.OPAQUE or (routes[cls].call is not None and _shows_nothing(part, routes)):
            raise BatchMoveError(
                f"cannot {verb} {show(part.path)}: a {type_name(part.obj)} can be moved, but nothing can open it. "
                f"Register {HANDLER} for it."
            )


def _shows_nothing(part: Container, routes: Routes) -> bool:
    places = list(places_in(part.obj, routes))[1:]
    if any(p.route.kind in (Kind.TENSOR, Kind.ARRAY) or isinstance(p.obj, list | tuple) for p in places):
        return False
    return not places or any(p.route.kind is not Kind.OPEN and type(p.obj) not in _SCALARS for p in places)


def refuse_private_lists(reading: Reading) -> None:
    for part, verdict in reading.verdicts.items():
        if part.is_private and part.rows is None and verdict.reason == IN_DOUBT:
            raise BatchMoveError(
                f"cannot split {show(part.path)}: it has as many items as the batch has samples, but it is private, "
                f"so only its class knows whether they belong to the samples. Register {HANDLER} for that class; "
                "or set this path in dims, to 0 if it is per sample and to None if it is not."
            )


def check_own_size(part: Container, shard: Any, whole: int, size: int) -> None:
    """An object whose `len` or shape gave the number of samples must give the right one in each shard."""
    if size != whole and says_size(part, whole) and own_size(shard) != size:
        raise Refusal(
            f"with {size} sample(s) it would still give {own_size(shard)} as its length, so a "
            f"{type_name(part.obj)} holds more than its rows show. Register {HANDLER} for it."
        )


def check_joined_size(parts: list[Container], joined: Any) -> None:
    sizes = [part.rows if part.rows != MIXED else own_size(part.obj) for part in parts]
    if all(size and says_size(part, size) for part, size in zip(parts, sizes, strict=True)):
        check_own_size(parts[0], joined, sizes[0] or 0, sum(size or 0 for size in sizes))


def says_size(part: Container, size: int) -> bool:
    if isinstance(part.obj, Mapping | Sequence | Set) or own_size(part.obj) != size:
        return False
    # A `len` may count fields or layers instead, and be the batch's size by chance.
    others = {len(part.children), *(len(inner.items) for inner in part.parts.values() if isinstance(inner, List))}
    return size not in others or any(type(value) is int and value == size for value in part.children.values())


def refuse_idle_rules(reached: list[Part], was_cut: Collection[Part], patterns: Collection[Pattern]) -> None:
    """A rule that names a part and gives it an axis must have cut it."""
    for container in reached:
        if not isinstance(container, Container) or container.along.rule is None:
            continue
        for name, child in container.children.items():
            rule = container.along.rule.step(name)
            is_absent = child is None or (isinstance(child, Mapping | list | tuple) and not child)
            if rule is None or rule.axis is None or is_absent or container.parts.get(name) in was_cut:
                continue
            if any(pattern in patterns and not {"*", "**"} & set(pattern.steps) for pattern in rule.matched):
                raise BatchMoveError(
                    f"cannot split {show((*container.path, name))}: its dims rule is {rule.axis!r}, but this "
                    f"{type_name(child)} has no rows to cut. Remove the rule, or register {HANDLER} for it."
                )
