"""A batch that is drawn early must be copied without delaying the running step, and be intact when its turn comes.

`CopyQueue.put` moves it on a side stream, and `get` makes the caller's stream wait for that. The life of each buffer,
besides those in _move/upload.py:

- A result is allocated on the caller's stream, which will use it and free it. Its memory may still be in use by
  work queued there, so the side stream waits for that before it writes.
- A pinned source that is sent as it is will be read later. It is listed in `borrowed`, and the source may not make
  its next batch until then.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from batchmove import _torch_compat
from batchmove._core.handler import Children, ExtendedHandler
from batchmove._core.inspect import tensors_in
from batchmove._core.operations import operation
from batchmove._core.paths import Path
from batchmove._core.patterns import Rule
from batchmove._core.routes import Kind, Route, Routes
from batchmove._move import packing, pinned
from batchmove._move.devices import Target
from batchmove._move.host_copy import HostCopy, copy_of
from batchmove._move.move import Move, remember_result
from batchmove._move.pinned import Mark, wait
from batchmove._move.rules import MoveRules
from batchmove._move.upload import Casts, Packet, Packets, Tensors

_LEAST = 3
"""Tensors for a packet. It pays sooner than on the caller's stream, since here each would be pinned on its own."""


class SideUpload:
    """Copies tensors on the side stream. It never does so from pageable memory, which would make the host wait."""

    def __init__(self, side: torch.Stream, pack: bool | None) -> None:
        self._side, self._pack = side, pack
        self._packets = Packets(_LEAST)
        self.borrowed: list[torch.Tensor] = []
        """Pinned sources that a queued copy has yet to read."""

    def send(self, tensors: list[Any], casts: Casts) -> Sequence[int]:
        """As `Packets.send`. It leaves alone only what is empty, or more than values in host memory."""
        others: Sequence[int] = range(len(tensors))
        if _torch_compat.is_traced():
            return others
        caller = torch.accelerator.current_stream(self._side.device)
        with _on(self._side):
            if self._pack is not False:
                read = functools.partial(self._read, caller)
                others = self._packets.send(tensors, casts, bool(self._pack), self._side, read)
            alone = {index for index in others if packing.is_packable(tensors[index]) and tensors[index].numel()}
            if alone:
                with _on(caller):
                    targets = {n: self._empty_like(tensors[n], casts[n] if casts else None) for n in sorted(alone)}
                wait(self._side, caller)
                for index, target in targets.items():
                    tensors[index] = self._send_alone(tensors[index], target)
        return [index for index in others if index not in alone]

    def hand_over(self) -> None:
        """Make the caller's stream wait for the copies."""
        wait(torch.accelerator.current_stream(self._side.device), self._side)

    def borrow(self, tensor: torch.Tensor) -> None:
        """Note the source of a copy that someone else queues."""
        has_one_storage = tensor.layout is torch.strided and not tensor.is_nested
        if tensor.is_cpu and has_one_storage and tensor.is_pinned():
            self.borrowed.append(tensor)

    def _read(self, caller: torch.Stream, packet: Packet) -> list[Tensors]:
        with _on(caller):
            groups: list[Tensors] = [list(map(torch.empty_like, views)) for views in packet.views]
        wait(self._side, caller)
        for targets, views in zip(groups, packet.views, strict=True):
            _torch_compat.copy_each(list(targets), list(views))
        return groups

    def _empty_like(self, source: torch.Tensor, cast: torch.dtype | None) -> torch.Tensor:
        return torch.empty_like(source, dtype=cast, device=self._side.device)

    def _send_alone(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        has_same_bytes = source.stride() == target.stride() and source.dtype is target.dtype
        if has_same_bytes and source.is_pinned():
            self.borrowed.append(source)
            return target.copy_(source, True)
        staging = pinned.if_possible(torch.empty_like, source, dtype=target.dtype)
        target.copy_(staging.copy_(source), True)
        pinned.throttle(staging.nbytes, self._side)
        return target


@contextlib.contextmanager
def _on(stream: torch.Stream) -> Iterator[None]:
    # On its own, leaving `with stream:` selects the earlier device in a way that makes a context there.
    with torch.accelerator.device_index(stream.device_index), stream:
        yield


class _EarlyMove(Move):
    """A move on the side stream. With `may_refill`, the result shares no tensor or array with the source."""

    def __init__(self, routes: Routes, target: Target, upload: SideUpload, may_refill: bool) -> None:
        super().__init__(routes, target, True, True)
        self._upload = upload
        self._snapshot = HostCopy(routes) if may_refill else None
        self._handed_over = False
        self.returned: list[Any] = []
        if may_refill:
            self._convert, self._device = functools.partial(_convert_and_let_go, upload, target), None

    def send(self, tensors: list[torch.Tensor], casts: Casts) -> Sequence[int]:
        return self._upload.send(tensors, casts)

    def rebuild(self, obj: Any, handler: ExtendedHandler, children: Children) -> Any:
        if handler.traits.rebuild_reads_values and not self._handed_over:
            self._upload.hand_over()
            self._handed_over = True
        return super().rebuild(obj, handler, children)

    def call(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        moved = super().call(obj, route, rule)
        if self._snapshot is not None:
            sources = {id(place.obj): place.obj for place in tensors_in(obj, self.routes)}
            for source in sources.values():
                self._upload.borrow(source)
            # Only what it left where it was needs a copy: a `.to` may keep lengths on the host.
            arrived = (place.obj for place in tensors_in(moved, self.routes) if not place.obj.is_cpu)
            self._snapshot.converted.update({id(new): new for new in arrived if id(new) not in sources})
            moved = self._snapshot.of(moved)
            if route.kind is not Kind.OWN_TO:  # the snapshot may be another object than the function's result
                remember_result(moved, self.target.device, self.routes)
        self.returned.append(moved)
        return moved

    def leave(self, obj: Any) -> Any:
        super().leave(obj)
        return obj if self._snapshot is None else self._snapshot.of(obj)


def _convert_and_let_go(
    upload: SideUpload, target: Target, tensor: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """For a tensor that the side stream did not take: one that is on the device already, say."""
    upload.borrow(tensor)
    result = target.non_blocking(tensor, dtype)
    return copy_of(result) if result is tensor else result


class _Ready(NamedTuple):
    batch: Any
    copied: Mark
    stream: torch.Stream
    returned: list[Any]


class CopyQueue:
    """With `may_refill`, the source may overwrite a batch's tensors when it makes the next one."""

    def __init__(self, rules: MoveRules, target: Target, side: torch.Stream, may_refill: bool) -> None:
        self._rules, self._target, self._side, self._may_refill = rules, target, side, may_refill
        self._upload = SideUpload(side, rules.pack)
        self._queue: collections.deque[_Ready] = collections.deque()
        self._borrowed: list[weakref.ref[Any]] = []
        self._last_copy: Mark | None = None

    def release_source(self) -> None:
        """Call before drawing a batch. It waits if a copy has yet to read a buffer that the source still holds."""
        if self._last_copy and any(ref() is not None for ref in self._borrowed):
            self._last_copy.wait_on_host()

    @operation("prefetch")
    def put(self, batch: Any, prefix: Path = ()) -> None:
        """Queue the copy. `prefix` is where the batch lies in the one that the patterns start at."""
        upload = self._upload
        walk = _EarlyMove(self._rules.routes, self._target, upload, self._may_refill)
        stream = torch.accelerator.current_stream(self._side.device)
        try:
            moved = self._rules.run(walk, batch, prefix)
            wait(self._side, stream)  # for what went the direct way
            self._last_copy = Mark(self._side)
            self._borrowed = [weakref.ref(t.untyped_storage()) for t in upload.borrowed if self._may_refill]
            self._queue.append(_Ready(moved, self._last_copy, stream, walk.returned))
        except BaseException:
            upload.hand_over()
            raise
        finally:
            upload.borrowed.clear()

    @operation("hand_over")
    def get(self) -> tuple[Any, list[Any]]:
        """The oldest batch, ready for the caller's stream; and its parts that users' functions and `.to` made."""
        ready = self._queue.popleft()
        current = torch.accelerator.current_stream(self._side.device)
        ready.copied.wait_on(current)
        if current != ready.stream:  # the memory belongs to the stream that was current when it was drawn
            for place in tensors_in(ready.batch, self._rules.routes):
                if place.obj.device == self._side.device and place.obj.layout is torch.strided:
                    place.obj.record_stream(current)
        return ready.batch, ready.returned

    def close(self) -> None:
        """Abandon what was read ahead. Its memory may be reused only behind the copies that fill it."""
        if not self._queue:  # the last batch was handed over, and the source's next epoch must not overwrite it
            self.release_source()
        while self._queue:
            self._queue[-1].copied.wait_on(self._queue[-1].stream)
            self._queue.pop()
        self._upload = SideUpload(self._side, self._rules.pack)  # and let go of the buffers that it kept
