"""Put shards together as their `Layout`s say.

Tensors and per-sample lists are laid end to end, and the containers around them are rebuilt. `Concat` and `Gather`
differ only in what becomes of plain values: the shards' `"loss": 0.5` and `"loss": 0.7` are an error for the one, since
a batch has room for only one of them, and the other stacks them.
"""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, Refusal, ShardError
from batchmove._core.object_state import all_equal
from batchmove._core.paths import Path, as_pattern, is_field_name, reraise, show, type_name
from batchmove._core.patterns import Rule, step_along
from batchmove._core.routes import SHARED, Routes
from batchmove._core.walk import StandIns
from batchmove._handlers import tensor_subclasses
from batchmove._handlers.containers import ITEMS
from batchmove._handlers.splitter import own_size
from batchmove._handlers.user import UserHandler
from batchmove._split import ragged
from batchmove._split.cut import check_own_size, point_back, says_size
from batchmove._split.layout import (
    MIXED,
    Container,
    Flat,
    Key,
    Layout,
    List,
    LookupTable,
    Loop,
    Part,
    Rows,
    array_shape,
)


class _Join:
    """Goes through the shards' trees side by side. A subclass says what becomes of plain values."""

    verb: str

    def __init__(self, layouts: Sequence[Layout], routes: Routes, pad: Rule | None) -> None:
        self._layouts, self._routes, self._pad = layouts, routes.opening, pad
        self._rows_of_group = functools.cache(ragged.rows_of_group)
        self._done: dict[tuple[Part, ...], Any] = {}
        self._stand_ins = StandIns()
        self._at: Path = ()

    def join_values(self, values: Sequence[Any], path: Path, owner: Container | None) -> Any:
        """What becomes of numbers, strings and the like."""
        raise NotImplementedError

    def run(self) -> Any:
        trees = [layout.tree for layout in self._layouts]
        try:
            return self._join([tree.batch for tree in trees], [tree.root for tree in trees], (), None)
        except Refusal as error:
            raise ShardError(f"cannot {self.verb} {show(self._at)}: {error}") from error.__cause__
        except Exception as error:
            if isinstance(error, BatchMoveError | Warning):
                raise
            reraise(error, self.verb, self._at)

    def _join(self, values: Sequence[Any], found: Sequence[Any], path: Path, owner: Container | None) -> Any:
        """Join what each shard has at `path`.

        Args:
            values: Those objects.
            found: The part for each of them, or `None` for one that has nothing to cut.
            owner: The container around them in the first shard.
        """
        self._at = path
        if all(part is None for part in found):
            return self.join_values(values, path, owner)
        first, key = found[0], tuple(found)
        if any(part is None or _family(part) != _family(first) for part in found):
            raise _different_things(values)
        if isinstance(first, Loop):
            return first.obj if first.target.rows is None else point_back(self._stand_ins, first.target, first)
        if key not in self._done:
            if not isinstance(first, Container):
                self._done[key] = self._leaf(list(found), values, path)
            elif isinstance(first, List) and first in self._layouts[0].per_sample:
                self._done[key] = first.handler.with_items(first.obj, [item for part in found for item in part.items])
            else:
                self._done[key] = self._rebuild(list(found), path)
        return self._done[key]

    def _leaf(self, parts: list[Any], values: Sequence[Any], path: Path) -> Any:
        """Join parts that are not opened: tensors, flat rows, tables, and objects that their handler joins."""
        first = parts[0]
        rule = None if first.shape is None else step_along(self._pad, path)
        fill = rule.matched[0].value if rule and rule.matched else None
        pad = functools.partial(_padded, fill=fill, path=path)
        if isinstance(first, Flat | Key):
            sizes = [layout.size for layout in self._layouts]
            if None in sizes:
                raise Refusal("it has a Ragged rule, but nothing says how many samples each shard has.")
            maps = [self._rows_of_group(part.group, size) for part, size in zip(parts, sizes, strict=True)]
            is_flat = all(map(ragged.has_rows, parts, maps))
            return ragged.concat(parts, maps, pad) if is_flat else self.join_values(values, path, None)
        if all(isinstance(part, LookupTable) for part in parts) and first not in self._layouts[0].per_sample:
            return self.join_values(values, path, None)
        return first.handler.concat(pad(values, first.along.axis), first.along)

    def _rebuild(self, parts: list[Container], path: Path) -> Any:
        first = parts[0]
        for part in parts:
            if odd := part.children.keys() ^ first.children.keys():
                shown = min(map(repr, filter(is_field_name, odd)), default="a certain key")  # a key may be data
                raise Refusal(f"only some shards have {shown}. Give each the same keys.")
        children = dict(first.children)
        for name in children:
            if name not in first.shared:
                values, found = [p.children[name] for p in parts], [p.parts.get(name) for p in parts]
                children[name] = self._join(values, found, path if name is ITEMS else (*path, name), first)
        self._at = path
        is_unchanged = all(children[name] is child for name, child in first.children.items())
        joined = first.obj if is_unchanged else self._remade(parts, children)
        if isinstance(first.handler, UserHandler):
            self._refuse_lost_state(parts, joined)
        return joined

    def _remade(self, parts: list[Container], children: dict[Any, Any]) -> Any:
        """The first shard's container around the joined children, with its own count of samples put right."""
        first, handler = parts[0], parts[0].handler
        joined = handler.rebuild(first.obj, children)
        if (name := handler.traits.size_attribute) is not None:
            object_state.assign(joined, {name: sum(getattr(part.obj, name, 0) for part in parts)})
        if handler.traits.inline not in (dict, list, tuple) and first.rows is not None:
            sizes = [(own_size(part.obj) if part.rows == MIXED else part.rows) or 0 for part in parts]
            if all(sizes) and all(map(says_size, parts, sizes)):
                check_own_size(first, joined, sizes[0], sum(sizes))
        return self._stand_ins.close(first, handler, joined)

    def _refuse_lost_state(self, parts: list[Container], joined: Any) -> None:
        """What a user's `Fields` or `Handler` does not name comes from the first shard, so the others must agree."""
        first, result = parts[0], _state(joined)
        states = [_state(part.obj) for part in parts]
        for name in dict.fromkeys(name for state in states for name in state if name not in first.children):
            values = [state.get(name) for state in states]
            is_first_shards = result.get(name) is values[0] and self._routes[type(values[0])] is not SHARED
            if not is_first_shards or all_equal(values) or _backs_a_child(parts, values):
                continue
            self._at = (*first.path, name)
            raise Refusal(
                f"the shards differ there, and the handler of {type_name(joined)} does not name it. Name it there "
                "too. If the first shard's will do, then also set it to None in dims."
            )


