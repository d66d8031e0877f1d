"""Spot the parts of a batch that tell each sample's flat rows apart: an index, offsets, lengths or a grid.

A clue needs both the name and the form. Values are looked at only on the host, so that this never waits for a device.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from batchmove._core.paths import Argument, Path, as_pattern, has_pattern
from batchmove._split.tree import Container, List, Part, Rows, Tree


class Clue(NamedTuple):
    part: Part
    kind: str
    """"index", "offsets" or "lengths"."""
    sizes: range
    """The numbers of samples that it fits."""
    total: int | None
    """The number of flat rows. Offsets that leave it out have `None`."""
    source: str
    """The `Ragged` rule, as Python."""
    is_sure: bool = False
    """Whether the name leaves no doubt. `batch_idx` does, but `idx` may be each sample's place in the dataset."""


_SAMPLE_INDEX = re.compile(r"(^|_)((batch|seq|sequence)_?(idx|index|indices|inds?)|batch_?ids?)$")
_ANY_INDEX = re.compile(
    r"(^|_)(batch|(image|img|sample|example|graph|segment|seq|sequence)_?(idxs?|index|indices|inds?|ids?))$"
    r"|^_?(idx|index)(_m)?$"
)
_OFFSETS = re.compile(r"(^|_)(offsets?|(ind)?ptr|row_splits)($|_)|^cu_")
_LENGTHS = re.compile(r"(^|_)(n|num|counts?|sizes|\w*lens?|\w*lengths?)($|_)")
_GRID = re.compile(r"(^|_)(grid|grids|thw|shapes)($|_)")
_POSITIONS = re.compile(r"^position_ids$")
_ANY_SIZE = 1 << 62


def name_of(path: Path) -> str:
    return next((step.lower() for step in reversed(path) if isinstance(step, str) and len(step) < 200), "")


@functools.lru_cache(maxsize=1024)
def may_be_a_sure_clue(name: str) -> bool:
    return any(names.search(name) for names in (_SAMPLE_INDEX, _ANY_INDEX, _OFFSETS, _POSITIONS))


def holds_indices(part: Part) -> bool:
    """Whether it may point at other rows, as `edge_index` does, so that cutting its own rows is not enough."""
    name = name_of(part.path)
    return bool(
        re.search(r"(^|_)(idxs?|index|indices|edges|faces?|pairs|senders|receivers|neighbou?rs|src|dst)($|_)", name)
    ) and _is_integer(part)


def find_clues(tree: Tree, parts: Iterable[Part]) -> list[Clue]:
    clues = [clue for part in parts if has_pattern(part.path) for clue in _clues(tree, part, name_of(part.path))]
    explained = {clue.total for clue in clues if clue.is_sure}
    return [clue for clue in clues if clue.is_sure or clue.kind != "index" or clue.total not in explained]


def _clues(tree: Tree, part: Part, name: str) -> Iterator[Clue]:
    if not any(names.search(name) for names in (_ANY_INDEX, _OFFSETS, _LENGTHS, _GRID, _POSITIONS, _SAMPLE_INDEX)):
        return
    numbers = _host_numbers(part)
    if numbers is None:
        if _SAMPLE_INDEX.search(name) and part.shape is not None and len(part.shape) == 1 and not _is_on_host(part):
            yield Clue(part, "index", range(1, _ANY_SIZE), part.shape[0], _rule("index", part), True)
        return
    count, is_one_row = numbers.size, numbers.squeeze().ndim <= 1
    if _POSITIONS.search(name) and numbers.shape in ((1, count), (count,)) and numbers.flat[0] == 0:
        lengths = f"{_lookup(tree, part.path)}.eq(0).flatten().cumsum(0).bincount()[1:]"
        if _restarts(numbers.flatten()) and isinstance(part.obj, torch.Tensor):
            yield Clue(part, "lengths", _only(int((numbers == 0).sum())), count, _function(lengths), True)
    elif is_one_row:
        yield from _row_clues(part, name, numbers.flatten())
    elif _GRID.search(name) and numbers.ndim == 2 and _is_integer(part) and isinstance(part, Rows):
        rule = _function(f"{_lookup(tree, part.path)}.prod(-1)")
        yield Clue(part, "lengths", _only(len(numbers)), int(numbers.prod(-1).sum()), rule)


