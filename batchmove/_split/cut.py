"""Cut a batch as its `Layout` says, at the same samples everywhere.

Each tensor and each per-sample list is cut, and the containers around them are rebuilt once for each shard. What has
no samples goes to every shard as it is. `Reorder` takes the samples in any order, for `collect`.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, Refusal
from batchmove._core.paths import as_pattern, reraise, type_name
from batchmove._core.walk import StandIns, can_fill_later
from batchmove._handlers.splitter import own_size
from batchmove._split import ragged, receipts
from batchmove._split.layout import Container, Flat, Key, Layout, List, LookupTable, Loop, Part, Rows, descend

Pieces = Sequence[Any] | None
"""What each shard gets of a part. `None` means that all of them share the original."""


def shard_sizes(size: int, parts: int | Sequence[int]) -> list[int]:
    """For a number of `parts`, at most that many sizes, none zero, that differ by at most one."""
    if not isinstance(parts, int):
        if sum(parts) != size:
            raise BatchMoveError(
                f"cannot split this batch: it has {size} samples, but the sizes add up to {sum(parts)}."
            )
        return list(parts)
    if not size:
        raise BatchMoveError("cannot split this batch: it has no samples. Skip empty batches.")
    parts = min(parts, size)
    least, extra = divmod(size, parts)
    return [least + 1] * extra + [least] * (parts - extra)


def point_back(stand_ins: StandIns, key: Any, loop: Loop) -> Any:
    """What a copy holds in place of the ancestor that `loop` refers to."""
    if not can_fill_later(loop.obj):
        raise Refusal(
            f"it leads back to an immutable container. If it is shared, pass dims={{{as_pattern(loop.path)}: None}}."
        )
    return stand_ins.point_at(key, loop.obj)


class Cut:
    """One cutting of one batch, into shards of the given sizes."""

    def __init__(self, layout: Layout, sizes: list[int]) -> None:
        self._layout, self._sizes = layout, sizes
        self._bounds = [0, *itertools.accumulate(sizes)]
        self._whole = layout.size or 0
        self._rows_of_group = functools.cache(ragged.rows_of_group)
        self._stand_ins = StandIns()
        self._done: dict[Part, Pieces] = {}

    @property
    def pieces(self) -> dict[Part, Sequence[Any]]:
        """Those of each part that was cut."""
        return {part: pieces for part, pieces in self._done.items() if pieces is not None}

    def run(self) -> list[Any]:
        root = self._layout.tree.root
        assert root is not None
        self._at = root
        try:
            shards = self._cut(root)
        except Exception as error:
            reraise(error, "split", self._at.path)
        return [root.obj] * len(self._sizes) if shards is None else list(shards)

    def take_rows(self, part: Part) -> Sequence[Any]:
        return ragged.slices(part, part.along.axis, self._bounds)

    def _cut(self, part: Part) -> Pieces:
        if part not in self._done:
            self._at = part
            if isinstance(part, Container) and part not in self._layout.per_sample:
                self._done[part] = self._rebuild(part)
            else:
                self._done[part] = self._leaf(part)
        return self._done[part]

    def _leaf(self, part: Part) -> Pieces:
        if isinstance(part, Loop):
            if part.target.rows is None:
                return None
            return [point_back(self._stand_ins, (part.target, n), part) for n in range(len(self._sizes))]
        if isinstance(part, Flat | Key):
            rows = self._rows_of_group(part.group, self._whole)
            return ragged.cut(part, rows, self._bounds) if ragged.has_rows(part, rows) else None
        is_a_shared_table = isinstance(part, LookupTable) and part not in self._layout.per_sample
        return None if is_a_shared_table else self.take_rows(part)

    def _rebuild(self, part: Container) -> Pieces:
        columns = {}
        for key, inner in part.parts.items():
            if (column := self._cut(inner)) is not None:
                columns[key] = column
        if not columns:
            return None
        self._at, handler, pieces = part, part.handler, []
        for number, size in enumerate(self._sizes):
            piece = handler.rebuild(part.obj, {**part.children, **{key: c[number] for key, c in columns.items()}})
            if handler.traits.size_attribute is not None:
                object_state.assign(piece, {handler.traits.size_attribute: size})
            if handler.traits.inline not in (dict, list, tuple):
                check_own_size(part, piece, self._whole, size)
            pieces.append(self._stand_ins.close((part, number), handler, piece))
        return pieces

    def leave_receipts(self) -> None:
        """Give one tensor of each shard a receipt, if `concat` could otherwise read the shard in another way."""
        lists = self._layout.lists
        if not lists and not self._layout.tree.groups:
            return
        cut = self.pieces
        leaf = next((part for part in cut if isinstance(part, Rows | Flat | Key)), None)
        per_sample = (part for part in cut if isinstance(part, List) and part in self._layout.per_sample)
        samples = next((part for part in per_sample if part.rows is not None), None)
        for number, (start, size) in enumerate(zip(self._bounds, self._sizes, strict=False)):
            if leaf is not None:
                receipts.leave(cut[leaf][number], receipts.Receipt(leaf.path, size, lists))
            elif samples is not None and size:
                _leave_with_first_sample(samples, start, receipts.Receipt(samples.path, size, lists))


def _leave_with_first_sample(samples: List, start: int, receipt: receipts.Receipt) -> None:
    """For a batch whose tensors are all in per-sample lists."""
    item = samples.parts.get(start)
    leaf = next((part for part in descend(item) if isinstance(part, Rows)), None)
    if item is not None and leaf is not None:
        receipts.leave(leaf.obj, receipt._replace(path=(*samples.path, 0, *leaf.path[len(item.path) :])))


def says_size(part: Container, size: int) -> bool:
    """Whether the object's own `len` or shape is `size`, and counts its samples."""
    if isinstance(part.obj, Mapping | Sequence | Set) or own_size(part.obj) != size:
        return False
    # A `len` may count fields or layers instead, and be the batch's size by chance.
    others = {len(part.children), *(len(inner.items) for inner in part.parts.values() if isinstance(inner, List))}
    return size not in others or any(type(value) is int and value == size for value in part.children.values())


def check_own_size(part: Container, rebuilt: Any, size_before: int, size: int) -> None:
    """An object whose `len` or shape gave the number of samples must still give it once it is cut or joined."""
    if size != size_before and says_size(part, size_before) and own_size(rebuilt) != size:
        raise Refusal(
            f"with {size} sample(s) it would still give {own_size(rebuilt)} as its length, so a {type_name(part.obj)} "
            "holds more than its rows show. Register a Handler with size, take and concat for it."
        )


class Reorder(Cut):
    """Makes one shard, of the samples at the positions in `order`."""

    def __init__(self, layout: Layout, order: Sequence[int]) -> None:
        super().__init__(layout, [len(order)])
        self._order = torch.as_tensor(order)

    def take_rows(self, part: Part) -> Sequence[Any]:
        return [ragged.select(part, part.along.axis, self._order)]
