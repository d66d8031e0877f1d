"""Send many small host tensors to an accelerator in one copy, where that is quicker than a copy for each.

A batch of 200 small tensors spends its time on 200 calls, and next to none on the bytes. A `Packet` lays them end to
end in one pinned buffer, copies that, and has torch's list operators take it apart on the device. `choose` says for
which tensors that pays, `Packets` keeps the buffers while shapes repeat, and `upload` is the way in.

The choice follows a model of the host's time, in which a copy or a kernel launch costs `CALL` on top of what was
measured. benchmarks/cost.py shows the outcome, and benchmarks/gpu.py tries both ways on a card.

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
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from batchmove import _torch_compat
from batchmove._core.operations import operation
from batchmove._move import packing, pinned
from batchmove._move.pinned import Mark
from batchmove._torch_compat import below_autograd, copy_each, flatten, views_like

Tensors = Sequence[torch.Tensor]


class TensorLayouts(NamedTuple):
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


class _RowGroup(_Group):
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


def _groups(tensors: Tensors, layout: TensorLayouts, chosen: Iterable[int]) -> list[_Group]:
    """The widest dtype comes first, so that every item is aligned with no padding."""
    by_dtype, dtypes = collections.defaultdict(list), layout.dtypes
    for index in chosen:
        by_dtype[dtypes[index]].append(index)
    groups = [_group(dtype, indices, tensors, layout) for dtype, indices in by_dtype.items()]
    return sorted(groups, key=lambda group: -group.dtype.itemsize)


def _group(dtype: torch.dtype, indices: list[int], tensors: Tensors, layout: TensorLayouts) -> _Group:
    shape, strides = layout.shapes[indices[0]], layout.strides[indices[0]]
    row_by_row = shape and strides == tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    if row_by_row and [layout.strides[index] for index in indices].count(strides) == len(indices):
        rows, *other_axes = zip(*[layout.shapes[index] for index in indices], strict=True)
        if all(sizes.count(sizes[0]) == len(sizes) for sizes in other_axes):
            return _RowGroup(dtype, indices, rows, shape[1:])
    return _Group(dtype, indices, tensors)


class _Pinned(NamedTuple):
    buffer: torch.Tensor
    parts: list[torch.Tensor]


class Packet:
    """A device buffer for some of a batch's tensors. It serves any batch of the same layout, and holds none."""

    def __init__(self, tensors: Tensors, layout: TensorLayouts, chosen: Iterable[int], stream: torch.Stream) -> None:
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
        if self._own is not None and self._own[1].has_passed():
            self._send_through(self._own[0], tensors)
            self._own[1].move_to_end()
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


# The model, in microseconds.
CALL = 3.0
SAVED_BY_TENSOR = CALL - 0.8
"""A packed tensor makes no call of its own, but takes a little more of the host's time."""
COST_OF_PACKET = CALL + 62.0
COST_OF_DTYPE = CALL + 6.0
"""Each dtype has its own part of the buffer, and its own kernel to read it."""
COST_OF_BYTE = 1e-4
"""A packed byte is copied into the buffer and out of it, besides across."""

SMALL = 16 << 10
"""Bytes in a tensor, above which its extra copies cost more than packing saves."""
FEW = int((COST_OF_PACKET + COST_OF_DTYPE) / SAVED_BY_TENSOR) + 1
"""With fewer tensors than this, packing never pays."""
CHUNK = 32 << 20
"""The most bytes in one packet."""

KEPT_BYTES = 16 << 20
KEPT_TENSORS = 16 << 10
KEPT_LAYOUTS = 64
"""The most that a `Packets` holds between batches: bytes on the devices, views, and layouts that it has seen."""

Casts = list[torch.dtype | None] | None
"""For each tensor, the dtype that a rule gives it. `None` if there are no rules."""

Read = Callable[[Packet], list[Tensors]]
"""Queues the copies out of a packet's views, and returns the results in the same groups."""

_EMPTY = torch.empty(0, device="cpu")


def layout_of(tensors: Tensors, casts: Casts) -> tuple[Tensors, TensorLayouts]:
    """The tensors and their layout. Any that is more than values in host memory is replaced by an empty one."""
    plain, strided = torch.Tensor, torch.strided
    tensors = [
        t if type(t) is plain and t.is_cpu and not t.requires_grad and t.layout is strided else _EMPTY for t in tensors
    ]
    try:
        shapes = [tensor.shape for tensor in tensors]
    except RuntimeError:  # a nested tensor has none, and is too rare to be worth asking each tensor
        return layout_of([_EMPTY if tensor.is_nested else tensor for tensor in tensors], casts)
    dtypes = [tensor.dtype for tensor in tensors]
    if casts is not None:
        dtypes = [cast or dtype for cast, dtype in zip(casts, dtypes, strict=True)]
    return tensors, TensorLayouts(shapes, [tensor.stride() for tensor in tensors], dtypes)


