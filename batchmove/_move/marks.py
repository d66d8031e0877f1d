"""`Mark`: a point in a stream's work, on an event that is never destroyed.

When torch destroys a `torch.Event` it selects the current device again, which makes a context there. A process that
copies to "cuda:2" would then take memory on card 0. So events are used again, and their number is that of the most
marks that have been alive at once. `Stream.wait_stream` destroys an event too: use `wait`.
"""

import collections

import torch

_spare: dict[torch.device, list[torch.Event]] = collections.defaultdict(list)


class Mark:
    def __init__(self, stream: torch.Stream) -> None:
        """The end of what has been queued on `stream` so far."""
        self._home = _spare[stream.device]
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
    """Make `stream` wait for all that has been queued on `other`."""
    mark = Mark(other)
    stream.wait_event(mark.event)
