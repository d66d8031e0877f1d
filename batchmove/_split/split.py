"""Cut a batch that has been read, at the same boundaries everywhere."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.handler import Along
from batchmove._core.paths import as_pattern, reraise
from batchmove._handlers.tensors import cut_rows
from batchmove._split.tree import SAMPLES, Part


def shard_sizes(size: int, parts: int) -> list[int]:
    """At most `parts` sizes, none zero, that differ by at most one."""
    parts = min(parts, size)
    least, extra = divmod(size, parts)
    return [least + 1] * extra + [least] * (parts - extra)


def shells_for(part: Part, count: int) -> list[Any]:
    """Stand-ins for the copies of an ancestor that one of its descendants points at."""
    if object_state.container_base(type(part.obj)) in object_state.IMMUTABLE:
        raise Refusal(
            f"it leads back to an immutable container. If it is shared, pass dims={{{as_pattern(part.path)}: None}}."
        )
    return [object_state.shell(part.obj) for _ in range(count)]


class Cut:
    def __init__(self, sizes: list[int]) -> None:
        self._sizes = sizes
        self._bounds = [0, *itertools.accumulate(sizes)]
        self._done: dict[Part, Sequence[Any] | None] = {}
        self._shells: dict[Part, list[Any]] = {}

    def run(self, root: Part) -> list[Any]:
        self._at = root
        try:
            shards = self._cut(root)
        except Exception as error:
            reraise(error, "split", self._at.path)
        return [root.obj] * len(self._sizes) if shards is None else list(shards)

    def _cut(self, part: Part) -> Sequence[Any] | None:
        """The part of each shard, or `None` if all of them share the original."""
        if part in self._done:
            return self._done[part]
        self._at = part
        obj, handler = part.obj, part.handler
        pieces: Sequence[Any] | None
        if part.loops_to is not None:
            if part.loops_to.rows is None:
                return None
            if part.loops_to not in self._shells:
                self._shells[part.loops_to] = shells_for(part.loops_to, len(self._sizes))
            return self._shells[part.loops_to]
        if handler is None:
            if type(obj) is torch.Tensor and obj.layout is torch.strided and not obj.is_nested:
                pieces = obj.split_with_sizes(self._sizes, part.axis)
            else:
                pieces = None if part.rows is None else cut_rows(obj, self._bounds, part.axis)
        elif part.whole:
            pieces = handler.take_each(obj, self._bounds, Along(part.axis, part.rule))
        elif part.per_sample:
            assert part.items is not None
            pieces = [handler.with_items(obj, part.items[a:b]) for a, b in itertools.pairwise(self._bounds)]
            if all(type(item) is tuple and all(type(text) is str for text in item) for item in part.items):
                SAMPLES.note(pieces[0], True)  # it could be taken for columns
            for start in self._bounds[:-1]:
                if start in part.parts:
                    SAMPLES.mark(part.parts[start])
        else:
            columns = {}
            for key, inner in part.parts.items():
                if (column := self._cut(inner)) is not None:
                    columns[key] = column
            self._at = part
            pieces = self._rebuild(part, columns) if columns else None
            if pieces and part.rows is None and part.items is not None:
                SAMPLES.note(pieces[0], False)
        self._done[part] = pieces
        return pieces

    def _rebuild(self, part: Part, columns: dict[Any, Sequence[Any]]) -> list[Any]:
        handler = part.handler
        assert handler is not None
        pieces = [dict(zip(columns, row, strict=False)) for row in zip(*columns.values(), strict=True)]
        if len(columns) < len(part.children):
            pieces = [{**part.children, **piece} for piece in pieces]
        if handler.traits.inline is not dict:
            pieces = [handler.rebuild(part.obj, piece) for piece in pieces]
        if handler.traits.size_attribute is not None:
            for piece, size in zip(pieces, self._sizes, strict=True):
                object_state.assign(piece, {handler.traits.size_attribute: size})
        if part not in self._shells:
            return pieces
        for shell, piece in zip(self._shells[part], pieces, strict=True):
            handler.rebuild_into(shell, piece)
        return self._shells[part]
