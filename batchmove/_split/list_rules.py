"""Find the number of samples, and tell per-sample lists from lists that are structure.

docs/splitting.md states the rule that this implements.
"""

from typing import Any

import numpy as np
import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import Argument, as_pattern, show
from batchmove._split.tree import MIXED, Part


def _is_undecided(part: Part) -> bool:
    return part.items is not None and not part.per_sample


def _kind(part: Part, depth: int = 3) -> object:
    """What samples have in common, however much their sizes differ."""
    obj = part.obj
    if part.handler is None and part.loops_to is None:
        return obj.ndim, obj.dtype
    if part.whole or not depth:
        return type(obj)
    if part.items is None:
        return type(obj), frozenset(part.children)
    return type(obj), next((_kind(inner, depth - 1) for inner in part.parts.values() if inner.rows != 0), None)


def _is_alike(part: Part) -> bool:
    """Whether the items look like samples of one dataset."""
    others = (item for key, item in part.children.items() if key not in part.parts)
    kinds = {_kind(inner) for inner in part.parts.values() if inner.rows != 0}
    return len(kinds) <= 1 and all(item is None for item in others)


def holds_records(part: Part) -> bool:
    inners = part.parts.values()
    return bool(inners) and all(inner.handler and inner.items is None and not inner.whole for inner in inners)


def _holds_graphs(part: Part) -> bool:
    items = part.parts.values()
    return len(items) == len(part.children) > 0 and all(p.handler and p.handler.is_one_sample(p.obj) for p in items)


def _is_scalar(value: Any) -> bool:
    return type(value) in (int, float, str) or (isinstance(value, torch.Tensor) and not value.ndim)


def _are_samples(records: Part) -> bool:
    """Whether a list of records is unlike what collating gives, which is lists, and no bare numbers."""
    values = (value for record in records.parts.values() for value in record.children.values())
    return isinstance(records.obj, tuple) or any(map(_is_scalar, values))


def shapes(part: Part) -> set[tuple[int, ...]]:
    """Those of the tensors and arrays in it."""
    arrays = (inner.obj for inner in part.walk() if isinstance(inner.obj, torch.Tensor | np.ndarray))
    return {tuple(array.shape) for array in arrays if not getattr(array, "is_nested", False)}


def _agrees_by_chance(root: Part, lists: list[Part]) -> tuple[int, list[Part]] | None:
    """Images all have 3 channels, and may all have 3 boxes. The lists around them give the true size away."""

    def are_images(part: Part) -> bool:
        return root.rows in (1, 3) and all(len(shape) == 3 for shape in shapes(part))

    if _is_undecided(root) and isinstance(root.obj, list) and holds_records(root) and _is_alike(root):
        return (len(root.parts), [root]) if _are_samples(root) and are_images(root) else None
    tried = {root.rows}
    for part in lists:
        length = len(part.items or ())
        if not part.path or part.rows is None or length in tried or not _is_alike(part):
            continue
        flat = [p for p in lists if p.path and not p.parts and len(p.items or ()) == length]
        if holds_records(part):
            suspect = _are_samples(part)
        else:
            suspect = len(shapes(part)) > 1 and (are_images(part) or (bool(flat) and root.rows in (1, 2, 3)))
        if suspect:
            tried.add(length)
            if (attempt := _Attempt(root, length)).fits and len(attempt.lists + flat) > 1:
                return length, attempt.lists
    return None


class _Attempt:
    """Tries to read a batch as `size` samples."""

    def __init__(self, root: Part, size: int, *, any_list: bool = False) -> None:
        self.size, self._any_list = size, any_list
        self._results: dict[int, bool] = {}
        self._chosen: set[int] = set()
        self.fits = self._fit(root)
        self.lists: list[Part] = []
        """The lists that have to be per sample."""
        self.doubtful: list[Part] = []
        """The lists that fit either way."""
        self.confirmed = False
        """Whether something other than the length of an undecided list has this size."""
        stack, seen = [root] if self.fits else [], set()
        while stack:
            part = stack.pop()
            if id(part) in seen or part.rows is None:
                continue
            seen.add(id(part))
            if id(part) in self._chosen:
                self.lists.append(part)
            elif part.per_sample or not part.parts:
                self.confirmed = True
            elif part.path and part.rows == size and self._could_be_samples(part) and _is_alike(part):
                self.doubtful.append(part)
            else:
                stack += part.parts.values()

    def _could_be_samples(self, part: Part) -> bool:
        return _is_undecided(part) and len(part.items or ()) == self.size

    def _fit(self, part: Part) -> bool:
        if part.rows is None or part.rows == self.size:
            return True
        if part.per_sample or not part.parts:
            return False
        if id(part) not in self._results:
            possible = self._could_be_samples(part)
            alike = possible and _is_alike(part)
            # The batch itself is usually a tuple of inputs and targets, so there structure comes first.
            chosen = alike and (bool(part.path) or _is_list_of_tuples(part))
            fits = chosen
            if not fits:
                fits = True
                for inner in part.parts.values():
                    fits = fits and self._fit(inner)
            if not fits and (alike or (possible and self._any_list and part.path)):
                fits = chosen = True
            if chosen:
                self._chosen.add(id(part))
            self._results[id(part)] = fits
        return self._results[id(part)]