class Concat(_Join):
    """Gives the batch that `split` would cut into these shards."""

    verb = "concatenate"

    def join_values(self, values: Sequence[Any], path: Path, owner: Container | None) -> Any:
        first = values[0]
        if all(isinstance(value, torch.nn.Module) for value in values):
            differ = not all_equal([module.state_dict() for module in dict.fromkeys(values)])
        else:
            differ = self._routes[type(first)] is not SHARED and not all_equal(values)
        if differ:
            is_a_list_of_values = isinstance(owner, List) and owner.rows is None
            self._at = owner.path if owner is not None and is_a_list_of_values else path
            raise Refusal(
                "the shards differ there, and it is not one value for each sample. To keep one for each shard, use "
                f"gather. If the first shard's will do, pass dims={{{as_pattern(self._at)}: None}}."
            )
        return first


class Gather(_Join):
    """Merges a model's outputs, as torch's `gather` does."""

    verb = "gather"

    def __init__(self, layouts: Sequence[Layout], routes: Routes, pad: Rule | None, device: torch.device) -> None:
        super().__init__(layouts, routes, pad)
        self._device = device

    def join_values(self, values: Sequence[Any], path: Path, owner: Container | None) -> Any:
        first = values[0]
        if all(value is None for value in values) or self._routes[type(first)] is SHARED:
            return first
        if _describes_its_owner(first, owner) and (isinstance(first, torch.device) or all_equal(values)):
            return first
        if any(isinstance(value, torch.Tensor) for value in values):
            if not all(isinstance(value, torch.Tensor | numbers.Number) for value in values):
                raise _different_things(values)
            return torch.stack([torch.as_tensor(value, device=self._device) for value in values])
        if all(isinstance(value, int | float | complex | np.number | np.bool_) for value in values):
            return torch.tensor([v.item() if isinstance(v, np.generic) else v for v in values], device=self._device)
        return np.stack(values) if all(isinstance(value, np.ndarray) for value in values) else list(values)


