"""The operations as functions: shorthand for `Mover(**options)` and one of its methods."""

from collections.abc import Sequence
from typing import Any, TypeVar, Unpack

from batchmove._move.devices import DeviceLike
from batchmove._mover import PLAIN, Options, mover_for
from batchmove._pickles import public
from batchmove._torch_compat import hidden_from_dynamo

T = TypeVar("T")


@public
@hidden_from_dynamo
def move(batch: T, device: DeviceLike, **options: Unpack[Options]) -> T:
    """The batch on `device`, with the same types. The original is not changed.

    >>> import torch
    >>> move({"x": torch.ones(2), "name": "a"}, "meta")
    {'x': tensor(..., device='meta', size=(2,)), 'name': 'a'}
    """
    return (mover_for(options) if options else PLAIN).move(batch, device)


@public
def pin(batch: T, **options: Unpack[Options]) -> T:
    """The batch in pinned memory. Where there is no accelerator, nothing is pinned."""
    return (mover_for(options) if options else PLAIN).pin(batch)


@public
def batch_size(batch: Any, **options: Unpack[Options]) -> int:
    """The number of samples."""
    return (mover_for(options) if options else PLAIN).batch_size(batch)


@public
def split(batch: T, parts: int | Sequence[int], **options: Unpack[Options]) -> list[T]:
    """At most `parts` non-empty shards, cut by sample, whose sizes differ by at most one.

    `parts` may instead be a list of sizes, as in `torch.split`.

    >>> import torch
    >>> split({"x": torch.arange(3), "id": ["a", "b", "c"]}, 2)
    [{'x': tensor([0, 1]), 'id': ['a', 'b']}, {'x': tensor([2]), 'id': ['c']}]
    """
    return (mover_for(options) if options else PLAIN).split(batch, parts)


@public
def concat(shards: Sequence[T], **options: Unpack[Options]) -> T:
    """Undo `split`. Plain values must be the same in every shard, unless `dims` sets them to `None`."""
    return (mover_for(options) if options else PLAIN).concat(shards)


@public
def scatter(batch: T, devices: Sequence[DeviceLike], **options: Unpack[Options]) -> list[T]:
    """Split, and move each shard to its device. With fewer samples than devices, the last get none."""
    return (mover_for(options) if options else PLAIN).scatter(batch, devices)


@public
def gather(shards: Sequence[Any], device: DeviceLike, **options: Unpack[Options]) -> Any:
    """Move outputs to `device` and merge them. Numbers and 0-d tensors are stacked, one per shard."""
    return (mover_for(options) if options else PLAIN).gather(shards, device)