def _is_list_of_tuples(part: Part) -> bool:
    return isinstance(part.obj, list) and all(isinstance(item, tuple) for item in part.items or ())


def force(root: Part, size: int | None = None) -> tuple[int, list[Part]] | None:
    """The size, and the lists of tensors that must be per sample for all sizes to agree; `None` if none do."""
    lists = [part for part in root.walk() if _is_undecided(part)]
    holding = [part for part in lists if part.rows is not None]
    if size is None and (graphs := [part for part in holding if _holds_graphs(part)]):
        size = len(graphs[0].parts)
    if size is not None:
        attempt = _Attempt(root, size, any_list=True)
        return (size, attempt.lists) if attempt.fits else None

    if root.rows is not None and root.rows != MIXED:
        return _agrees_by_chance(root, lists) or (root.rows, [])

    first = holding[:1] if holding and _is_list_of_tuples(holding[0]) else []
    lengths = dict.fromkeys(len(part.items or ()) for part in [*first, *(p for p in holding if p.path), *holding])
    for any_list in (False, True):
        attempts = [a for length in lengths if (a := _Attempt(root, length, any_list=any_list)).fits]
        if confirmed := next((attempt for attempt in attempts if attempt.confirmed), None):
            return confirmed.size, confirmed.lists
        if attempts and not any_list:
            return attempts[0].size, attempts[0].lists + attempts[0].doubtful
    return None


def is_columns(root: Part) -> bool:
    """Whether a batch that is a list of values holds a column per item, and not a sample per item."""
    items = root.items or []
    column = (list, tuple) if isinstance(root.obj, tuple) else tuple
    return bool(items) and all(isinstance(item, column) and len(set(map(type, item))) <= 1 for item in items)


def size_of_values(root: Part) -> list[Part]:
    """For a batch without tensors, its outermost lists."""
    if _is_undecided(root) and not is_columns(root):
        return [root]
    found, stack, seen = [], list(root.parts.values()), set()
    while stack:
        part = stack.pop()
        if id(part) not in seen:
            seen.add(id(part))
            if _is_undecided(part):
                found.append(part)
            else:
                stack += part.parts.values()
    return found[::-1]


def read(root: Part, has_lists: bool, verb: str) -> int | None:
    """The number of samples, or `None` if nothing says. Marks the per-sample lists."""
    if root.rows != MIXED and not has_lists:
        return root.rows
    if root.rows is None:
        lists = size_of_values(root)
        for part in lists:
            part.per_sample, part.rows = True, len(part.items or ())
        if len({part.rows for part in lists}) > 1:
            raise disagreement(lists, verb)
        return lists[0].rows if lists else None

    forced = force(root)
    if forced is None:
        raise disagreement(_suspects(root), verb)
    size, lists = forced
    for part in lists:
        part.per_sample, part.rows = True, size
    for part in root.walk():
        if part.path and _is_undecided(part) and len(part.items or ()) == size:
            if part.rows is None and not is_transposed(part, size):
                part.per_sample, part.rows = True, size
            elif part.rows is not None and holds_records(part) and _is_alike(part):
                part.per_sample = _are_samples(part)
    return size


def is_transposed(part: Part, size: int) -> bool:
    """Whether this is what `default_collate` makes of lists of strings: a tuple per position."""
    columns = part.items or []
    return isinstance(part.obj, list) and all(
        type(column) is tuple and len(column) == size and all(type(text) is str for text in column)
        for column in columns
    )


def _suspects(root: Part) -> list[Part]:
    """The parts to name in an error, leaving out the insides of lists that are probably per sample."""
    firm = next((part.rows for part in root.leaves() if not any(type(step) is int for step in part.path[1:])), None)
    for part in root.walk():
        likely = part.rows == MIXED or len(part.items or ()) == firm != part.rows
        if likely and part.path and part.rows is not None and _is_undecided(part) and _is_alike(part):
            part.per_sample, part.rows = True, len(part.items or ())
    return list(root.leaves())


def _has(part: Part) -> str:
    unit = "item" if part.per_sample else "sample" if part.whole else "row"
    return f"{show(part.path)} has {part.rows} {unit}{'' if part.rows == 1 else 's'}"


def disagreement(parts: list[Part], verb: str) -> BatchMoveError:
    sizes: list[Any] = [part.rows for part in parts]
    usual = max(dict.fromkeys(sizes), key=sizes.count)
    good, odd = parts[sizes.index(usual)], next((part for part in parts if part.rows != usual), parts[-1])
    if len(odd.path) == 1 and isinstance(odd.path[0], Argument):
        cure = "If it is shared by all samples, pass it by keyword, and set that name to None in dims."
    else:
        cure = f"If {show(odd.path)} is shared by all samples, pass dims={{{as_pattern(odd.path)}: None}}."
    for part, size in ((odd, good.rows), (good, odd.rows)):
        shape = () if part.handler or getattr(part.obj, "is_nested", False) else tuple(part.obj.shape)
        if size in shape and as_pattern(part.path) != '""':
            axis = shape.index(size)
            cure += (
                f" If {show(part.path)} has its samples on axis {axis}, pass dims={{{as_pattern(part.path)}: {axis}}}."
            )
            break
    return BatchMoveError(f"cannot {verb} this batch: {_has(good)}, but {_has(odd).replace(' rows', '')}.\n{cure}")
