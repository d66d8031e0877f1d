"""Checks on a batch that has been read: each finds a way in which its shards could be wrong in silence."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError, Refusal
from batchmove._core.inspect import places_in
from batchmove._core.paths import Path, as_pattern, has_pattern, show, type_name
from batchmove._core.patterns import Pattern
from batchmove._core.routes import Kind, Routes
from batchmove._handlers.sliceable import own_size
from batchmove._split import advice, clues
from batchmove._split.list_facts import may_be_a_setting
from batchmove._split.lists import IN_DOUBT, Reading
from batchmove._split.tree import MIXED, Container, List, Part, Rows, Table, Tree

_SIZE = re.compile(r"_*(batch_size|bsz|n(um)?_?(samples|examples|sentences|graphs))")
_SCALARS = (type(None), bool, int, float, str, torch.device, torch.dtype)
_HANDLER = "a Handler with size, take and concat"


def _rule(path: Path, value: object) -> str:
    return f"dims={{{as_pattern(path)}: {value}}}"


def _if_shared(path: Path) -> str:
    return f"If all samples share it, {f'pass {_rule(path, None)}' if has_pattern(path) else 'set it to None in dims'}."


def doubts(reading: Reading, only_of_size: bool) -> Iterator[tuple[Path, str]]:
    """A warning for each list that could be read in two ways. For counting, only a doubt about the size matters."""
    for part, verdict in reading.verdicts.items():
        if verdict.reason != IN_DOUBT or (part.is_private and part.rows is None):
            continue
        changes_size = len(verdict.sizes) > 1 or part.rows not in (None, len(part.items))
        changes_shards = reading.size != 1 or part.along.joining
        if changes_size or (changes_shards and not only_of_size):
            yield part.path, two_readings(part, verdict.per_sample)


def two_readings(part: List, per_sample: bool) -> str:
    samples = f"one item per sample, which makes {len(part.items)} sample(s) ({_rule(part.path, 0)})"
    axis = 1 if part.rows == MIXED and per_sample else part.along.axis
    structure = f"structure, with every sample in each of its items ({_rule((*part.path, '*'), axis)})"
    if may_be_a_setting(part):
        structure = f"one value that all samples share ({_rule(part.path, None)})"
    taken, other = (samples, structure) if per_sample else (structure, samples)
    return (
        f"{show(part.path)} can be read in two ways. It was read as {taken}, but may be {other}. "
        "Pass the rule that is right."
    )


def refuse_closed_objects(reached: list[Part], routes: Routes, verb: str) -> None:
    """An object that knows how to move, but shows us nothing that it could be moving, hides its samples."""
    for part in reached:
        if not isinstance(part, Container) or part.rows is not None:
            continue
        cls = type(part.obj)
        if routes.opening[cls].kind is Kind.OPAQUE or (routes[cls].call is not None and _shows_nothing(part, routes)):
            raise BatchMoveError(
                f"cannot {verb} {show(part.path)}: a {type_name(part.obj)} can be moved, but nothing can open it. "
                f"Register {_HANDLER} for it."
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
                f"so only its class knows whether they belong to the samples. Register {_HANDLER} for that class; "
                "or set this path in dims, to 0 if it is per sample and to None if it is not."
            )


def check_own_size(part: Container, shard: Any, whole: int, size: int) -> None:
    """An object whose `len` or shape gave the number of samples must give the right one in each shard."""
    if size != whole and _says_size(part, whole) and own_size(shard) != size:
        raise Refusal(
            f"with {size} sample(s) it would still give {own_size(shard)} as its length, so a "
            f"{type_name(part.obj)} holds more than its rows show. Register {_HANDLER} for it."
        )


def check_joined_size(parts: list[Container], joined: Any) -> None:
    sizes = [part.rows if part.rows != MIXED else own_size(part.obj) for part in parts]
    if all(size and _says_size(part, size) for part, size in zip(parts, sizes, strict=True)):
        check_own_size(parts[0], joined, sizes[0] or 0, sum(size or 0 for size in sizes))


def _says_size(part: Container, size: int) -> bool:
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
                    f"{type_name(child)} has no rows to cut. Remove the rule, or register {_HANDLER} for it."
                )


def shared_by_mistake(reached: list[Part], was_cut: Collection[Part], size: int) -> Iterator[tuple[Path, str]]:
    """A warning for each part that every shard gets whole, though it seems to describe the samples."""
    for part in reached:
        whole = f"every shard gets the whole of {show(part.path)}, a {type_name(part.obj)}"
        if isinstance(part, Table) and part not in was_cut and part.length != 1:
            yield part.path, f"{whole} of {part.length} rows, in a batch of {size}. {_if_shared(part.path)}"
        elif isinstance(part, Container) and part not in was_cut and _says_size(part, size):
            yield (
                part.path,
                f"{whole} whose length is the batch's size. To cut it, register {_HANDLER}. {_if_shared(part.path)}",
            )
    for path, value in _values(reached):
        if isinstance(value, torch.nn.Module) and {t.shape[:1] for t in (*value.parameters(), *value.buffers())} == {
            (size,)
        }:
            whole = f"every shard gets the whole of {show(path)}, a Module whose tensors have a row for each sample"
            yield path, f"{whole}. To cut it, register {_HANDLER} for {type_name(value)}. {_if_shared(path)}"


def stale_sizes(reached: list[Part], size: int) -> Iterator[tuple[Path, str]]:
    for path, value in _values(reached):
        if type(value) is int and value == size and names_a_size(path[-1]):
            yield (
                path,
                (
                    f"{show(path)} seems to be the number of samples, but numbers are passed on as they are. Use "
                    f"batchmove.batch_size instead. If it is meant to stay the same, pass {_rule(path, None)}."
                ),
            )


def names_a_size(key: object) -> bool:
    return isinstance(key, str) and _SIZE.fullmatch(key) is not None


def _values(reached: list[Part]) -> Iterator[tuple[Path, Any]]:
    """The children that are no parts, and have no rule."""
    for part in reached:
        if isinstance(part, Container) and not isinstance(part, List) and len(part.children) > len(part.parts):
            for name, child in part.children.items():
                if name not in part.parts and name not in part.shared:
                    yield (*part.path, name), child


def flat_rows(tree: Tree, reached: list[Part], size: int, only_of_size: bool) -> Iterator[tuple[Path, str]]:
    """A warning for an index or offsets with no rule, in a batch whose sizes agree all the same."""
    if only_of_size and size != 1:
        return
    rows = [part for part in reached if isinstance(part, Rows)]
    suspects = [part for part in rows if clues.may_be_a_sure_clue(clues.name_of(part.path), size == 1)]
    unruled = [part for part in suspects if part.along.rule is None or not part.along.rule.is_named]
    for clue in (clue for clue in clues.find_clues(tree, unruled) if clue.is_sure):
        if size == 1 and clue.sizes.start > 1 and clue.total not in (None, 1):
            yield clue.part.path, _packed(tree, rows, clue)
            return
        if size in clue.sizes and not only_of_size and (size > 1 or clue.part.along.joining):
            yield clue.part.path, _not_renumbered(clue)


def _packed(tree: Tree, rows: list[Rows], clue: clues.Clue) -> str:
    path, count = clue.part.path, clue.sizes.start
    plan = advice.best_plan(tree, dict.fromkeys(rows, 1), among=[count])
    cure = plan.sentence if plan else f"If they are samples, register {_HANDLER} for the batch's type."
    return (
        f"this batch is read as one sample, but {show(path)} shows {count} sequences in it. {cure} "
        f"If it is one sample, set {as_pattern(path)} to 0 in dims."
    )


def _not_renumbered(clue: clues.Clue) -> str:
    what = "an index of samples" if clue.kind == "index" else "offsets"
    return (
        f"{show(clue.part.path)} looks like {what}, but has no rule, so it is not renumbered for each shard. In dims, "
        f"give it and each part whose rows it divides the rule {clue.source}. If it is an ordinary value, give it 0."
    )
