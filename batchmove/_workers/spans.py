"""Decide which bytes of a storage must travel, for the tensors of a batch that lie in it.

Sending each tensor's values would part `ids` from `labels = ids[:, 1:]`, and blow up an `expand`. Sending each whole
storage, as torch does, would send a dataset for the sake of one slice of it. So what travels is a *span*: the bytes
from the first that any of the tensors uses to the last. They arrive with their strides, and still share their memory.
Only where a span would be mostly gaps, as for one column of a wide table, are the values sent without the gaps.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

_MOST_WASTE = 4
"""A span may be so many times as long as the bytes that are used in it."""
_NEVER_WASTEFUL = 64 << 10
"""Bytes in a span, up to which its gaps cost less than closing them."""


class Extent(NamedTuple):
    """Where in its storage one of the batch's tensors lies."""

    number: int
    """Its place among the tensors of the batch."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    start: int
    end: int
    """`start` and `end` are in bytes."""

    @property
    def unexpanded_shape(self) -> list[int]:
        return [size if step else min(size, 1) for size, step in zip(self.shape, self.stride, strict=True)]


class Span(NamedTuple):
    """The bytes of `storage` from `start` to `end`, and the views that lie in them."""

    storage: torch.UntypedStorage
    start: int
    end: int
    views: list[Extent]


def extent_of(tensor: torch.Tensor, number: int) -> Extent:
    shape, stride, itemsize = tuple(tensor.shape), tensor.stride(), tensor.itemsize
    start = int(tensor.storage_offset()) * itemsize
    if 0 in shape:
        return Extent(number, tensor.dtype, shape, stride, 0, 0)
    if tensor.is_contiguous():
        return Extent(number, tensor.dtype, shape, stride, start, start + tensor.nbytes)
    last = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return Extent(number, tensor.dtype, shape, stride, start, start + (last + 1) * itemsize)


def tensor_in(
    storage: torch.UntypedStorage, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], start: int
) -> torch.Tensor:
    """A tensor that is no view of another, so it has its own version counter. `start` is in bytes."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, start // dtype.itemsize, shape, stride)


def is_wasteful(length: int, used: int) -> bool:
    return length > _NEVER_WASTEFUL and length > _MOST_WASTE * used


def spans_to_send(storage: torch.UntypedStorage, views: list[Extent]) -> list[Span] | None:
    """`None` if several views are interleaved across a wasteful span. Only the whole storage keeps what they share."""
    whole = _span_around(storage, views)
    if not _is_mostly_gaps(whole):
        return [whole]
    spans = []
    for group in _interleaved_groups(views):
        span = _span_around(storage, group)
        if not _is_mostly_gaps(span):
            spans.append(span)
        elif len(group) == 1:
            spans.append(_without_gaps(storage, group[0]))
        else:
            return None
    return spans


def _span_around(storage: torch.UntypedStorage, views: list[Extent]) -> Span:
    if len(views) == 1:
        return Span(storage, views[0].start, views[0].end, views)
    start, end = min(view.start for view in views), max(view.end for view in views)
    widest = max(view.dtype.itemsize for view in views)  # each view must begin at a whole number of its elements
    return Span(storage, start - start % widest, end, views)


def _is_mostly_gaps(span: Span) -> bool:
    length = span.end - span.start
    if length <= _NEVER_WASTEFUL:
        return False
    return is_wasteful(length, sum(math.prod(view.unexpanded_shape) * view.dtype.itemsize for view in span.views))


def _interleaved_groups(views: list[Extent]) -> Iterator[list[Extent]]:
    """Views are in one group if one begins before another ends."""
    group: list[Extent] = []
    end = 0
    for view in sorted(views, key=lambda view: view.start):
        if group and view.start >= end:
            yield group
            group = []
        group.append(view)
        end = max(end, view.end)
    yield group


def _without_gaps(storage: torch.UntypedStorage, view: Extent) -> Span:
    """A copy, with its axes in the same order in memory. An expanded axis stays one."""
    values = tensor_in(storage, view.dtype, tuple(view.unexpanded_shape), view.stride, view.start).clone()
    return _span_around(values.untyped_storage(), [extent_of(values.expand(view.shape), view.number)])