def _row_clues(part: Part, name: str, numbers: np.ndarray) -> Iterator[Clue]:
    count, is_sorted = len(numbers), bool((np.diff(numbers) >= 0).all())
    if _OFFSETS.search(name):
        if is_sorted and numbers[0] == 0 and _is_integer(part):
            yield Clue(part, "offsets", _only(count - 1), int(numbers[-1]), _rule("offsets", part), True)
            yield Clue(part, "offsets", _only(count), None, _rule("offsets", part), 0 < numbers[-1] <= count)
    elif _SAMPLE_INDEX.search(name) or (_ANY_INDEX.search(name) and is_sorted):
        is_sure = _is_surely_an_index(part, name, numbers, is_sorted)
        yield Clue(part, "index", range(int(numbers.max()) + 1, _ANY_SIZE), count, _rule("index", part), is_sure)
    elif _LENGTHS.search(name) and _is_integer(part):
        yield Clue(part, "lengths", _only(count), int(numbers.sum()), _rule("lengths", part))


def _is_surely_an_index(part: Part, name: str, numbers: np.ndarray, is_sorted: bool) -> bool:
    """`sample_idx` may be each sample's place in the dataset, but then no number is there twice."""
    if part.shape is not None and part.shape[1:] == (1,):
        return False  # a column, as a sample's experimental batch is
    if _SAMPLE_INDEX.search(name):
        return name == "batch_idx" or (is_sorted and numbers[-1] > 0)
    has_repeats = is_sorted and numbers[0] == 0 < numbers[-1] and len(set(numbers.tolist())) < len(numbers)
    return bool(has_repeats) and not name.endswith(("id", "ids"))


def _restarts(positions: np.ndarray) -> bool:
    """Whether it counts up from 0 more than once. Padding on the left, with its run of zeros, does not."""
    zeros = positions == 0
    return bool((zeros[1:] | (np.diff(positions) == 1)).all() and (zeros[1:] & ~zeros[:-1]).any())


def _only(size: int) -> range:
    return range(size, size + 1)


def _rule(argument: str, part: Part) -> str:
    return f"batchmove.Ragged({argument}={as_pattern(part.path)})"


def _function(expression: str) -> str:
    return f"batchmove.Ragged(lengths=lambda batch: {expression})"


def _lookup(tree: Tree, path: Path) -> str:
    """Python for the part at `path`, such as `batch["images"].grid`."""
    source, part = "batch", tree.root
    for step in path:
        assert isinstance(part, Container)
        if not isinstance(step, Argument):
            is_item = isinstance(part.obj, Mapping) or not isinstance(step, str)
            source += f"[{step!r}]" if is_item else f".{step}"
        part = part.parts.get(step, part)
    return source


def _is_on_host(part: Part) -> bool:
    return not isinstance(part.obj, torch.Tensor) or part.obj.is_cpu


def _is_integer(part: Part) -> bool:
    if isinstance(part.obj, torch.Tensor):
        return not (part.obj.is_floating_point() or part.obj.is_complex() or part.obj.dtype is torch.bool)
    return not isinstance(part.obj, np.ndarray) or part.obj.dtype.kind in "iu"


def _host_numbers(part: Part) -> np.ndarray | None:
    """Its values, if they are on the host, and all are whole numbers that are not negative."""
    obj = part.obj
    if isinstance(part, List):
        obj = np.array(part.items) if all(type(item) is int for item in part.items) else None
    elif type(obj) is torch.Tensor and obj.is_cpu and obj.layout is torch.strided and part.shape is not None:
        obj = None if obj.ndim > 2 or obj.is_complex() or obj.is_quantized else obj.detach().double().numpy()
    if not isinstance(obj, np.ndarray) or not obj.size or obj.dtype.kind not in "iuf" or not np.isfinite(obj).all():
        return None
    return obj.astype(np.int64) if (obj >= 0).all() and (obj == obj.round()).all() else None
