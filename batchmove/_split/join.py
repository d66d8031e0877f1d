"""`Join`: the traversal that puts the shards' trees together. `concat` and `gather` differ in what they decide."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.cycles import StandIns
from batchmove._core.equality import all_equal
from batchmove._core.errors import BatchMoveError, Refusal, ShardError
from batchmove._core.handler import Along
from batchmove._core.paths import Path, reraise, shorten, show, type_name
from batchmove._core.patterns import Rule
from batchmove._handlers.user import UserHandler
from batchmove._split import carried, padding, ragged, refusals
from batchmove._split.samples import SampleFinder
from batchmove._split.scan import ITEMS
from batchmove._split.split import point_back
from batchmove._split.tree import Container, Flat, Key, List, Loop, Part, Rows, Table, Tree


class Join:
    verb: str

    def __init__(self, finder: SampleFinder, pad: Rule | None, axis: int = 0) -> None:
        self.finder, self.pad = finder, pad
        self.along = Along(axis, joining=True)
        self.sizes: Sequence[int | None] = ()
        """The number of samples in each shard, where it is known. `read` sets it."""
        self._row_map = functools.cache(ragged.row_map)
        self._done: dict[tuple[Part, ...], Any] = {}
        self._stand_ins = StandIns()
        self._at: Path = ()

    def read(self, trees: list[Tree]) -> None:
        raise NotImplementedError

    def is_shared(self, parts: Sequence[Part]) -> bool:
        """Whether a part with no tensors is to be taken from the first shard, without a look inside."""
        raise NotImplementedError

    def is_per_sample(self, lists: list[List]) -> bool:
        raise NotImplementedError

    def join_values(self, values: Sequence[Any], path: Path, owner: Container | None) -> Any:
        """What becomes of numbers, strings and the like."""
        raise NotImplementedError

    def run(self, shards: Sequence[Any]) -> Any:
        trees = [self.finder.scan(shard, self.along, self.verb) for shard in shards]
        self.read(trees)
        if self.finder.rule is not None and self.finder.rule.axis is None:
            return shards[0]
        try:
            return self._join(shards, [tree.root for tree in trees], (), None)
        except Refusal as error:
            raise ShardError(f"cannot {self.verb} {show(self._at)}: {error}") from error.__cause__
        except Exception as error:
            if isinstance(error, BatchMoveError | Warning):
                raise
            reraise(error, self.verb, self._at)

    def fit_sizes(self, lengths: Sequence[int]) -> bool:
        return all(size in (None, length) for size, length in zip(self.sizes, lengths, strict=True))

    def _join(self, values: Sequence[Any], found: Sequence[Any], path: Path, owner: Container | None) -> Any:
        self._at = path
        if all(part is None for part in found):
            return self.join_values(values, path, owner)
        first, key = found[0], tuple(found)
        if any(part is None or _family(part) != _family(first) for part in found):
            raise different_things(values)
        if isinstance(first, Loop):
            return first.obj if first.target.rows is None else point_back(self._stand_ins, first.target, first)
        if key not in self._done:
            if not isinstance(first, Container):
                self._done[key] = self._leaf(list(found), values, path)
            elif first.rows is None and self.is_shared(found):
                self._done[key] = first.obj
            elif isinstance(first, List) and self.is_per_sample(list(found)):
                self._done[key] = first.handler.with_items(first.obj, [item for part in found for item in part.items])
            else:
                self._done[key] = self._rebuild(list(found), path)
        return self._done[key]

    def _leaf(self, parts: list[Any], values: Sequence[Any], path: Path) -> Any:
        first = parts[0]
        fill = None if first.shape is None else padding.pad_value(self.pad, path)
        pad = functools.partial(padding.padded, fill=fill, path=path)
        if isinstance(first, Flat | Key):
            if None in self.sizes:
                raise Refusal("it has a Ragged rule, but nothing says how many samples each shard has.")
            maps = [self._row_map(part.group, size) for part, size in zip(parts, self.sizes, strict=True)]
            is_flat = all(map(ragged.has_rows, parts, maps))
            return ragged.concat(parts, maps, pad) if is_flat else self.join_values(values, path, None)
        if all(isinstance(part, Table) for part in parts):
            lengths = [part.length for part in parts]
            is_one_table = not self.fit_sizes(lengths) and (all_equal(values) or set(lengths) == {1})
            if is_one_table or self.is_shared(parts):
                return self.join_values(values, path, None)
        return first.handler.concat(pad(values, first.along.axis), first.along)

    def _rebuild(self, parts: list[Container], path: Path) -> Any:
        first = parts[0]
        for part in parts:
            if odd := part.children.keys() ^ first.children.keys():
                raise Refusal(f"only some shards have {shorten(min(map(repr, odd)))}. Give each the same keys.")
        children = dict(first.children)
        for name in children:
            if name not in first.shared:
                values, found = [p.children[name] for p in parts], [p.parts.get(name) for p in parts]
                children[name] = self._join(values, found, path if name is ITEMS else (*path, name), first)
        self._at = path
        is_unchanged = all(children[name] is child for name, child in first.children.items())
        joined = first.obj if is_unchanged else self._remade(parts, children)
        if isinstance(first.handler, UserHandler):
            self.finder.warn(carried.lost_state(parts, joined, self.finder.routes))
        return joined

    def _remade(self, parts: list[Container], children: dict[Any, Any]) -> Any:
        first, handler = parts[0], parts[0].handler
        joined = handler.rebuild(first.obj, children)
        if (name := handler.traits.size_attribute) is not None:
            object_state.assign(joined, {name: sum(getattr(part.obj, name, 0) for part in parts)})
        if handler.traits.inline not in (dict, list, tuple) and first.rows is not None:
            refusals.check_joined_size(parts, joined)
        return self._stand_ins.close(first, handler, joined)


def _family(part: Part) -> tuple[type, type]:
    kind = Rows if isinstance(part, Table) else type(part)
    return kind, torch.Tensor if isinstance(part.obj, torch.Tensor) else type(part.obj)


def different_things(values: Sequence[Any]) -> Refusal:
    return Refusal(f"the shards hold different things there: {', '.join(map(_summary, values[:8]))}.")


def _summary(value: Any) -> str:
    has_shape = isinstance(value, torch.Tensor | np.ndarray) and not getattr(value, "is_nested", False)
    return f"{type_name(value)}{list(value.shape)}" if has_shape else type_name(value)
