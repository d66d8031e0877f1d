"""`Packet`: many host tensors in one copy to a device, with the work for each tensor done by torch's list operators.

The life of each buffer:

- A source is no longer needed once `send` returns.
- A new pinned buffer goes back to torch's host allocator, which does not hand it out again until the copy that
  reads it has finished.
- A packet that is kept has a pinned buffer of its own, with an event that follows each copy from it. Until that
  has passed, the packet uses new buffers, so the host never waits for it.
- The device buffer is allocated, written and read on one stream only. So whatever uses that memory next, be it
  another batch or, once it is freed, another tensor, comes after that work.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from batchmove._move import pinned
from batchmove._move.marks import Mark
from batchmove._torch_compat import below_autograd, copy_each, flatten, views_like

Tensors = Sequence[torch.Tensor]


class Layout(NamedTuple):
    """What there is to know of a batch's tensors but their values: a list for each property, with one item for each."""

    shapes: list[torch.Size]
    strides: list[tuple[int, ...]]
    dtypes: list[torch.dtype]
    """Those that they are to have on the device."""


class _Group:
    """The tensors of one dtype, end to end. They may have any shapes and strides."""

    def __init__(self, dtype: torch.dtype, indices: list[int], tensors: Tensors) -> None:
        self.dtype, self.indices = dtype, indices
        self.nbytes = sum(map(torch.Tensor.numel, self.members(tensors))) * dtype.itemsize
        self._permuted: set[int] = set()  # the members whose values are not stored row by row

    def members(self, tensors: Tensors) -> list[torch.Tensor]:
        return [tensors[index] for index in self.indices]

    def typed(self, raw: torch.Tensor) -> torch.Tensor:
        """Our bytes of a buffer, in the form that `views` and `write` take."""
        return raw.view(self.dtype)

    def views(self, part: torch.Tensor, tensors: Tensors) -> Tensors:
        """A view for each member, with the strides that `Tensor.to` gives. A transposed tensor stays transposed."""
        members = self.members(tensors)
        views = views_like(part, members)
        for number, (view, member) in enumerate(zip(views, members, strict=True)):
            if view.stride() != member.stride():
                view.as_strided_(view.shape, torch.empty_like(member).stride())
                if not view.is_contiguous():
                    self._permuted.add(number)
        return views

    def write(self, part: torch.Tensor, tensors: Tensors) -> None:
        members = self.members(tensors)
        for number in self._permuted:  # a clone has the strides of the view, so its memory is in the right order
            members[number] = members[number].clone().as_strided((members[number].numel(),), (1,))
        part.copy_(flatten(members))


class _Rows(_Group):
    """A group whose tensors differ only in their number of rows. `cat` and `split` handle those twice as fast."""

    def __init__(self, dtype: torch.dtype, indices: list[int], rows: Sequence[int], row_shape: Sequence[int]) -> None:
        self.dtype, self.indices = dtype, indices
        self._rows, self._shape = rows, (sum(rows), *row_shape)
        self.nbytes = math.prod(self._shape) * dtype.itemsize

    def typed(self, raw: torch.Tensor) -> torch.Tensor:
        return raw.view(self.dtype).view(self._shape)

    def views(self, part: torch.Tensor, tensors: Tensors) -> Tensors:
        return part.split_with_sizes(self._rows)

    def write(self, part: torch.Tensor, tensors: Tensors) -> None:
        torch.cat(self.members(tensors), out=part)


def _groups(tensors: Tensors, layout: Layout, chosen: Iterable[int]) -> list[_Group]:
    """The widest dtype comes first, so that every item is aligned with no padding."""
    by_dtype, dtypes = collections.defaultdict(list), layout.dtypes
    for index in chosen:
        by_dtype[dtypes[index]].append(index)
    groups = [_group(dtype, indices, tensors, layout) for dtype, indices in by_dtype.items()]
    return sorted(groups, key=lambda group: -group.dtype.itemsize)


def _group(dtype: torch.dtype, indices: list[int], tensors: Tensors, layout: Layout) -> _Group:
    shape, strides = layout.shapes[indices[0]], layout.strides[indices[0]]
    row_by_row = shape and strides == tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    if row_by_row and [layout.strides[index] for index in indices].count(strides) == len(indices):
        rows, *other_axes = zip(*[layout.shapes[index] for index in indices], strict=True)
        if all(sizes.count(sizes[0]) == len(sizes) for sizes in other_axes):
            return _Rows(dtype, indices, rows, shape[1:])
    return _Group(dtype, indices, tensors)


class _Pinned(NamedTuple):
    buffer: torch.Tensor
    parts: list[torch.Tensor]


class Packet:
    """A device buffer for some of a batch's tensors. It serves any batch of the same layout, and holds none."""

    def __init__(self, tensors: Tensors, layout: Layout, chosen: Iterable[int], stream: torch.Stream) -> None:
        """`chosen` are indices into `tensors`. `stream` must be the current one, here and in `send`."""
        self.layout, self._stream, self._device = layout, stream, stream.device
        self._groups = _groups(tensors, layout, chosen)
        self.order = list(itertools.chain(*[group.indices for group in self._groups]))
        """The chosen indices, as they lie in the buffer."""
        self._sizes = [group.nbytes for group in self._groups]
        self.nbytes = sum(self._sizes)
        self._own: tuple[_Pinned, Mark] | None = None
        with below_autograd():
            self._buffer = torch.empty(self.nbytes, dtype=torch.uint8, device=self._device)
            parts = zip(self._groups, self._parts(self._buffer), strict=True)
            self.views = [group.views(part, tensors) for group, part in parts]
            """The tensors in the buffer, in a list for each dtype, since torch fuses copies only within one."""

    def keep_pinned(self) -> None:
        """Get ready for many batches."""
        with below_autograd():
            self._own = self._new_pinned(), Mark(self._stream)

    def send(self, tensors: Tensors) -> None:
        """Queue the one copy, which fills `views`. Call it inside `below_autograd`."""
        if self._own is not None and self._own[1].event.query():
            self._send_through(self._own[0], tensors)
            self._own[1].event.record(self._stream)
        else:
            self._send_through(self._new_pinned(), tensors)
            pinned.throttle(self.nbytes, self._stream)

    def _send_through(self, host: _Pinned, tensors: Tensors) -> None:
        for group, part in zip(self._groups, host.parts, strict=True):
            try:
                group.write(part, tensors)
            except RuntimeError:  # `cat` refuses float8 beside another dtype, and float16 under the host's autocast
                copy_each(list(group.views(part, tensors)), group.members(tensors))
        copy_each([self._buffer], [host.buffer], True)

    def _new_pinned(self) -> _Pinned:
        buffer = pinned.empty(self.nbytes, self._device)
        return _Pinned(buffer, self._parts(buffer))

    def _parts(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        return [group.typed(raw) for group, raw in zip(self._groups, buffer.split_with_sizes(self._sizes), strict=True)]
