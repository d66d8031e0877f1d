"""Keep a source's own `state_dict`, so that a resume need not read the batches that it skips."""

import collections
import copy
import dataclasses
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.torch_version import TorchVersion

from batchmove._core.errors import require_int
from batchmove._core.integration import library_of
from batchmove._loaders.fingerprint import digest
from batchmove._loaders.sources import dataset_of

_KEPT = 16
"""More states than anyone reads batches ahead. If one does, the resume reads and skips, which is just as exact."""
_SLOW_SECONDS, _PAUSE = 0.005, 20
"""After a state that was slow to take, we take none for `_PAUSE` times as long, and a resume skips a few batches."""


def has_usable_state(source: Any) -> bool:
    has_methods = all(callable(getattr(type(source), name, None)) for name in ("state_dict", "load_state_dict"))
    if not has_methods or isinstance(source, torch.nn.Module) or library_of(type(source)) == "batchmove":
        return False
    stream = dataset_of(source)
    return not (_is_old_hugging_face_stream(stream) or _has_shuffle_buffer(stream))


def _is_old_hugging_face_stream(stream: Any) -> bool:
    """In datasets 4.1, the state after `map`, `filter` or `batch` runs ahead of the rows given. In 5.2 it is exact."""
    return library_of(type(stream)) == "datasets" and TorchVersion(sys.modules["datasets"].__version__) < "5.2"


def _has_shuffle_buffer(stream: Any) -> bool:
    """A Hugging Face stream leaves its shuffle buffer out of its state, so loading that state would lose samples."""
    if library_of(type(stream)) != "datasets":
        return False
    members = (inner for value in vars(stream).values() for inner in (value if isinstance(value, list) else [value]))
    stages = (member for member in members if type(member).__name__.endswith("Iterable"))
    return "Shuffled" in type(stream).__name__ or any(map(_has_shuffle_buffer, stages))


class Snapshot(NamedTuple):
    read: int
    """How many batches the source had given."""
    state: Any


@dataclasses.dataclass
class PassNotes:
    """What is known about one pass over a source."""

    first_batch: list[str] = dataclasses.field(default_factory=list)
    """Its sketch."""
    snapshots: collections.deque[Snapshot] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=_KEPT))
    _not_before: float = 0

    def take_snapshot(self, source: Any, read: int) -> None:
        if time.monotonic() < self._not_before:
            return
        started = time.thread_time()
        try:
            self.snapshots.append(Snapshot(read, copy.deepcopy(source.state_dict())))
        except Exception:  # it cannot say where it is, so a resume will read and skip
            self._not_before = float("inf")
        if (seconds := time.thread_time() - started) > _SLOW_SECONDS:
            self._not_before = max(self._not_before, time.monotonic() + _PAUSE * seconds)

    def latest(self, read: int) -> Snapshot | None:
        """The best snapshot from which to reach the place after `read` batches."""
        *earlier, last = [None, *(snapshot for snapshot in self.snapshots if snapshot.read <= read)]
        if last is None or not last.read or not _is_plain(last.state):
            return None
        # A state that a batch did not change, such as {"epoch": 3}, does not say where in the epoch the source is.
        return None if earlier[-1] and digest([earlier[-1].state]) == digest([last.state]) else last

    def saved(self, read: int) -> dict[str, Any]:
        snapshot = self.latest(read)
        own_state = {} if snapshot is None else {"read": snapshot.read, "state": copy.deepcopy(snapshot.state)}
        return {"first batch": list(self.first_batch)} | own_state

    @classmethod
    def loaded(cls, saved: Mapping[str, Any]) -> "PassNotes":
        notes = cls(list(map(str, saved["first batch"])))
        if "state" in saved:
            notes.snapshots.append(Snapshot(require_int("read", saved["read"], 1), copy.deepcopy(saved["state"])))
        return notes


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint that holds it still loads with `weights_only=True`."""
    if type(value) in (dict, collections.OrderedDict):
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, bytes, torch.Tensor)
