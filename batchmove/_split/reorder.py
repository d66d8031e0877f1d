"""Put the samples of a batch in another order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._split.lists import Reading
from batchmove._split.split import Cut
from batchmove._split.tree import Part, Tree


class Reorder(Cut):
    """Makes one shard, of the samples at the positions in `order`."""

    def __init__(self, tree: Tree, reading: Reading, order: Sequence[int]) -> None:
        super().__init__(tree, reading, [len(order)])
        self._order = np.asarray(order, np.int64)

    def take_items(self, items: list[Any]) -> list[list[Any]]:
        return [[items[position] for position in self._order.tolist()]]

    def take_rows(self, part: Part) -> Sequence[Any]:
        obj, axis = part.obj, part.along.axis
        if isinstance(obj, np.ndarray):
            return [obj.take(self._order, axis)]
        if type(obj) is torch.Tensor and obj.layout is torch.strided and not obj.is_nested:
            return [obj.index_select(axis, torch.from_numpy(self._order).to(obj.device))]
        bounds, chosen = runs(self._order, self._whole)
        pieces = part.handler.take_each(obj, bounds, part.along)
        return [part.handler.concat([pieces[number] for number in chosen], part.along)]


def runs(order: Sequence[int] | np.ndarray, size: int) -> tuple[list[int], list[int]]:
    """Where to cut so that the pieces can be put in `order`, and which pieces to take.

    For the order `[3, 4, 0]` of five samples, cut at `[0, 1, 3, 5]`, and take the pieces 2 and 0.
    """
    positions = np.asarray(order, np.int64)
    breaks = np.flatnonzero(np.diff(positions) != 1)
    bounds = np.unique([0, size, positions[0], positions[-1] + 1, *positions[breaks + 1], *(positions[breaks] + 1)])
    return bounds.tolist(), np.searchsorted(bounds, positions[np.isin(positions, bounds)]).tolist()
