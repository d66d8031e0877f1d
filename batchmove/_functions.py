"""The operations as functions, for a caller who does not want to hold a `Mover`.

`move(batch, "cuda", keep=["lengths"])` is `Mover(keep=["lengths"]).move(batch, "cuda")`. The `Mover` for each set of
options is cached, so calling a function on every step compiles nothing again.
"""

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
    """Move a batch to a device. The original is not changed.

    Args:
        batch: Tensors, in any nesting of containers, records and objects.
        device: A `torch.device`, or a name such as "cuda:0".
        **options: Those of `Mover`, such as `keep` and `dtype`.

    Returns:
        A batch of the same types and structure, with its tensors on `device`. A part in which nothing had to change is
            the original's own, not a copy.

    Raises:
        BatchMoveError: If the device cannot be used, or if a part cannot be moved. The message names the part.

    >>> import torch
    >>> move({"x": torch.ones(2), "name": "a"}, "meta")
    {'x': tensor(..., device='meta', size=(2,)), 'name': 'a'}
    """
    return (mover_for(options) if options else PLAIN).move(batch, device)  # this spares the hot path a call


@public
def pin(batch: T, **options: Unpack[Options]) -> T:
    """Put a batch in pinned memory, from which a copy to an accelerator can be asynchronous.

    Args:
        batch: Tensors, in any nesting of containers, records and objects.
        **options: Those of `Mover`, such as `keep` and `dtype`.

    Returns:
        A batch of the same types and structure. Where there is no accelerator, nothing is pinned, but `dtype` rules
            still hold.

    Raises:
        BatchMoveError: If a part cannot be opened. The message names the part.
    """
    return mover_for(options).pin(batch)


@public
def batch_size(batch: Any, **options: Unpack[Options]) -> int:
    """Count the samples of a batch.

    Args:
        batch: Tensors, in any nesting of containers, records and objects.
        **options: Those of `Mover`, such as `dims`.

    Returns:
        The number of samples.

    Raises:
        BatchMoveError: If nothing in the batch has samples, or if their number is in doubt. The message says what would
            settle it.
    """
    return mover_for(options).batch_size(batch)


@public
def split(batch: T, parts: int | Sequence[int], **options: Unpack[Options]) -> list[T]:
    """Cut a batch into shards, by sample.

    Args:
        batch: Tensors, in any nesting of containers, records and objects.
        parts: The most shards to make, or a list of their sizes, as in `torch.split`.
        **options: Those of `Mover`, such as `dims`.

    Returns:
        Shards of the batch's own type. For a number, none is empty, and their sizes differ by at most one. What has no
            samples goes to every shard.

    Raises:
        BatchMoveError: If the parts disagree on the number of samples, or if it is not clear which parts are per
            sample. The message gives the `dims` rule that settles it.

    >>> import torch
    >>> split({"x": torch.arange(3), "id": ["a", "b", "c"]}, 2)
    [{'x': tensor([0, 1]), 'id': ['a', 'b']}, {'x': tensor([2]), 'id': ['c']}]
    """
    return mover_for(options).split(batch, parts)


@public
def concat(shards: Sequence[T], **options: Unpack[Options]) -> T:
    """Undo `split`: join shards into one batch.

    Args:
        shards: One or more batches of the same structure.
        **options: Those of `Mover`, such as `dims` and `pad`.

    Returns:
        One batch with the samples of all the shards, in order.

    Raises:
        BatchMoveError: If the shards differ in structure, in a shape that `pad` does not cover, or in a plain value
            that `dims` does not set to `None`.
    """
    return mover_for(options).concat(shards)


@public
def scatter(batch: T, devices: Sequence[DeviceLike], **options: Unpack[Options]) -> list[T]:
    """Split a batch, and move each shard to a device of its own.

    Args:
        batch: Tensors, in any nesting of containers, records and objects.
        devices: One device for each shard.
        **options: Those of `Mover`, such as `dims` and `keep`.

    Returns:
        The shards, in the order of `devices`. With fewer samples than devices, the list is shorter.

    Raises:
        BatchMoveError: If `split` or `move` would raise it.
    """
    return mover_for(options).scatter(batch, devices)


@public
def gather(shards: Sequence[Any], device: DeviceLike, **options: Unpack[Options]) -> Any:
    """Move the outputs of several shards to one device, and merge them.

    Args:
        shards: One output for each shard, all of the same structure.
        device: A `torch.device`, or a name such as "cuda:0".
        **options: Those of `Mover`, such as `dims` and `pad`.

    Returns:
        One output with the samples of all the shards. Numbers and 0-d tensors are stacked, one per shard.

    Raises:
        BatchMoveError: If the outputs cannot be moved, or differ in structure or in a shape that `pad` does not cover.
    """
    return mover_for(options).gather(shards, device)
