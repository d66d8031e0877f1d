"""`SourcePass`: one iteration over an `IterableLoader`'s source, which counts and sketches what it reads.

An error in the source is not raised here but returned, as a `Failure`. Whether it is raised depends on whose batch it
was: every rank reads a source that is dealt out, and a resume reads again the batches that a loop has skipped.
"""

import contextlib
import copy
import dataclasses
import inspect
from typing import Any

from torch.utils.data import IterableDataset

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._loaders import batch_sketch, sources
from batchmove._loaders.batch_sketch import Sketch
from batchmove._loaders.engine import END
from batchmove._loaders.seeding import OwnRandomness
from batchmove._loaders.source_state import Place, StateTaker
from batchmove._torch_compat import batches_received

_FAILED = ["cfailed"]
"""The sketch of a batch that raised."""


@dataclasses.dataclass
class Failure:
    error: Exception
    used_a_batch: bool = True
    """After a DataLoader's time-out, for example, the batch is still to come."""
    was_raised: bool = False


class SourcePass:
    """It reads its first batch at once, since that is when sources shuffle and look at their settings.

    Args:
        randomness: A context for all of the source's own code.
        start: Where the source is, if its state has been loaded.
        kept: The number of a batch to keep a copy of.
    """

    def __init__(
        self, source: Any, randomness: contextlib.AbstractContextManager[Any], start: Place | None, kept: int | None
    ) -> None:
        self.source, self._randomness, self._kept = source, randomness, kept
        self.place = start or Place(0, [], "")
        self.kept_batch: list[Any] = []
        self._states = StateTaker() if sources.has_state(source) else None
        self._failure: Failure | None = None
        self.has_ended = False
        with randomness:
            self._stream = iter(source)
        self.first_state = self.state()
        self._held = [self._read()]
        self.first_batch = self._sketch(self._held[0])
        self.began_at_random = isinstance(randomness, OwnRandomness) and randomness.was_drawn_from()
        if sources.draws_only_at_the_start(source):
            self._randomness = contextlib.nullcontext()

    def state(self) -> Any:
        return None if self._states is None else self._states.take(self.source)

    @property
    def is_empty(self) -> bool:
        return bool(self._held) and self._held[0] is END

    def draw(self) -> Any:
        """The next batch, or a `Failure`, or `END`."""
        is_first = bool(self._held)
        drawn = self._held.pop() if is_first else self._read()
        if drawn is END:
            self.has_ended = True
        elif not isinstance(drawn, Failure) or drawn.used_a_batch:
            self._count(drawn, self.first_batch if is_first else self._sketch(drawn))
        return drawn

    def read_to(self, read: float) -> None:
        """Skip batches until `read` have been given, or the source has ended."""
        while self.place.read < read and not self.has_ended:
            if isinstance(drawn := self.draw(), Failure) and not drawn.used_a_batch:
                raise drawn.error

    def sketches(self, count: int) -> list[Sketch]:
        """Those of the next `count` batches, or of as many as come before the end or an error."""
        found: list[Sketch] = []
        while len(found) < count and (drawn := self.draw()) is not END and not isinstance(drawn, Failure):
            found.append(self.place.last_batch)
        return found

    def _sketch(self, drawn: Any) -> Sketch:
        if drawn is END:
            return []
        return _FAILED if isinstance(drawn, Failure) else batch_sketch.sketch(drawn, self.place.read)

    def _count(self, drawn: Any, sketch: Sketch) -> None:
        if self.place.read == self._kept and not isinstance(drawn, Failure):
            with contextlib.suppress(Exception):  # then it is read again if it is needed
                self.kept_batch = [copy.deepcopy(drawn)]
        self.place = Place(self.place.read + 1, sketch, batch_sketch.extend_trail(self.place.trail, sketch))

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
            return self.place.read < length
        return inspect.isgenerator(self._stream) or isinstance(sources.dataset_of(self.source), IterableDataset)

    def _cannot_go_on(self, failure: Failure) -> Failure:
        if not failure.was_raised:  # it was another rank's batch, but it ends this rank's epoch too
            failure.used_a_batch = False
            return failure
        error = BatchMoveError(
            f"the rest of this epoch cannot be read: the source ended when it raised {type_name(failure.error)}, as a "
            "generator does. To skip a bad batch, catch the error inside the source."
        )
        error.__cause__ = failure.error
        return Failure(error, used_a_batch=False)
