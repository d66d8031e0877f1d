"""A batch that is drawn early must be copied without delaying the running step, and be intact when its turn comes.

`CopyQueue.put` moves it on a side stream, and `get` makes the caller's stream wait for that. The life of each buffer,
besides those in _move/upload.py:

- A result is allocated on the caller's stream, which will use it and free it. Its memory may still be in use by
  work queued there, so the side stream waits for that before it writes.
- A pinned source that is sent as it is will be read later. It is listed in `borrowed`, and the source may not make
  its next batch until then.
- The host's other parts of a waiting batch are the business of _move/refills.py.
"""

import collections
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from batchmove import _torch_compat
from batchmove._core.handler import Children, ExtendedHandler
from batchmove._core.inspect import tensors_in
from batchmove._core.operations import operation
from batchmove._core.paths import Path
from batchmove._core.patterns import Rule
from batchmove._core.routes import Route, Routes
from batchmove._move import packing, pinned
from batchmove._move.devices import Target
from batchmove._move.move import Move, remember_result
from batchmove._move.pinned import Mark, wait
from batchmove._move.refills import HostCopy, RefillGuard, copy_of
from batchmove._move.rules import MoveRules
from batchmove._move.upload import Casts, Packet, Packets, Tensors

_LEAST = 3
"""Tensors for a packet. It pays sooner than on the caller's stream, since here each would be pinned on its own."""


class SideUpload:
    """Copies tensors on the side stream. It never does so from pageable memory, which would make the host wait."""

    def __init__(self, side: torch.Stream, pack: bool | None, may_refill: bool) -> None:
        self._side, self._pack, self._may_refill = side, pack, may_refill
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
        # Waiting for the copy would cost the host more than a copy of its own does.
        may_change_unseen = self._may_refill and _may_be_anothers(source.untyped_storage())
        if has_same_bytes and source.is_pinned() and not may_change_unseen:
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
        self.host_copy = HostCopy(routes) if may_refill else None
        self._handed_over = False
        self.returned: list[Any] = []
        """The parts that users' functions and `.to` methods made."""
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
        if self.host_copy is not None:
            sources = {id(place.obj): place.obj for place in tensors_in(obj, self.routes)}
            for source in sources.values():
                self._upload.borrow(source)
            # Only what it left where it was needs a copy: a `.to` may keep lengths on the host.
            arrived = (place.obj for place in tensors_in(moved, self.routes) if not place.obj.is_cpu)
            self.host_copy.converted.update({id(new): new for new in arrived if id(new) not in sources})
            moved = self.host_copy.of(moved)
        self.returned.append(moved)
        return moved

    def leave(self, obj: Any) -> Any:
        super().leave(obj)
        return obj if self.host_copy is None else self.host_copy.of(obj)

    def private(self) -> list[Any]:
        """The tensors and arrays in the result, which a guard against refills need not watch."""
        made = [*self.converted.values(), *self.host_copy.converted.values()] if self.host_copy else []
        return [part for part in made if isinstance(part, torch.Tensor | np.ndarray)]


def _convert_and_let_go(
    upload: SideUpload, target: Target, tensor: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """For a tensor that the side stream did not take: one that is on the device already, say."""
    upload.borrow(tensor)
    result = target.non_blocking(tensor, dtype)
    return copy_of(result) if result is tensor else result


@dataclasses.dataclass(slots=True)
class _Waiting:
    batch: Any
    returned: list[Any]
    copied: Mark
    stream: torch.Stream
    """The caller's, when the batch was drawn. Its memory belongs to that stream."""
    private: list[Any]
    """Its tensors and arrays that the source cannot reach."""


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """The allocator keeps a pool of memory for each stream, so all Prefetchers share one."""
    return torch.Stream(device)


def _may_be_anothers(storage: torch.UntypedStorage) -> bool:
    """Whether its memory may outlive it, as with `from_numpy`. Its end then does not show that nobody can write."""
    return not storage.resizable()


def _watch(source: torch.Tensor) -> Callable[[], object]:
    """A function that gives `None` once nobody can write to the memory of `source`."""
    storage = source.untyped_storage()
    return (lambda: storage) if _may_be_anothers(storage) else weakref.ref(storage)


class CopyQueue:
    """With `may_refill`, the source may overwrite a batch when it makes the next one."""

    def __init__(self, rules: MoveRules, target: Target, may_refill: bool) -> None:
        self._rules, self._target, self._may_refill = rules, target, may_refill
        self._side = _side_stream(target.device)
        self._upload = SideUpload(self._side, rules.pack, may_refill)
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._borrowed: list[Callable[[], object]] = []
        self._last_copy: Mark | None = None

    def release_source(self) -> None:
        """Wait, if a copy has yet to read a buffer that the source still holds."""
        if self._last_copy and any(is_held() is not None for is_held in self._borrowed):
            self._last_copy.wait_on_host()
        self._borrowed = []

    @contextlib.contextmanager
    def around_draw(self, guard: RefillGuard) -> Iterator[None]:
        """Nothing that the source does in the block changes a batch in the queue."""
        self.release_source()
        held = [(waiting.batch, waiting.returned) for waiting in self._queue]
        try:
            with guard.around_draw(held, (id(part) for waiting in self._queue for part in waiting.private)):
                yield
        finally:
            for waiting, parts in zip(self._queue, held, strict=False):
                waiting.batch, waiting.returned = parts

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
            self._borrowed = list(map(_watch, upload.borrowed)) if self._may_refill else []
            self._queue.append(_Waiting(moved, walk.returned, self._last_copy, stream, walk.private()))
        except BaseException:
            with contextlib.suppress(RuntimeError):  # if the device has failed, the first error is the one to show
                upload.hand_over()
            raise
        finally:
            upload.borrowed.clear()

    @operation("hand_over")
    def get(self) -> tuple[Any, list[Any]]:
        """The oldest batch, ready for the caller's stream; and its parts that users' functions and `.to` made."""
        oldest = self._queue.popleft()
        current = torch.accelerator.current_stream(self._side.device)
        oldest.copied.wait_on(current)
        if current != oldest.stream:
            for place in tensors_in(oldest.batch, self._rules.routes):
                if place.obj.device == self._side.device and place.obj.layout is torch.strided:
                    place.obj.record_stream(current)
        for part in oldest.returned if self._may_refill else ():  # it may be a copy of what the function gave
            remember_result(part, self._target.device, self._rules.routes)
        return oldest.batch, oldest.returned

    def pause(self, *holders: Any) -> None:
        """An iteration is over. If the device has failed, neither our buffers nor `holders` are ever freed."""
        has_failed = pinned.keep_if_failed(self._side, self, *holders)
        if not has_failed and not self._queue:
            self.release_source()  # the last batch was handed over, and the source's next epoch must not overwrite it

    @_torch_compat.hidden_from_dynamo
    def __del__(self) -> None:
        """Abandon what was read ahead. Its memory may be reused only behind the copies that fill it."""
        if self._queue and not pinned.keep_if_failed(self._side, self):
            for waiting in self._queue:
                waiting.copied.wait_on(waiting.stream)
