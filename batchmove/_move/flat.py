"""A short cut for the commonest batch: a dict, list or tuple of nothing but tensors, with no rule.

It gives what the walk gives. For a batch of a few tensors, setting a walk up would take as long as their copies.
"""

import operator
from typing import Any

from batchmove._core.routes import Routes
from batchmove._move import upload
from batchmove._move.devices import Target


def move_flat(batch: Any, routes: Routes, target: Target, non_blocking: bool, pack: bool | None) -> Any:
    """The moved batch, or `None` if it is of another kind."""
    inline = routes[type(batch)].inline
    if inline is None or inline is object:
        return None
    tensors = batch.values() if inline is dict else batch
    count = len(tensors)
    if operator.countOf(map(type, tensors), routes.plain_tensor) != count:
        return None
    if count > 1 and len(set(map(id, tensors))) != count:  # the walk keeps a tensor that appears twice as one
        return None

    device, non_blocking = target.device, non_blocking and target.streams
    if target.streams and (pack or (pack is None and count >= upload.FEW)):
        moved = list(tensors)
        for index in upload.upload(moved, None, device, bool(pack), non_blocking):
            moved[index] = moved[index].to(device, None, non_blocking)
    else:
        moved = [tensor.to(device, None, non_blocking) for tensor in tensors]
    if not moved or (moved[0] is next(iter(tensors)) and all(map(operator.is_, moved, tensors))):
        return batch
    return dict(zip(batch, moved)) if inline is dict else inline(moved)  # noqa: B905 - the keyword costs time
