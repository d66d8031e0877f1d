"""Put shards together: `concat` undoes a split, and `gather` merges outputs."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.handler import Along
from batchmove._core.paths import Path, reraise, type_name
from batchmove._core.patterns import Rule
from batchmove._core.routes import SHARED, Routes
from batchmove._handlers.tensors import join_rows
from batchmove._split import list_rules
from batchmove._split.split import shells_for
from batchmove._split.tree import ITEMS, MIXED, SAMPLES, Part, Scan


class Concat:
    verb = "concatenate"

    def __init__(self, routes: Routes, rule: Rule | None, axis: int = 0) -> None:
        self._routes, self._rule, self._axis = routes, rule, axis
        self._done: dict[tuple[int, ...], Any] = {}
        self._shells: dict[Part, Any] = {}
        self._sizes: Sequence[int | None] = ()
        self._at: Path = ()

    def run(self, shards: Sequence[Any], sizes: Sequence[int] | None = None) -> Any:
        roots = self._read(shards, sizes)
        # Given one batch twice, everything is the same object in both, and that says nothing about sharing.
        firsts = [next(root.leaves(), root).obj for root in roots]
        self._repeats = len(shards) == 1 or all(first is firsts[0] for first in firsts)
        try:
            return self._join(shards, [root if root.handler or root.rows is not None else None for root in roots], ())
        except Exception as error:
            reraise(error, self.verb, self._at)

    def _scan(self, shards: Sequence[Any], per_sample: set[Path]) -> list[Part]:
        return [Scan(self._routes, self.verb, per_sample).run(shard, self._rule, self._axis) for shard in shards]

    def _read(self, shards: Sequence[Any], sizes: Sequence[int] | None) -> list[Part]:
        """A list that is per sample in one shard is so in all, even in those where either reading fits."""
        roots = self._scan(shards, set())
        undecided = (part for root in roots for part in root.walk() if part.items and part.rows is not None)
        per_sample = {part.path for part in undecided if SAMPLES.is_marked(part)}
        if per_sample:
            roots = self._scan(shards, per_sample)
        if forced := self._forced(roots, sizes):
            roots = self._scan(shards, per_sample | forced)
        self._sizes = sizes or [self._size(root) for root in roots]
        return roots

    def _forced(self, roots: list[Part], sizes: Sequence[int] | None) -> set[Path]:
        return {part.path for part in _forced_lists(roots, None)}

    def _size(self, root: Part) -> int | None:
        if root.rows == MIXED:
            raise list_rules.disagreement(list(root.leaves()), self.verb)
        return root.rows

    def _join(self, values: Sequence[Any], found: Sequence[Part | None], path: Path) -> Any:
        self._at = path
        parts = [part for part in found if part is not None]
        if not parts:
            return self._join_values(values)
        first = parts[0]
        if len(parts) < len(found) or any(_family(part) != _family(first) for part in parts):
            raise Refusal(f"the shards hold different things there: {', '.join(map(_summary, values[:8]))}.")
        if first.loops_to is not None:
            if first.loops_to.rows is None:
                return first.obj
            if first.loops_to not in self._shells:
                self._shells[first.loops_to] = shells_for(first.loops_to, 1)[0]
            return self._shells[first.loops_to]
        key = tuple(map(id, parts))
        if key in self._done:
            return self._done[key]

        handler = first.handler
        if handler is None:
            joined = join_rows(values, first.axis)
        elif first.whole:
            joined = handler.concat(values, Along(first.axis, first.rule))
        elif first.rows is None and not self._repeats and self._is_shared(parts):
            joined = first.obj
        elif first.items is not None and self._holds_samples(parts):
            joined = handler.with_items(first.obj, [item for part in parts for item in part.items or ()])
        else:
            for part in parts:
                if odd := part.children.keys() ^ first.children.keys():
                    raise Refusal(f"only some shards have {sorted(map(repr, odd))[0]}. Give each the same keys.")
            children = dict(first.children)
            for name in [n for n in children if n not in first.shared and not self._is_setting(first, children[n])]:
                column = [part.children[name] for part in parts]
                children[name] = self._join(
                    column, [part.parts.get(name) for part in parts], path if name is ITEMS else (*path, name)
                )
            self._at = path
            joined = self._rebuild(first, children, values)
        self._done[key] = joined
        return joined

    def _rebuild(self, first: Part, children: dict[Any, Any], values: Sequence[Any]) -> Any:
        handler = first.handler
        assert handler is not None
        if all(children[name] is child for name, child in first.children.items()):
            return first.obj
        joined = handler.rebuild(first.obj, children)
        if handler.traits.size_attribute is not None:
            total = sum(getattr(value, handler.traits.size_attribute, 0) for value in values)
            object_state.assign(joined, {handler.traits.size_attribute: total})
        if first not in self._shells:
            return joined
        handler.rebuild_into(self._shells[first], joined)
        return self._shells[first]

    def _is_setting(self, owner: Part, value: Any) -> bool:
        """Whether a value describes its owner, and is no result."""
        return False

    def _holds_samples(self, parts: list[Part]) -> bool:
        noted = SAMPLES.noted(parts[0].obj) if parts[0].parts else None
        return parts[0].per_sample or (self._is_per_sample(parts) if noted is None else noted)

    def _is_shared(self, parts: list[Part]) -> bool:
        return all(part.obj is parts[0].obj for part in parts)

    def _matches_sizes(self, parts: list[Part]) -> bool:
        return all(size in (None, len(part.items or ())) for part, size in zip(parts, self._sizes, strict=True))

    def _is_per_sample(self, parts: list[Part]) -> bool:
        if len({len(part.items or ()) for part in parts}) > 1:
            return True
        if any(part.rows is not None for part in parts) or (not parts[0].path and list_rules.is_columns(parts[0])):
            return False
        return self._matches_sizes(parts) and not self._is_transposed(parts)

    def _is_transposed(self, parts: list[Part]) -> bool:
        pairs = zip(parts, self._sizes, strict=True)
        return all(size is not None and list_rules.is_transposed(part, size) for part, size in pairs)

    def _join_values(self, values: Sequence[Any]) -> Any:
        return values[0]


class Gather(Concat):
    """Outputs need not agree on a size: a model may return one row per graph and one per node."""

    verb = "gather"

    def __init__(self, routes: Routes, rule: Rule | None, device: torch.device, axis: int = 0) -> None:
        super().__init__(routes, rule, axis)
        self._device = device

    def _forced(self, roots: list[Part], sizes: Sequence[int] | None) -> set[Path]:
        # As in torch, a model's tuple is its several outputs. So is a list of one shape that is the whole
        # output, or that holds losses of shape [1].
        found: dict[Path, set[tuple[int, ...]]] = {}
        for part in (part for root in roots for part in root.walk() if part.items is not None):
            found.setdefault(part.path, set()).update(list_rules.shapes(part))
        lists = [part for part in _forced_lists(roots, sizes) if not isinstance(part.obj, tuple)]
        forced = {
            part.path
            for part in lists
            if list_rules.holds_records(part) or len(found[part.path]) > 1 or (part.path and found[part.path] != {(1,)})
        }
        # A list of records that is the whole output, such as detections, has one per sample.
        are_records = all(type(root.obj) is list and list_rules.holds_records(root) for root in roots)
        if are_records and (sizes is None or list(sizes) == [len(root.obj) for root in roots]):
            forced.add(())
        return forced

    def _size(self, root: Part) -> int | None:
        return None if root.rows == MIXED else root.rows

    def _is_shared(self, parts: list[Part]) -> bool:
        return False

    def _is_per_sample(self, parts: list[Part]) -> bool:
        first, lengths = parts[0], [len(part.items or ()) for part in parts]
        if len(set(lengths)) > 1:
            if isinstance(first.obj, tuple) and first.rows is not None and lengths != list(self._sizes):
                raise Refusal(f"the shards' tuples have the lengths {lengths}. If they are per sample, return lists.")
            return True
        if any(part.rows is not None for part in parts):
            return False
        if all(isinstance(item, str | bytes) for part in parts for item in part.items or ()):
            return True
        if any(isinstance(item, torch.Tensor) for item in first.items or ()) or self._is_transposed(parts):
            return False
        if isinstance(first.obj, tuple):
            return bool(first.path) and None not in self._sizes and self._matches_sizes(parts)
        return True

    def _is_setting(self, owner: Part, value: Any) -> bool:
        return isinstance(value, torch.Size | torch.dtype | torch.device) or (
            type(value) is bool and owner.handler is not None and owner.handler.traits.is_guess
        )

    def _join_values(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if all(value is None for value in values) or self._routes.opening[type(first)] is SHARED:
            return first
        if any(isinstance(value, torch.Tensor) for value in values):
            if all(isinstance(value, torch.Tensor | numbers.Number) for value in values):
                return torch.stack([torch.as_tensor(value, device=self._device) for value in values])
            raise Refusal(f"the shards hold different things there: {', '.join(map(_summary, values[:8]))}.")
        if all(isinstance(value, int | float | complex | np.number | np.bool_) for value in values):
            return torch.tensor([v.item() if isinstance(v, np.generic) else v for v in values], device=self._device)
        return np.stack(values) if all(isinstance(value, np.ndarray) for value in values) else list(values)


def _forced_lists(roots: list[Part], sizes: Sequence[int] | None) -> list[Part]:
    pairs = zip(roots, sizes or itertools.repeat(None), strict=False)
    return [
        part for root, size in pairs if root.rows is not None for part in (list_rules.force(root, size) or (0, []))[1]
    ]


def _family(part: Part) -> Any:
    return torch.Tensor if isinstance(part.obj, torch.Tensor) else type(part.obj)


def _summary(value: Any) -> str:
    shape = isinstance(value, torch.Tensor | np.ndarray) and not getattr(value, "is_nested", False)
    return f"{type_name(value)}{list(value.shape)}" if shape else type_name(value)
