"""`SourcePass`: one iteration over an `IterableLoader`'s source, which counts and sketches what it reads.

An error in the source is not raised here but returned, as a `Failure`. Whether it is raised depends on whose batch it
was: every rank reads a source that is dealt out, and a resume reads again the batches that a loop has skipped.
"""

import collections
import contextlib
import copy
import dataclasses
import inspect
from typing import Any

from torch.utils.data import IterableDataset

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._epochs.seeding import OwnRandomness
from batchmove._loaders import sources
from batchmove._loaders.base import END
from batchmove._loaders.stream import batch_sketch
from batchmove._loaders.stream.batch_sketch import Sketch
from batchmove._loaders.stream.notes import AfterBatch, StateTaker
from batchmove._move.refills import HostCopy, RefillGuard
from batchmove._mover import PLAIN, routes_of
from batchmove._torch_compat import batches_received

_FAILED = ["cfailed"]
"""The sketch of a batch that raised."""


@dataclasses.dataclass
class Failure:
    error: Exception
    used_a_batch: bool = True
    """After a DataLoader's time-out, for example, the batch is still to come."""
    was_raised: bool = False

    def __post_init__(self) -> None:
        self.error_name = type_name(self.error)

    def take_error(self) -> Exception:
        """For raising it. Its traceback will lead here, and that cycle would hold the source's batches."""
        self.was_raised = True
        error: Exception = vars(self).pop("error")
        return error


def _is_batch(drawn: Any) -> bool:
    return drawn is not END and not isinstance(drawn, Failure)


class SourcePass:
    """It reads its first batch at once, since that is when sources shuffle and look at their settings.

    Args:
        randomness: A context for all of the source's own code.
        start: Where the source is, if its state has been loaded.
        kept: The number of a batch to keep a copy of.
    """

    def __init__(
        self,
        source: Any,
        randomness: contextlib.AbstractContextManager[Any],
        start: AfterBatch | None,
        kept: int | None,
    ) -> None:
        self.source, self._randomness, self._kept = source, randomness, kept
        self.place = start or AfterBatch(0, [], "")
        self.kept_batch: list[Any] = []
        self._states = StateTaker() if sources.has_state(source) else None
        self._failure: Failure | None = None
        self.has_ended = False
        with randomness:
            self._stream = iter(source)
        self._held: collections.deque[tuple[Any, Sketch]] = collections.deque()  # read, and yet to be drawn
        self.first_state = self.state() if start is None else None  # to ask just after loading upsets some
        self._read_one()
        self.first_batch = self._held[0][1]
        if sources.draws_only_at_the_start(source):
            self._randomness = contextlib.nullcontext()

    def state(self) -> Any:
        """The source's own, if it is at `place`."""
        return None if self._states is None or self._held else self._states.take(self.source)

    @property
    def is_its_own_iterator(self) -> bool:
        return self._stream is self.source and not inspect.isgenerator(self.source)

    @property
    def is_empty(self) -> bool:
        return bool(self._held) and self._held[0][0] is END

    def draw(self) -> Any:
        """The next batch, or a `Failure`, or `END`."""
        if not self._held:
            self._read_one()
        drawn, sketch = self._held.popleft()
        if drawn is END:
            self.has_ended = True
        elif not isinstance(drawn, Failure) or drawn.used_a_batch:
            self._count(drawn, sketch)
        return drawn

    def read_to(self, read: float) -> None:
        """Skip batches until `read` have been given, or the source has ended."""
        while self.place.read < read and not self.has_ended:
            if isinstance(drawn := self.draw(), Failure) and not drawn.used_a_batch:
                raise drawn.error

    def look_ahead(self, count: int) -> list[Sketch]:
        """Sketches of the next `count` batches, or of those before the end or an error. They can still be drawn."""
        guard = RefillGuard(self.source, count)
        while len(self._held) < count and _is_batch(self._held[-1][0]):
            batch, sketch = self._held.pop()
            self._held.append((HostCopy(routes_of(PLAIN)).of(batch), sketch))
            with guard.around_draw(earlier := list(self._held)):
                self._read_one()
            self._held = collections.deque([*earlier, self._held[-1]])
        return [sketch for drawn, sketch in self._held if _is_batch(drawn)]

    def has_drawn_random_numbers(self) -> bool:
        return isinstance(self._randomness, OwnRandomness) and self._randomness.was_drawn_from()

    def go_on_dealt(self, seeds: list[int], kept: int | None) -> None:
        """The pass began before it was known that all ranks have this source."""
        self._kept = kept
        if isinstance(self._randomness, OwnRandomness) and not self._randomness.was_drawn_from():
            self._randomness = OwnRandomness(seeds)

    def abandon(self) -> None:
        """A source that is its own iterator begins anew only after its end."""
        if self.is_its_own_iterator and (length := sources.exact_length(self.source)) is not None:
            self.read_to(length + 1)

    def _read_one(self) -> None:
        drawn, number = self._read(), self.place.read + len(self._held)
        sketch = batch_sketch.sketch(drawn, number) if _is_batch(drawn) else [] if drawn is END else _FAILED
        self._held.append((drawn, sketch))

    def _count(self, drawn: Any, sketch: Sketch) -> None:
        if self.place.read == self._kept and not isinstance(drawn, Failure):
            with contextlib.suppress(Exception):  # then it is read again if it is needed
                self.kept_batch = [copy.deepcopy(drawn)]
        self.place = AfterBatch(self.place.read + 1, sketch, batch_sketch.extend_trail(self.place.trail, sketch))

    def _read(self) -> Any:
        if self.has_ended:
            return END
        received = batches_received(self._stream)
        try:
            with self._randomness:
                batch = next(self._stream, END)
        except Exception as error:
            self._failure = Failure(error, received is None or batches_received(self._stream) != received)
            return self._failure
        if batch is END and self._failure is not None and self._ends_at_an_error():
            return self._cannot_go_on(self._failure)
        self._failure = None
        return batch

    def _ends_at_an_error(self) -> bool:
        """Whether an end that follows an error is the error's doing. A generator is finished once it has raised."""
        length = sources.exact_length(self.source)
        if length is not None:
            return self.place.read + len(self._held) < length
        return inspect.isgenerator(self._stream) or isinstance(sources.dataset_of(self.source), IterableDataset)

    def _cannot_go_on(self, failure: Failure) -> Failure:
        if not failure.was_raised:  # it was another rank's batch, but it ends this rank's epoch too
            failure.used_a_batch = False
            return failure
        error = BatchMoveError(
            f"the rest of this epoch cannot be read: the source ended when it raised {failure.error_name}, as a "
            "generator does. To skip a bad batch, catch the error inside the source."
        )
        return Failure(error, used_a_batch=False)
