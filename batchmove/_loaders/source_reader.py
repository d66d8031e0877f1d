"""Read an `IterableLoader`'s source from any place in any epoch, in the same order each time."""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, Protocol, Self

from torch.utils.data import DataLoader

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._loaders import batch_sketch, sources
from batchmove._loaders.engine import END
from batchmove._loaders.seeding import seeded
from batchmove._loaders.source_state import PassNotes, has_usable_state

PASS_THE_FUNCTION = "Pass the function that makes it: IterableLoader(make_batches), not IterableLoader(make_batches())."


class Owner(Protocol):
    source: Any
    builds_on_host: bool
    had_batches: bool
    latest_reader: "weakref.ref[SourceReader] | None"

    def prepare(self, source: Any, epoch: int) -> None:
        """Called with the source, or with what the source function returned, before it is iterated."""


class SourceReader:
    """One pass over the source, from the batch numbered `start`.

    With `seeds_any_source`, the global generators are seeded until the first batch is drawn, which is when sources
    shuffle. Without it, that is done only for a DataLoader.
    """

    def __init__(
        self, owner: Owner, epoch: int, start: int, *, seed: int, seeds_any_source: bool, saved: PassNotes | None = None
    ) -> None:
        self._owner, self._epoch, self._seed, self._seeds_any_source = owner, epoch, seed, seeds_any_source
        self.notes = PassNotes()
        if saved is not None:
            self.notes.first_batch = saved.first_batch
            self.notes.snapshots.extend(filter(None, [saved.latest(start)]))
        self.first_batch: list[str] = []
        """The sketch of the epoch's first batch, if this pass has read it."""
        self._read, self._has_ended = start, False
        self._stream: Iterator[Any] | None = None
        self._stateful: Any = None
        self._is_shared = False  # the source serves one iteration at a time

    def open(self) -> Iterator[Any]:
        """Reading does this too, but later."""
        owner, snapshot = self._owner, self.notes.latest(self._read)
        with contextlib.ExitStack() as scope:
            source = self._prepared_source(scope)
            if self._stateful is None:
                snapshot = None
            if snapshot is not None:
                source.load_state_dict(copy.deepcopy(snapshot.state))
            elif self._epoch and owner.latest_reader is None and sources.keeps_workers(source):
                # Starting its workers takes a random number before the shuffle does, and an uninterrupted run
                # started them in epoch 0.
                iter(source)
                scope.close()
                source = self._prepared_source(scope)
            owner.latest_reader, stream = weakref.ref(self), iter(source)
            if self._stateful is not None and not self.notes.snapshots:
                self.notes.take_snapshot(source, 0)
            first = list(itertools.islice(stream, 1))
        if snapshot is None:
            self._note_first(first)
        skip = self._read - (0 if snapshot is None else snapshot.read)
        self._stream = itertools.islice(itertools.chain(map(list.pop, [first] * len(first)), stream), skip, None)
        return self._stream

    def _prepared_source(self, scope: contextlib.ExitStack) -> Any:
        owner = self._owner
        if self._seeds_any_source:
            scope.enter_context(seeded(self._seed))
        source = owner.source if sources.is_iterable(owner.source) else owner.source()
        if not sources.is_iterable(source):
            raise BatchMoveError(
                f"the source function returned a {type_name(source)}. It must return, or yield, batches."
            )
        if sources.is_copied_for_each_epoch(source):
            sources.forward_epoch(source, self._epoch)
            return sources.seeded_copy(source, self._seed, on_host=owner.builds_on_host)
        owner.prepare(source, self._epoch)
        sources.forward_epoch(source, self._epoch)
        if isinstance(getattr(source, "loader", source), DataLoader) and not self._seeds_any_source:
            scope.enter_context(seeded(self._seed))
        self._stateful = source if has_usable_state(source) else None
        self._is_shared = source is owner.source and (self._stateful is not None or sources.keeps_workers(source))
        return source

    def _note_first(self, first: list[Any]) -> None:
        if first:
            self._owner.had_batches = True
            self.notes.first_batch = self.first_batch = batch_sketch.sketch(first[0])
        elif self._owner.had_batches:
            raise BatchMoveError(f"the source is used up: it gave batches before, and none now. {PASS_THE_FUNCTION}")

    def _was_interrupted(self) -> bool:
        """Whether another pass, such as a hook's peek, has since used a source that serves one at a time."""
        latest = self._owner.latest_reader
        return self._is_shared and (latest is None or latest() is not self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        batch = next(self.open() if self._stream is None or self._was_interrupted() else self._stream, END)
        if batch is END:
            self._has_ended = True
            raise StopIteration
        self._read += 1
        return batch

    def handing_over(self, batch: Any) -> Any:
        """Note the source's state, since a checkpoint may be saved after this batch."""
        if self._stateful is not None and not self._has_ended and not self._was_interrupted():
            self.notes.take_snapshot(self._stateful, self._read)
        return batch
