"""`CopyQueue`: batches on their way to the device on a side stream, while an earlier one is in use."""

import collections
import operator
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core.inspect import tensors_in
from batchmove._core.paths import Path
from batchmove._core.patterns import Rule
from batchmove._core.routes import Route, Routes
from batchmove._move.devices import Target
from batchmove._move.engine import MoveEngine
from batchmove._move.move import Move
from batchmove._move.upload import SideUpload

_FEW = 1024


class _ReadAhead(Move):
    """A move whose result does not depend on what the source does to its buffers afterwards."""

    def __init__(self, routes: Routes, target: Target, upload: SideUpload, may_refill: bool) -> None:
        super().__init__(routes, target, True, upload)
        self._side_upload, self._may_refill = upload, may_refill
        self.returned: list[Any] = []

    def finish(self) -> None:
        super().finish()
        if self.again:  # users' code is about to see the results
            self._side_upload.hand_over()

    def call(self, obj: Any, route: Route, rule: Rule | None) -> Any:
        if self._may_refill:
            for place in tensors_in(obj, self.routes):
                self._side_upload.borrow(place.obj)
        self.returned.append(moved := super().call(obj, route, rule))
        return moved

    def leave(self, obj: Any, depth: int = 0) -> Any:
        if not self._may_refill:
            return obj
        if isinstance(obj, np.ndarray | torch.Tensor):
            if (id(obj), "left") not in self.converted:
                self.converted[id(obj), "left"] = obj.copy() if isinstance(obj, np.ndarray) else obj.clone()
            return self.converted[id(obj), "left"]
        if type(obj) not in (dict, list, tuple) or len(obj) > _FEW or depth > 8:
            return obj  # such as a vocabulary, which was kept so as not to be walked
        old = list(obj.values()) if type(obj) is dict else obj
        new = [self.leave(item, depth + 1) for item in old]
        if all(map(operator.is_, new, old)):
            return obj
        return dict(zip(obj, new, strict=True)) if type(obj) is dict else type(obj)(new)


class _Ready(NamedTuple):
    batch: Any
    copied: torch.Event
    stream: torch.Stream
    returned: list[Any]


class CopyQueue:
    """With `may_refill`, the source may overwrite a batch's tensors when it makes the next one."""

    def __init__(self, engine: MoveEngine, target: Target, side: torch.Stream, may_refill: bool) -> None:
        self._engine, self._target, self._side, self._may_refill = engine, target, side, may_refill
        self._queue: collections.deque[_Ready] = collections.deque()
        self._borrowed: list[weakref.ref[Any]] = []
        self._last_copy: torch.Event | None = None

    def __len__(self) -> int:
        return len(self._queue)

    def release_source(self) -> None:
        """Call before drawing a batch. It waits if a copy has yet to read a buffer that the source still holds."""
        if self._last_copy and any(ref() is not None for ref in self._borrowed) and not self._last_copy.query():
            self._last_copy.synchronize()

    def put(self, batch: Any, prefix: Path = ()) -> None:
        """Queue the copy. `prefix` is where the batch lies in the one that the patterns start at."""
        upload = SideUpload(self._target, self._engine.pack, self._side, self._may_refill)
        walk = _ReadAhead(self._engine.routes, self._target, upload, self._may_refill)
        stream = torch.accelerator.current_stream(self._side.device)
        try:
            moved = self._engine.run(walk, batch, prefix)
            self._side.wait_stream(stream)  # for what went the direct way
            self._last_copy = self._side.record_event()
            self._borrowed = [weakref.ref(t.untyped_storage()) for t in upload.borrowed if self._may_refill]
            self._queue.append(_Ready(moved, self._last_copy, stream, walk.returned))
        except BaseException:
            upload.hand_over()
            raise

    def get(self) -> tuple[Any, list[Any]]:
        """The oldest batch, ready for the caller's stream; and its parts that users' functions and `.to` made."""
        ready = self._queue.popleft()
        current = torch.accelerator.current_stream(self._side.device)
        current.wait_event(ready.copied)
        if current != ready.stream:  # the memory belongs to the stream that was current when it was drawn
            for place in tensors_in(ready.batch, self._engine.routes):
                if place.obj.device == self._side.device and place.obj.layout is torch.strided:
                    place.obj.record_stream(current)
        return ready.batch, ready.returned

    def close(self) -> None:
        """Abandon what was read ahead. Its memory may be reused only behind the copies that fill it."""
        while self._queue:
            self._queue[-1].stream.wait_event(self._queue[-1].copied)
            self._queue.pop()
