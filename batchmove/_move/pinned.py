"""A copy from pinned memory runs after the call has returned, so whoever queues one must know when it has ended.

A `Mark` is a point in a stream's work, which the host or another stream can wait for. `throttle` uses marks to bound
the pinned memory: a host that runs ahead of the device takes a new buffer for each batch, and none is free again until
its copy has run.

Up to torch 2.13, any use of an event ends by selecting the current device again, which makes a context there. So does
pinning, in every release. A process that copies to "cuda:2" would take memory on card 0, so all that is done here, with
the right device selected.
"""

import collections
import ctypes
import re
from collections.abc import Callable
from typing import Any

import torch

from batchmove._core.errors import Seen

AHEAD = 128 << 20
"""Pinned bytes that are queued on a stream between two checks that it is keeping up."""

_spare_events: dict[torch.device, list[torch.Event]] = collections.defaultdict(list)
"""Destroying an event makes a context on the current device, so events are used again."""


_warnings = Seen()
_select = torch.accelerator.device_index


class Mark:
    def __init__(self, stream: torch.Stream) -> None:
        """The end of what has been queued on `stream` so far."""
        self._stream, self._index, self._home = stream, stream.device_index, _spare_events[stream.device]
        try:
            self._event = self._home.pop()
        except IndexError:
            self._event = torch.Event(stream.device)
        self.move_to_end()

    def move_to_end(self) -> None:
        with _select(self._index):
            self._event.record(self._stream)

    def has_passed(self) -> bool:
        with _select(self._index):
            return self._event.query()

    def wait_on_host(self) -> None:
        with _select(self._index):
            if not self._event.query():
                self._event.synchronize()

    def wait_on(self, stream: torch.Stream) -> None:
        with _select(self._index):
            stream.wait_event(self._event)

    def __del__(self) -> None:
        self._home.append(self._event)


def wait(stream: torch.Stream, other: torch.Stream) -> None:
    """Make `stream` wait for all that has been queued on `other`. `Stream.wait_stream` would destroy an event."""
    Mark(other).wait_on(stream)


def keep_if_failed(stream: torch.Stream, *holders: Any) -> bool:
    """Whether the device has failed, as after a device-side assert. If so, `holders` are never freed.

    Call it before letting go of pinned memory that a copy has read. Freeing that records an event, and if the device
    has failed, torch aborts the process before Python has printed the user's traceback.
    """
    try:
        Mark(stream)
    except RuntimeError:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holders))  # a global would be freed when Python exits
        return True
    return False


_queued: dict[torch.Stream, tuple[int, Mark | None]] = {}
"""For each stream, the bytes since the last check, and the mark that was made then."""


def block_size(nbytes: int) -> int:
    """What torch's host allocator really takes for a request: the next power of two."""
    return 1 << (nbytes - 1).bit_length()


def is_exhausted(error: Exception) -> bool:
    """Whether an attempt to pin failed because no more can be pinned. The first time, it warns."""
    if not re.search(r"out.of.(host.)?memory", str(error), re.IGNORECASE):
        return False
    _warnings.warn_once(
        "no more memory can be pinned, so batches are copied from ordinary memory, which is slower. "
        "Under WSL2 the limit is about 1 GB: use smaller batches, or have fewer waiting."
    )
    return True


def if_possible(allocate: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    """`allocate(...)` in pinned memory, or in ordinary memory. A copy from that has read it when its call returns."""
    try:
        return allocate(*args, pin_memory=True, **options)
    except RuntimeError as error:
        if not is_exhausted(error):
            raise
    return allocate(*args, **options)


def empty(nbytes: int, device: torch.device) -> torch.Tensor:
    with _select(device.index):
        return if_possible(torch.empty, nbytes, dtype=torch.uint8, device="cpu")


def throttle(nbytes: int, stream: torch.Stream) -> None:
    """Count a new buffer whose copy was just queued. It waits if over twice `AHEAD` bytes would be unread."""
    since, mark = _queued.get(stream, (0, None))
    since += block_size(nbytes)
    if since > AHEAD:
        if mark is not None:
            mark.wait_on_host()
        since, mark = 0, Mark(stream)
    _queued[stream] = since, mark
