"""Host to accelerator: many small tensors in one copy.

The life of each buffer:

- A result is allocated during the walk, on the caller's stream, and owns its storage.
- The pinned staging buffer is new each time. torch's host allocator pools it, and does not hand it out
  again until the copy that read it has finished.
- The device-side buffer is allocated, read and freed on the stream that does the copying, so the device
  allocator can reuse it only behind that work.
- A source is no longer needed once it is staged. A pinned source that is sent directly is read later.
"""

import threading

import torch

from batchmove._move import packing
from batchmove._move.devices import Target

SMALL = 256 << 10
"""Bytes in a tensor, up to which the fixed cost of a copy outweighs staging it."""
FEW = 4
"""Small tensors in a batch, from which one packed copy pays."""
FEW_PINNED = 16
"""The same for pinned tensors, whose direct copies are cheaper."""
CHUNK = 32 << 20
"""The most bytes in one staging buffer."""
AHEAD = 128 << 20
"""Staged bytes between two checks that the device is keeping up."""

Pair = tuple[torch.Tensor, torch.Tensor]


class _Throttle(threading.local):
    """Bounds the pinned memory that waits for a busy device to about twice `AHEAD`."""

    staged = 0
    event: torch.Event | None = None

    def add(self, nbytes: int, device: torch.device) -> None:
        self.staged += nbytes
        if self.staged > AHEAD:
            if self.event is not None and not self.event.query():
                self.event.synchronize()
            self.staged, self.event = 0, torch.accelerator.current_stream(device).record_event()


_throttle = _Throttle()


class Upload:
    """Allocates results at once, and fills them all in `finish`."""

    def __init__(self, target: Target, non_blocking: bool, pack: bool | None) -> None:
        self.device = target.device
        self.pending: list[Pair] = []
        self._direct = target.non_blocking if non_blocking else target.blocking
        self._non_blocking, self._pack = non_blocking, pack
        self._largest = self._packs_up_to = {None: SMALL, True: CHUNK, False: 0}[pack]

    def convert(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        if packing.is_packable(tensor, dtype) and 0 < tensor.nbytes <= self._largest:
            result = torch.empty_like(tensor, dtype=dtype, device=self.device)
            self.pending.append((tensor, result))
            return result
        return self._direct(tensor, dtype)

    def finish(self) -> None:
        pairs = self.pending[:]
        self.pending.clear()
        if self._pack is None and len(pairs) < FEW_PINNED:
            pageable = [pair for pair in pairs if not pair[0].is_pinned()] if len(pairs) >= FEW else []
            if len(pageable) < FEW:
                for source, result in pairs:
                    result.copy_(source, self._non_blocking)
                return
        self._send_packed(pairs)
        if not self._non_blocking:
            torch.accelerator.current_stream(self.device).synchronize()

    def _send_packed(self, pairs: list[Pair]) -> None:
        start, size = 0, 0
        for index, (_, result) in enumerate(pairs):
            size += result.nbytes
            if size > CHUNK and index > start:
                self._send_chunk(pairs[start:index])
                start, size = index, result.nbytes
        if pairs:
            self._send_chunk(pairs[start:])

    def _send_chunk(self, pairs: list[Pair]) -> None:
        sources, results = zip(*pairs, strict=True)
        offsets, nbytes = packing.plan(results)
        # Pinning for the current device would create a context there, which on most ranks is the wrong one.
        with torch.accelerator.device_index(self.device.index):
            staging = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        packing.write(staging, offsets, sources, results)
        packing.read(staging.to(self.device, non_blocking=True), offsets, results)
        _throttle.add(nbytes, self.device)


class SideUpload(Upload):
    """An upload that copies on a side stream, and so never makes the host wait for a pageable tensor."""

    def __init__(self, target: Target, pack: bool | None, side: torch.Stream, may_refill: bool) -> None:
        super().__init__(target, True, pack)
        self._largest = 1 << 62
        self._side, self._may_refill = side, may_refill
        self.borrowed: list[torch.Tensor] = []
        """Pinned sources that a queued copy has yet to read."""

    def convert(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        waiting = len(self.pending)
        result = super().convert(tensor, dtype)
        if self._may_refill and len(self.pending) == waiting:
            self.borrow(tensor)
        return result.clone() if result is tensor and self._may_refill else result

    def borrow(self, tensor: torch.Tensor) -> None:
        if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and tensor.is_pinned():
            self.borrowed.append(tensor)

    def finish(self) -> None:
        pairs = self.pending[:]
        self.pending.clear()
        # The results may reuse memory that work queued on the caller's stream has not finished with.
        self._side.wait_stream(torch.accelerator.current_stream(self.device))
        with self._side:
            self._send_packed([pair for pair in pairs if pair[0].nbytes <= self._packs_up_to])
            for source, result in pairs:
                if source.nbytes > self._packs_up_to:
                    self._send_alone(source, result)

    def hand_over(self) -> None:
        """Make the caller's stream wait for the copies."""
        torch.accelerator.current_stream(self.device).wait_stream(self._side)

    def _send_alone(self, source: torch.Tensor, result: torch.Tensor) -> None:
        if source.is_pinned() and source.stride() == result.stride() and source.dtype is result.dtype:
            self.borrowed.append(source)
            result.copy_(source, True)
        else:
            staging = torch.empty_like(source, dtype=result.dtype, pin_memory=True)
            result.copy_(staging.copy_(source), True)
            _throttle.add(staging.nbytes, self.device)
