"""Cut a batch that has been read, at the same samples everywhere."""

import itertools
from collections.abc import Sequence
from typing import Any

from batchmove._core import object_state
from batchmove._core.cycles import StandIns, can_fill_later
from batchmove._core.errors import BatchMoveError, Refusal
from batchmove._core.paths import as_pattern, reraise
from batchmove._split import ragged, receipts, refusals
from batchmove._split.lists import Reading
from batchmove._split.tree import Container, Flat, Key, List, Loop, Part, RaggedGroup, Rows, Table, Tree, descend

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
    if not can_fill_later(loop.obj):
        raise Refusal(
            f"it leads back to an immutable container. If it is shared, pass dims={{{as_pattern(loop.path)}: None}}."
        )
    return stand_ins.point_at(key, loop.obj)


class Cut:
    def __init__(self, tree: Tree, reading: Reading, sizes: list[int]) -> None:
        self._tree, self._reading, self._sizes = tree, reading, sizes
        self._bounds = [0, *itertools.accumulate(sizes)]
        self._whole = reading.size or 0
        self._row_maps: dict[RaggedGroup, ragged.RowMap] = {}
        self._stand_ins = StandIns()
        self._done: dict[Part, Pieces] = {}

    @property
    def pieces(self) -> dict[Part, Sequence[Any]]:
        """Those of each part that was cut."""
        return {part: pieces for part, pieces in self._done.items() if pieces is not None}

    def run(self) -> list[Any]:
        root = self._tree.root
        assert root is not None
        self._at = root
        try:
            shards = self._cut(root)
        except Exception as error:
            reraise(error, "split", self._at.path)
        return [root.obj] * len(self._sizes) if shards is None else list(shards)

    def take_rows(self, part: Part) -> Sequence[Any]:
        return part.handler.take_each(part.obj, self._bounds, part.along)

    def take_items(self, items: list[Any]) -> list[list[Any]]:
        return [items[a:b] for a, b in itertools.pairwise(self._bounds)]

    def _cut(self, part: Part) -> Pieces:
        if part not in self._done:
            self._at = part
            is_opened = isinstance(part, Container) and not self._reading.is_per_sample(part)
            self._done[part] = self._rebuild(part) if isinstance(part, Container) and is_opened else self._leaf(part)
        return self._done[part]

    def _leaf(self, part: Part) -> Pieces:
        if isinstance(part, List):
            return [part.handler.with_items(part.obj, items) for items in self.take_items(part.items)]
        if isinstance(part, Loop):
            shards = range(len(self._sizes))
            return (
                None
                if part.target.rows is None
                else [point_back(self._stand_ins, (part.target, n), part) for n in shards]
            )
        if isinstance(part, Flat | Key):
            if part.group not in self._row_maps:
                self._row_maps[part.group] = ragged.row_map(part.group, self._whole)
            rows = self._row_maps[part.group]
            return ragged.cut(part, rows, self._bounds) if ragged.has_rows(part, rows) else None
        return None if isinstance(part, Table) and part.length != self._whole else self.take_rows(part)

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
                refusals.check_own_size(part, piece, self._whole, size)
            pieces.append(self._stand_ins.close((part, number), handler, piece))
        return pieces

    def leave_receipts(self) -> None:
        lists = {part.path: verdict.per_sample for part, verdict in self._reading.verdicts.items()}
        if not lists and not self._tree.groups:
            return
        cut = self.pieces
        leaf = next((part for part in cut if isinstance(part, Rows | Flat | Key)), None)
        samples = next(
            (p for p in cut if isinstance(p, List) and self._reading.is_per_sample(p) and p.rows is not None), None
        )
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
