"""A short cut for the commonest batches: a tensor, or a dict, list or tuple of nothing but tensors.

With no rule, it gives what the walk gives. For a batch of a few tensors, setting a walk up takes as long as the copies.
"""

import operator
from collections.abc import Iterable
from typing import Any

from batchmove._core.routes import Routes
from batchmove._move import upload
from batchmove._move.devices import Target


def move_flat(batch: Any, routes: Routes, target: Target, non_blocking: bool, pack: bool | None) -> Any:
    """The moved batch, or `None` if it is left to the walk."""
    inline = routes[type(batch)].inline
    if inline is None or inline is object:
        if type(batch) is not routes.plain_tensor or pack:
            return None
        try:
            return batch.to(target.device, None, non_blocking and target.streams)
        except RuntimeError:
            return None
    tensors = batch.values() if inline is dict else batch
    plain, ids = routes.plain_tensor, set()
    for tensor in tensors:
        if type(tensor) is not plain:
            return None
        ids.add(id(tensor))
    if len(ids) != len(tensors):  # the walk keeps a tensor that appears twice as one
        return None

    device, non_blocking = target.device, non_blocking and target.streams
    moved = [*tensors]
    direct: Iterable[int] = range(len(moved))
    try:
        if target.streams and (pack or (pack is None and len(moved) >= upload.FEW)):
            direct = upload.upload(moved, None, device, bool(pack), non_blocking)
        for index in direct:
            moved[index] = moved[index].to(device, None, non_blocking)
    except RuntimeError:
        return None  # the walk meets the same error, and can say where
    if not moved or (moved[-1] is tensor and all(map(operator.is_, moved, tensors))):
        return batch
    return dict(zip(batch, moved)) if inline is dict else inline(moved)  # noqa: B905 - the keyword costs time
