"""`SideUpload`: host to accelerator on a side stream, so that the copies overlap with the caller's kernels.

The life of each buffer, besides those in upload.py:

- A result is allocated on the caller's stream, which will use it and free it. Its memory may still be in use by
  work queued there, so the side stream waits for that before it writes.
- A pinned source that is sent as it is will be read later. It is listed in `borrowed`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from batchmove import _torch_compat
from batchmove._move import packing, pinned, upload
from batchmove._move.marks import wait
from batchmove._move.upload import Packet, Tensors

_LEAST = 3
"""Tensors for a packet. It pays sooner than on the caller's stream, since here each would be pinned on its own."""


class SideUpload:
    """It never copies from pageable memory, which would make the host wait."""

    def __init__(self, side: torch.Stream, pack: bool | None) -> None:
        self._side, self._pack = side, pack
        self._packets = upload.Packets(_LEAST)
        self.borrowed: list[torch.Tensor] = []
        """Pinned sources that a queued copy has yet to read."""

    def send(self, tensors: list[Any], casts: upload.Casts) -> Sequence[int]:
        """As `Packets.send`. It leaves alone only what is empty, or more than values in host memory."""
        others: Sequence[int] = range(len(tensors))
        if _torch_compat.is_traced():
            return others
        caller = torch.accelerator.current_stream(self._side.device)
        with _on(self._side):
            if self._pack is not False:
                others = self._packets.send(tensors, casts, bool(self._pack), self._side, self._reader(caller))
            alone = {index for index in others if packing.is_packable(tensors[index]) and tensors[index].numel()}
            if alone:
                with _on(caller):
                    results = {n: self._empty_like(tensors[n], casts[n] if casts else None) for n in sorted(alone)}
                wait(self._side, caller)
                for index, result in results.items():
                    self._send_alone(tensors[index], result)
                    tensors[index] = result
        return [index for index in others if index not in alone]

    def hand_over(self) -> None:
        """Make the caller's stream wait for the copies."""
        wait(torch.accelerator.current_stream(self._side.device), self._side)

    def borrow(self, tensor: torch.Tensor) -> None:
        """Note the source of a copy that someone else queues."""
        if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and tensor.is_pinned():
            self.borrowed.append(tensor)

    def _reader(self, caller: torch.Stream) -> upload.Read:
        def read(packet: Packet) -> list[Tensors]:
            with _on(caller):
                results: list[Tensors] = [list(map(torch.empty_like, views)) for views in packet.views]
            wait(self._side, caller)
            for targets, views in zip(results, packet.views, strict=True):
                _torch_compat.copy_each(list(targets), list(views))
            return results

        return read

    def _empty_like(self, source: torch.Tensor, cast: torch.dtype | None) -> torch.Tensor:
        return torch.empty_like(source, dtype=cast, device=self._side.device)

    def _send_alone(self, source: torch.Tensor, result: torch.Tensor) -> None:
        if source.is_pinned() and source.stride() == result.stride() and source.dtype is result.dtype:
            self.borrowed.append(source)
            result.copy_(source, True)
        else:
            staging = torch.empty_like(source, dtype=result.dtype, pin_memory=True)
            result.copy_(staging.copy_(source), True)
            pinned.throttle(staging.nbytes, self._side)


@contextlib.contextmanager
def _on(stream: torch.Stream) -> Iterator[None]:
    # On its own, leaving `with stream:` selects the earlier device in a way that makes a context there.
    with torch.accelerator.device_index(stream.device_index), stream:
        yield