def choose(tensors: Tensors, layout: TensorLayouts, forced: bool, least: int | None) -> list[list[int]]:
    """The indices of the tensors for each packet. With `least`, so many are enough, whatever the model says."""
    sizes, largest = [tensor.nbytes for tensor in tensors], CHUNK if forced else SMALL
    chosen = [index for index, size in enumerate(sizes) if 0 < size <= largest]
    dtypes = set(layout.dtypes)
    if len(chosen) < len(sizes) or not dtypes <= packing.DTYPES:
        chosen = [index for index in chosen if layout.dtypes[index] in packing.DTYPES]
        sizes, dtypes = [sizes[index] for index in chosen], {layout.dtypes[index] for index in chosen}
    nbytes = sum(sizes)
    if forced:
        pays = bool(chosen)
    elif least is not None:
        pays = len(chosen) >= least
    else:
        pays = len(chosen) * SAVED_BY_TENSOR > COST_OF_PACKET + len(dtypes) * COST_OF_DTYPE + nbytes * COST_OF_BYTE
    if not pays:
        return []
    if nbytes * 8 <= CHUNK:  # no cast can make it too large
        return [chosen]
    return list(_in_chunks(chosen, [tensors[index].numel() * layout.dtypes[index].itemsize for index in chosen]))


def _in_chunks(indices: list[int], sizes: list[int]) -> Iterator[list[int]]:
    start, total = 0, 0
    for end, size in enumerate(sizes):
        total += size
        if total > CHUNK and end > start:
            yield indices[start:end]
            start, total = end, size
    yield indices[start:]


def _others(count: int, chunks: list[list[int]]) -> Sequence[int]:
    return () if sum(map(len, chunks)) == count else sorted(set(range(count)).difference(*chunks))


def _through(packet: Packet, sources: Tensors, read: Read, results: list[Any]) -> None:
    with _torch_compat.below_autograd():
        packet.send(sources)
        groups = read(packet)
    for index, result in zip(packet.order, itertools.chain(*groups), strict=True):
        results[index] = result


class _Kept(NamedTuple):
    packet: Packet
    others: Sequence[int]


class Packets:
    """Sends batches in packets, and keeps the packet of a layout that has come twice. Threads may share it."""

    def __init__(self, least: int | None = None) -> None:
        """With `least`, so many small tensors are enough for a packet, whatever the model says."""
        self._least = least
        self._lock = threading.Lock()
        self._kept: dict[Hashable, _Kept | None] = {}  # the oldest first; `None` for a layout seen only once

    def send(self, tensors: list[Any], casts: Casts, forced: bool, stream: torch.Stream, read: Read) -> Sequence[int]:
        """Queue the copies on `stream`, the current one, and put each result in its source's place in `tensors`.

        It returns the indices of the tensors that it left alone.
        """
        sources, layout = layout_of(tensors, casts)
        key = stream, forced, hash(tuple(layout.shapes))
        with self._lock:
            seen, kept = key in self._kept, self._kept.pop(key, None)  # no other thread can take it now
        if kept is not None and kept.packet.layout == layout:
            _through(kept.packet, sources, read, tensors)
            with self._lock:
                self._kept[key] = kept
            return kept.others

        kept, chunks = None, choose(sources, layout, forced, self._least)
        others = _others(len(sources), chunks)
        for chosen in chunks:
            _through(packet := Packet(sources, layout, chosen, stream), sources, read, tensors)
            is_small = len(chunks) == 1 and packet.nbytes <= KEPT_BYTES // 4
            if seen and is_small:
                packet.keep_pinned()
                kept = _Kept(packet, others)
        self._add(key, kept)
        return others

    def _add(self, key: Hashable, kept: _Kept | None) -> None:
        with self._lock:
            self._kept[key] = kept
            while len(self._kept) > KEPT_LAYOUTS or (kept is not None and self._holds_too_much()):
                del self._kept[next(iter(self._kept))]

    def _holds_too_much(self) -> bool:
        packets = [kept.packet for kept in self._kept.values() if kept is not None]
        nbytes = sum(pinned.block_size(packet.nbytes) for packet in packets)
        return nbytes > KEPT_BYTES or sum(len(packet.layout.shapes) for packet in packets) > KEPT_TENSORS


_PACKETS = Packets()


def _clones(packet: Packet) -> list[Tensors]:
    return list(map(_torch_compat.clone_each, packet.views))


@operation("packed_copy")
def upload(tensors: list[Any], casts: Casts, device: torch.device, forced: bool, non_blocking: bool) -> Sequence[int]:
    """`Packets.send`, on the caller's stream."""
    if _torch_compat.is_traced():
        return range(len(tensors))
    stream = torch.accelerator.current_stream(device.index)
    if _torch_compat.is_capturing(stream):  # a replay would skip our work on the host
        return range(len(tensors))
    others = _PACKETS.send(tensors, casts, forced, stream, _clones)
    if not non_blocking and len(others) < len(tensors):
        with torch.accelerator.device_index(stream.device_index):  # or it may make a context on another device
            stream.synchronize()
    return others
