"""What is noted about a pass over an `IterableLoader`'s source, so that a later run can get back to the same place.

The notes say how the pass began, and hold an `AfterBatch` for each of its last batches. `reader.py` uses them to go
there, and to check that it has arrived.
"""

import collections
import copy
import dataclasses
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import require_int
from batchmove._loaders.stream.batch_sketch import Sketch

_KEPT = 64
"""More than anyone reads ahead or accumulates. If one does, the resume reads and skips, which is just as exact."""
_SLOW_SECONDS, _PAUSE = 0.005, 20
"""After a state that was slow to take, we take none for `_PAUSE` times as long, and a resume skips a few batches."""


class AfterBatch(NamedTuple):
    """A source just after one of its batches."""

    read: int
    """How many batches it had given."""
    last_batch: Sketch
    trail: str | None
    state: Any = None
    """What its own `state_dict` returned, if that was asked."""


@dataclasses.dataclass(eq=False)
class PassNotes:
    epoch: int
    stretch: int = 0
    """How often the world size had changed in this epoch, where that gives the rank another source."""
    first_batch: Sketch = dataclasses.field(default_factory=list)
    first_state: Any = None
    """The source's own state before the first batch."""
    passes_before: int = 0
    """How many passes had been begun before. Some sources count them, and shuffle by the count."""
    batches_to_check: int = 1
    """How many are read again after the source's own state has been loaded."""
    length: int | None = None
    total: int | None = None
    """How many batches there were, if the source was read to its end."""
    seeds_dataloaders_only: bool = False
    """As in a pass that began under version 1 of the state."""
    is_seeded_alike: bool = False
    """On all ranks, though each has its own source: this pass began in order to find that out."""
    places: collections.deque[AfterBatch] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=_KEPT))

    def another_pass(self) -> "PassNotes":
        """Blank notes for a pass that is seeded as this one is."""
        notes = PassNotes(self.epoch, self.stretch, seeds_dataloaders_only=self.seeds_dataloaders_only)
        notes.is_seeded_alike = self.is_seeded_alike
        return notes

    def before(self, used: int) -> tuple[AfterBatch | None, AfterBatch | None]:
        """For a resume after `used` batches: a place with a state to load, and a later one to check that state by."""
        places = self.places_up_to(used)
        check = places.pop() if places and places[-1].last_batch else None
        latest = used if check is None else check.read - max(1, self.batches_to_check)
        loadable = (place for place in reversed(places) if place.state is not None and place.read <= latest)
        return next(loadable, None), check

    def places_up_to(self, used: int) -> collections.deque[AfterBatch]:
        return collections.deque((place for place in self.places if place.read <= used), _KEPT)

    def saved(self, used: int) -> dict[str, Any]:
        """As plain data, with only what a resume after `used` batches needs."""
        load, check = self.before(used)
        places = [load if load and _is_plain(load.state) else None, check and check._replace(state=None)]
        plain: dict[str, Any] = {"places": [list(place) for place in places if place is not None]}
        plain["first_state"] = self.first_state if _is_plain(self.first_state) else None
        return copy.deepcopy(vars(self) | plain)

    @classmethod
    def loaded(cls, saved: Mapping[str, Any]) -> "PassNotes":
        counts = {
            name: require_int(name, saved[name], 0)
            for name in ("epoch", "stretch", "passes_before", "batches_to_check")
        }
        sizes = {name: require_int(name, saved[name], 0) for name in ("length", "total") if saved[name] is not None}
        notes = cls(first_batch=_sketch(saved["first_batch"]), first_state=copy.deepcopy(saved["first_state"]), epoch=0)
        flags = {name: bool(saved[name]) for name in ("seeds_dataloaders_only", "is_seeded_alike")}
        vars(notes).update(counts, **sizes, **flags)
        for read, last_batch, trail, state in saved["places"]:
            trail = None if trail is None else str(trail)
            notes.places.append(
                AfterBatch(require_int("read", read, 1), _sketch(last_batch), trail, copy.deepcopy(state))
            )
        return notes


def _sketch(saved: Any) -> Sketch:
    return [str(part) or "?" for part in saved]


class StateTaker:
    """Asks a source for its state, as often as that is cheap."""

    def __init__(self) -> None:
        self._not_before = 0.0

    def take(self, source: Any) -> Any:
        if time.monotonic() < self._not_before:
            return None
        started = time.thread_time()
        try:
            state = copy.deepcopy(source.state_dict())
        except Exception:  # it cannot say where it is, so a resume will read and skip
            return None
        if (seconds := time.thread_time() - started) > _SLOW_SECONDS:
            self._not_before = time.monotonic() + _PAUSE * seconds
        return state


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint that holds it still loads with `weights_only=True`."""
    if type(value) in (dict, collections.OrderedDict):
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, bytes, torch.Tensor)