def _describes_its_owner(value: Any, owner: Container | None) -> bool:
    """Whether a value is a setting, such as a flag or a dtype, and no result."""
    if owner is None:
        return False
    is_a_flag = type(value) is bool and owner.handler.traits.is_guess
    return is_a_flag or isinstance(value, torch.Size | torch.dtype | torch.device)


def _state(obj: Any) -> dict[Any, Any]:
    items = object_state.contents(obj)
    return (items if isinstance(items, dict) else {}) | object_state.attributes(obj)


def _backs_a_child(parts: list[Container], values: list[Any]) -> bool:
    """Whether the handler names it after all, as `rate` does the `_rate` behind that property."""
    return any(
        all(part.children[key] is value for part, value in zip(parts, values, strict=True)) for key in parts[0].children
    )


def _family(part: Part) -> tuple[type, type]:
    """Parts can be joined if this is the same for all of them."""
    kind = Rows if isinstance(part, LookupTable) else type(part)
    return kind, torch.Tensor if isinstance(part.obj, torch.Tensor) else type(part.obj)


def _different_things(values: Sequence[Any]) -> Refusal:
    return Refusal(f"the shards hold different things there: {', '.join(map(_summary, values[:8]))}.")


def _summary(value: Any) -> str:
    return type_name(value) if array_shape(value) is None else f"{type_name(value)}{list(value.shape)}"


# The `pad` option
#
# Each shard may be padded to its own longest sample, so that one has the shape (2, 7) and the next (2, 9). With
# `pad=0`, the first is filled up to (2, 9).


def _padded(values: Sequence[Any], axis: int, fill: Any, path: Path) -> Sequence[Any]:
    """Each of the tensors or arrays, filled up at the end of its other axes to the size of the largest."""
    if fill is None or len({value.ndim for value in values}) > 1:
        return values  # joining them gives any error
    largest = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    results = []
    for value in values:
        extra = [0 if n == axis % value.ndim else size - value.shape[n] for n, size in enumerate(largest)]
        results.append(_pad(value, extra, fill, path) if any(extra) else value)
    return results


def _pad(value: Any, extra: list[int], fill: Any, path: Path) -> Any:
    if not _can_hold(value, fill):
        raise Refusal(
            f"its dtype, {value.dtype}, cannot hold the pad value {fill!r}. "
            f"Give it one of its own, as in pad={{{as_pattern(path)}: 0}}."
        )
    if isinstance(value, np.ndarray):
        return np.pad(value, [(0, size) for size in extra], constant_values=fill)
    if value.layout is not torch.strided:
        raise Refusal("a sparse tensor cannot be padded. Give the shards one shape.")
    fill = float(fill) if value.is_floating_point() else fill  # torch takes no integer of over 64 bits
    result = value.new_full([size + more for size, more in zip(value.shape, extra, strict=True)], fill)
    result[tuple(slice(size) for size in value.shape)] = value
    return tensor_subclasses.with_state_of(value, result)


def _can_hold(value: Any, fill: Any) -> bool:
    """A mask of booleans would take -100 for `True`."""
    is_tensor = isinstance(value, torch.Tensor)
    if value.is_complex() if is_tensor else value.dtype.kind not in "biuf":
        return True
    if isinstance(fill, complex):
        return False
    if is_tensor and value.is_floating_point():
        return not math.isfinite(fill) or abs(fill) <= torch.finfo(value.dtype).max
    if not is_tensor and value.dtype.kind == "f":
        return True
    if str(value.dtype).endswith("bool"):
        return fill in (0, 1)
    limits = torch.iinfo(value.dtype) if is_tensor else np.iinfo(value.dtype)
    return bool(limits.min <= fill <= limits.max and fill == int(fill))
