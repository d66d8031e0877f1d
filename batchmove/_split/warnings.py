"""Warnings for batches whose shards may be wrong. Each function yields paths, each with its message."""

import array
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch

from batchmove._core.paths import Path, as_pattern, has_pattern, show, type_name
from batchmove._split import advice, clues
from batchmove._split.list_facts import may_be_a_setting
from batchmove._split.lists import IN_DOUBT, Reading
from batchmove._split.ragged import flat_axis
from batchmove._split.refusals import HANDLER, says_size
from batchmove._split.tree import Container, List, Part, Rows, Table, Tree

_SIZE = re.compile(r"_*(batch_size|bsz|n(um)?_?(samples|examples|sentences|graphs))")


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
    is_time_major = per_sample and isinstance(part.obj, tuple) and part.rows is not None
    axis = 1 if is_time_major else part.along.axis
    structure = f"structure, with every sample in each of its items ({_rule((*part.path, '*'), axis)})"
    if may_be_a_setting(part):
        structure = f"one value that all samples share ({_rule(part.path, None)})"
    taken, other = (samples, structure) if per_sample else (structure, samples)
    return (
        f"{show(part.path)} can be read in two ways. It was read as {taken}, but may be {other}. "
        "Pass the rule that is right."
    )


def shared_by_mistake(reached: list[Part], was_cut: Collection[Part], size: int) -> Iterator[tuple[Path, str]]:
    """A warning for each part that every shard gets whole, though it seems to describe the samples."""
    for part in reached:
        whole = f"every shard gets the whole of {show(part.path)}, a {type_name(part.obj)}"
        if isinstance(part, Table) and part not in was_cut and part.length != 1:
            yield part.path, f"{whole} of {part.length} rows, in a batch of {size}. {_if_shared(part.path)}"
        elif isinstance(part, Container) and part not in was_cut and says_size(part, size):
            yield (
                part.path,
                f"{whole} whose length is the batch's size. To cut it, register {HANDLER}. {_if_shared(part.path)}",
            )
    for path, value in _values(reached):
        if isinstance(value, range | array.array) and len(value) == size:
            yield path, f"every shard gets the whole of {show(path)}. To cut it, make it a list. {_if_shared(path)}"
        elif isinstance(value, torch.nn.Module) and {t.shape[:1] for t in (*value.parameters(), *value.buffers())} == {
            (size,)
        }:
            whole = f"every shard gets the whole of {show(path)}, a Module whose tensors have a row for each sample"
            yield path, f"{whole}. To cut it, register {HANDLER} for {type_name(value)}. {_if_shared(path)}"


def stale_sizes(reached: list[Part], size: int) -> Iterator[tuple[Path, str]]:
    for path, value in _values(reached):
        if type(value) is int and value == size and _names_a_size(path[-1]):
            yield (
                path,
                (
                    f"{show(path)} seems to be the number of samples, but numbers are passed on as they are. Use "
                    f"batchmove.batch_size instead. If it is meant to stay the same, pass {_rule(path, None)}."
                ),
            )


def _names_a_size(key: object) -> bool:
    return isinstance(key, str) and _SIZE.fullmatch(key) is not None


def _values(reached: list[Part]) -> Iterator[tuple[Path, Any]]:
    """The children that are no parts, and have no rule."""
    for part in reached:
        if isinstance(part, Container) and not isinstance(part, List) and len(part.children) > len(part.parts):
            for name, child in part.children.items():
                if name not in part.parts and name not in part.shared:
                    yield (*part.path, name), child


def flat_rows(tree: Tree, reached: list[Part], size: int, only_of_size: bool) -> Iterator[tuple[Path, str]]:
    """A warning for an index, offsets or lengths with no rule, in a batch whose sizes agree all the same."""
    rows = [part for part in reached if isinstance(part, Rows)]
    lists = [part for part in reached if isinstance(part, List) and part.rows is None and part.items]
    suspects = [part for part in rows if clues.may_be_a_sure_clue(clues.name_of(part.path))]
    unruled = [part for part in (*suspects, *lists) if not _has_a_rule(part)]
    for clue in clues.find_clues(tree, unruled):
        if _shows_other_samples(clue, rows, size):
            yield clue.part.path, _other_samples(tree, rows, clue, size)
            return
        is_cut = not only_of_size and (size > 1 or clue.part.along.joining)
        if clue.is_sure and size in clue.sizes and is_cut and clue.total in (None, size):
            yield clue.part.path, _not_renumbered(clue)


def _has_a_rule(part: Part) -> bool:
    return part.along.rule is not None and bool(part.along.rule.is_named or part.along.rule.matched)


def _shows_other_samples(clue: clues.Clue, rows: list[Rows], size: int) -> bool:
    """Whether the batch's rows seem to be flat ones: tokens of three sequences, or the points of two clouds."""
    count = clue.sizes.start
    if clue.total is None or count < 2 or count == size or not (clue.is_sure or clue.kind == "lengths"):
        return False
    if clue.kind == "index" and 1 < size < 2 * count:
        return False  # about one row a sample, so the size may well be right
    return clue.total > 1 and any(part.shape and flat_axis(part.shape, clue.total) is not None for part in rows)


def _other_samples(tree: Tree, rows: list[Rows], clue: clues.Clue, size: int) -> str:
    path, count = clue.part.path, clue.sizes.start
    plan = advice.best_plan(tree, {part: part.rows for part in rows}, among=[count])
    cure = plan.sentence if plan else f"If that is right, register {HANDLER} for the batch's type."
    stays = None if isinstance(clue.part, List) and len(clue.part.items) != size else 0
    return (
        f"this batch is read as {size} sample(s), but {show(path)} shows {count} in it. {cure} "
        f"If it is an ordinary value, set {as_pattern(path)} to {stays} in dims."
    )


def _not_renumbered(clue: clues.Clue) -> str:
    what = "an index of samples" if clue.kind == "index" else "offsets"
    return (
        f"{show(clue.part.path)} looks like {what}, but has no rule, so it is not renumbered for each shard. In dims, "
        f"give it and each part whose rows it divides the rule {clue.source}. If it is an ordinary value, give it 0."
    )
