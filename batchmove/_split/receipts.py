"""How `concat` learns the way in which `split` read a batch.

The shards `[a]` and `[b]` could come from the samples `[a, b]`, or from the one tensor `[cat(a, b)]`. Nothing in them
says which, and a list cannot be tagged. So `split` leaves a receipt with one tensor of each shard, which lasts as
long as that tensor does. For a shard without one, such as a copy, `concat` goes by the contract.
"""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchmove._core.paths import Path
from batchmove._split.layout import Container, PartTree


class Receipt(NamedTuple):
    """How `split` read the batch that one shard came from."""

    path: Path
    """Where in the shard its tensor is."""
    size: int
    lists: Mapping[Path, bool]
    """Whether each list is per sample."""


_RECEIPTS: dict[int, tuple[int, Receipt, weakref.ref[Any]]] = {}
_numbers = itertools.count()


def leave(tensor: Any, receipt: Receipt) -> None:
    """Attach the receipt to a tensor or an array, for as long as that lives."""
    if type(tensor).__weakrefoffset__:
        key, forget = id(tensor), _RECEIPTS.pop
        _RECEIPTS[key] = next(_numbers), receipt, weakref.ref(tensor, lambda _: forget(key, None))


def carry(moved: Mapping[int, Any]) -> None:
    """Pass the receipts on to moved tensors, which are given under the ids of their originals."""
    for key, tensor in moved.items() if _RECEIPTS else ():
        if found := _RECEIPTS.get(key):
            leave(tensor, found[1])


def find(tree: PartTree) -> Receipt | None:
    """The latest, since a dataset's own tensor may still have one from an earlier batch."""
    latest, receipt = -1, None
    for part in tree.parts if _RECEIPTS else ():
        found = None if isinstance(part, Container) else _RECEIPTS.get(id(part.obj))
        if found is not None and found[0] > latest and found[1].path == part.path:
            latest, receipt = found[:2]
    return receipt
