"""Host to accelerator: choose the tensors for which a packed copy pays, and remember the choice while shapes repeat.

The choice follows a model of the host's time, in which a copy or a kernel launch costs `CALL` on top of what was
measured. benchmarks/cost.py shows the outcome, and benchmarks/gpu.py tries both ways on a card.
"""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from batchmove import _torch_compat
from batchmove._core.operations import operation
from batchmove._move import packing, pinned
from batchmove._move.packet import Layout, Packet, Tensors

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


def layout_of(tensors: Tensors, casts: Casts) -> tuple[Tensors, Layout]:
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
    return tensors, Layout(shapes, [tensor.stride() for tensor in tensors], dtypes)


def choose(tensors: Tensors, layout: Layout, forced: bool, least: int | None) -> list[list[int]]:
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
            if seen and len(chunks) == 1 and packet.nbytes <= KEPT_BYTES // 4:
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
        return (
            sum(pinned.block_size(packet.nbytes) for packet in packets) > KEPT_BYTES
            or sum(len(packet.layout.shapes) for packet in packets) > KEPT_TENSORS
        )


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
        stream.synchronize()
    return others
