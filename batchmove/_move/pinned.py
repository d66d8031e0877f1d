"""Pinned memory for copies to a device, and the bound on how much of it may wait for a busy one.

A host that runs ahead of the device takes a new pinned buffer for each batch, and none is free again until its copy has
run. `throttle` makes the host wait before that fills the memory.
"""

import torch

from batchmove._move.marks import Mark

AHEAD = 128 << 20
"""Pinned bytes that are queued on a stream between two checks that it is keeping up."""

_queued: dict[torch.Stream, tuple[int, Mark | None]] = {}
"""For each stream, the bytes since the last check, and the mark that was made then."""


def block_size(nbytes: int) -> int:
    """What torch's host allocator really takes for a request: the next power of two."""
    return 1 << (nbytes - 1).bit_length()


def empty(nbytes: int, device: torch.device) -> torch.Tensor:
    # Pinning makes a context on the current device, which on most ranks is not the one that they use.
    with torch.accelerator.device_index(device.index):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def throttle(nbytes: int, stream: torch.Stream) -> None:
    """Count a new buffer whose copy was just queued. It waits if over twice `AHEAD` bytes would be unread."""
    since, mark = _queued.get(stream, (0, None))
    since += block_size(nbytes)
    if since > AHEAD:
        if mark is not None:
            mark.wait_on_host()
        since, mark = 0, Mark(stream)
    _queued[stream] = since, mark
