"""torch's `DTensor`. Slicing one along its sharded axis replicates it, so its placements are put back."""

from collections.abc import Sequence
from typing import Any

from batchmove._core.handler import FIRST_AXIS, Along, Bounds
from batchmove._core.integration import Integration, library_of
from batchmove._handlers.tensors import TensorRows


class DTensorRows(TensorRows):
    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        return [_placed_like(obj, piece) for piece in super().take_each(obj, bounds, along)]

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        return _placed_like(shards[0], super().concat(shards, along))


def _placed_like(original: Any, result: Any) -> Any:
    pairs = zip(original.placements, result.placements, strict=True)
    return result.redistribute(placements=[now if before.is_partial() else before for before, now in pairs])


INTEGRATION = Integration(
    splitters={lambda cls: cls.__name__ == "DTensor" and library_of(cls) == "torch": lambda inner: DTensorRows()}
)
