"""A copy from pinned memory runs after the call has returned, so whoever queues one must know when it has ended.

A `Mark` is a point in a stream's work, which the host or another stream can wait for. `throttle` uses marks to bound
the pinned memory: a host that runs ahead of the device takes a new buffer for each batch, and none is free again until
its copy has run.

Many of torch's calls make a context on the current device, so that a process which copies to "cuda:2" takes memory on
card 0. Everything here avoids that.
"""

import collections

import torch

AHEAD = 128 << 20
"""Pinned bytes that are queued on a stream between two checks that it is keeping up."""

_spare_events: dict[torch.device, list[torch.Event]] = collections.defaultdict(list)
"""Destroying an event makes a context on the current device, so events are used again."""


class Mark:
    def __init__(self, stream: torch.Stream) -> None:
        """The end of what has been queued on `stream` so far."""
        self._home = _spare_events[stream.device]
        try:
            self.event = self._home.pop()
        except IndexError:
            self.event = torch.Event(stream.device)
        self.event.record(stream)

    def wait_on_host(self) -> None:
        if not self.event.query():
            self.event.synchronize()

    def __del__(self) -> None:
        self._home.append(self.event)


def wait(stream: torch.Stream, other: torch.Stream) -> None:
    """Make `stream` wait for all that has been queued on `other`. `Stream.wait_stream` would destroy an event."""
    mark = Mark(other)
    stream.wait_event(mark.event)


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
