"""`SourceShare`: the batches of a source that are one rank's, in one epoch.

Of a source that is dealt out among three ranks, rank 1 gets batches 1, 4, 7 and so on, and reads past the others.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from batchmove._loaders import sources
from batchmove._loaders.base import END
from batchmove._loaders.stream.notes import PassNotes
from batchmove._loaders.stream.one_pass import Failure, SourcePass
from batchmove._loaders.stream.reader import SourceReader


@dataclasses.dataclass(eq=False)
class SourceShare:
    reader: SourceReader
    reading: SourcePass
    notes: PassNotes
    used: int
    """How many of the source's batches lie before the next step, on all the ranks that it is dealt out to."""
    rank: int = 0
    stride: int = 1
    stand_in: Any = None
    is_peek: bool = False
    _has_ended: bool = False

    def draw(self) -> Any:
        if self._has_ended:
            return END
        if self.reader.has_taken_over(self.reading):
            self.reading = self.reader.resume(self.notes, self.reading.place.read, self.stand_in)
        self.reading.read_to(self.used + self.rank)
        drawn = self.reading.draw()
        if drawn is END:
            self._has_ended, self.notes.total = True, self.reading.place.read
        elif not isinstance(drawn, Failure) or drawn.used_a_batch:
            self.used += self.stride
            self._note_place()
        return drawn

    def _note_place(self) -> None:
        """A checkpoint may be saved after this batch."""
        self.notes.places.append(self.reading.place._replace(state=self.reading.state()))
        is_last = self.notes.length is not None and self.used + self.rank >= self.notes.length
        if is_last and not self.is_peek and sources.may_count_passes(self.reading.source):
            self.reader.unfinished = self.reading

    def batches_in_step(self) -> int:
        if self._has_ended:
            having, self.used = max(0, self.reading.place.read - self.used), self.used + self.stride
            return having
        self.reading.read_to(self.used)
        return self.reading.place.read - self.used + self.stride

    def fillers(self) -> Iterator[Any]:
        if self.reading.kept_batch:
            yield self.reading.kept_batch.pop()
        total = self.notes.total if self._has_ended else None
        # A resume among the fillers goes on with the one that was next.
        skip = (self.used - total) % total if total and self.stride == 1 else 0
        yield from itertools.islice(self._again(self.rank), skip, None)
        yield from self._again(0)

    def _again(self, first: int) -> Iterator[Any]:
        """Every `stride`th batch from the one numbered `first`, over and over. There may be none."""
        has_any = self.notes.total != 0
        while has_any:
            has_any, reading = False, self.reader.begin(self.notes.another_pass(), self.stand_in)
            if sources.has_state(reading.source) and not self.is_peek:
                self.reader.disturbed = self.notes, self.used + self.stride
            elif reading.is_its_own_iterator:  # the next epoch would begin where the fillers end
                self.reader.unfinished = reading
            for number in range(first, self.notes.total or self.used, self.stride):
                reading.read_to(number)
                drawn = reading.draw()
                if drawn is END or (isinstance(drawn, Failure) and not drawn.used_a_batch):
                    break
                if not isinstance(drawn, Failure):
                    has_any = True
                    yield drawn
