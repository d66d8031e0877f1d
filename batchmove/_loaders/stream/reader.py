"""Bring an `IterableLoader`'s source to any place in any epoch, and check that it is there.

The contract for a source is that an epoch's batches follow from four things: the epoch that `set_epoch` was told, the
random generators, the source's own state, and the number of passes that it has made. Nothing here knows a library.
To get back to a saved place, `SourceReader` tries the ways below, from the cheapest on. It takes the first one that
gives the batches that were noted, and refuses if none does.

1. Load the source's own state from a little earlier, and read the batches between again.
2. Begin the epoch, and skip what was used. A source with no state first begins as many passes as it had made.
3. The same, after loading the source's state from the beginning of the epoch.
"""

import contextlib
import copy
import dataclasses
import functools
import math
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._epochs.seeding import OwnRandomness
from batchmove._loaders import sources
from batchmove._loaders.stream.batch_sketch import ALIKE, Likeness, Sketch, compare, same_trail
from batchmove._loaders.stream.notes import AfterBatch, PassNotes
from batchmove._loaders.stream.one_pass import SourcePass
from batchmove._loaders.stream.sharing import Sharing

PASS_THE_FUNCTION = "Pass the function that makes it: IterableLoader(make_batches), not IterableLoader(make_batches())."
_EPOCHS_KEPT, _BATCHES_OF_A_PIPELINE = 4, 12


class SourceReader:
    """All the passes that one loader makes over its source."""

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        self._passes = 0
        self._begun: dict[int, PassNotes] = {}  # how the latest epochs began
        self._latest: weakref.ref[SourcePass] | None = None
        self._workers_epoch: int | None = None
        self.unfinished: SourcePass | None = None
        """A pass whose last batches were for other ranks, or whose end nobody asked for. Sources count epochs there."""
        self.disturbed: tuple[PassNotes, int] | None = None
        """A pass and the batches used of it, if the source is not as that pass left it: after a resume or a peek."""

    def begin(self, notes: PassNotes, stand_in: Any = None) -> SourcePass:
        """Begin the epoch, and fill in `notes`. A `stand_in` is read in place of the source."""
        self._leave_earlier_epoch(notes.epoch)
        known = self._begun.get(notes.epoch) if stand_in is None else None
        if known is not None:
            notes.is_seeded_alike, notes.seeds_dataloaders_only = known.is_seeded_alike, known.seeds_dataloaders_only
        reading = self._begin_as_noted(known or notes, stand_in)
        if reading.is_empty and sources.has_state(reading.source):  # it had yet to see the end of its last epoch
            reading = self._open(notes, stand_in)
        if reading.is_empty and self._sharing.had_batches and stand_in is None:
            raise BatchMoveError(f"the source is used up: it gave batches before, and none now. {PASS_THE_FUNCTION}")
        self._sharing.had_batches |= not reading.is_empty
        notes.first_batch, notes.passes_before = reading.first_batch, self._passes - 1
        notes.first_state = reading.first_state if known is None else known.first_state
        notes.batches_to_check = _batches_to_check(reading)
        notes.length = sources.exact_length(reading.source)
        if stand_in is None:
            self._remember(notes)
        return reading

    def expect(self, notes: PassNotes, used: int) -> None:
        """A loaded state says that an earlier run made this pass."""
        self.disturbed, self.unfinished = (notes, used), None
        if not notes.stretch and notes.first_batch:
            self._begun.pop(notes.epoch, None)
            self._remember(notes)

    def _remember(self, notes: PassNotes) -> None:
        self._begun.setdefault(notes.epoch, notes)
        if len(self._begun) > _EPOCHS_KEPT:
            del self._begun[next(iter(self._begun))]

    def forget_seeding(self) -> None:
        """The source is seeded in another way from now on. One that keeps its own place must still be rewound."""
        if not sources.may_count_passes(self._sharing.source):
            self._begun.clear()

    def resume(self, notes: PassNotes, used: int, stand_in: Any, ranks_dealt_to: int = 1) -> SourcePass:
        """A pass that has given `used` batches, or all that there are, and the same ones as the pass of the notes."""
        self.disturbed = None
        reading = self._by_own_state(notes, used, stand_in) or self._by_skipping(notes, used, stand_in)
        if notes.length not in (None, length := sources.exact_length(reading.source)):
            raise _refusal(f"the source had {notes.length} batches when the state was saved, and has {length} now")
        reading.read_to(used)
        is_cut_short = notes.total != reading.place.read and used - reading.place.read >= ranks_dealt_to
        if is_cut_short and notes.first_batch:
            raise _cut_short(reading)
        return reading

    def has_taken_over(self, reading: SourcePass) -> bool:
        """Whether a later pass, such as a hook's peek, has used a source that serves one at a time."""
        if self._latest is not None and self._latest() is reading:
            return False
        source = reading.source
        return source is self._sharing.source and (sources.has_state(source) or sources.keeps_workers(source))

    # The ways to a place.

    def _by_own_state(self, notes: PassNotes, used: int, stand_in: Any) -> SourcePass | None:
        load, check = notes.before(used)
        if load is None:
            return None

        def arrive() -> SourcePass | None:
            reading = self._open(notes, stand_in, load.state, load)
            return reading if check is None or _arrives_at(reading, check, notes) else None

        return self._try(arrive)

    def _try(self, way: Callable[[], SourcePass | None]) -> SourcePass | None:
        """If a way that loads a state fails, the source gets its attributes back, or it would begin with that again."""
        source, passes = self._sharing.source, self._passes
        attributes = dict(getattr(source, "__dict__", {}))
        try:
            if (reading := way()) is not None:
                return reading
        except Exception as error:  # it does not take its own state; if it cannot be read at all, the last way says so
            traceback.clear_frames(error.__traceback__)  # they hold its workers
        if hasattr(source, "__dict__") and sources.has_state(source):
            vars(source).clear()
            vars(source).update(attributes)
            self._passes = passes
        return None

    def _by_skipping(self, notes: PassNotes, used: int, stand_in: Any) -> SourcePass:
        check = notes.before(used)[1]
        reading = self._begin_as_noted(notes, stand_in)
        ours, theirs = ([reading.first_batch], [notes.first_batch]) if notes.first_batch else ([], [])
        reading.read_to(0 if check is None else check.read)
        if reading.has_ended or (reading.is_empty and notes.first_batch):
            raise _cut_short(reading)
        if check is not None and check.read > 1:
            ours, theirs = [*ours, reading.place.last_batch], [*theirs, check.last_batch]
        likeness, trail = compare(ours, theirs), None if check is None else check.trail
        if likeness in ALIKE and same_trail(trail, reading.place.trail, only_labels=likeness is not Likeness.SAME):
            return reading
        return self._if_only_augmented(notes, stand_in, reading.place, ours, theirs)

    def _if_only_augmented(
        self, notes: PassNotes, stand_in: Any, place: AfterBatch, ours: list[Sketch], theirs: list[Sketch]
    ) -> SourcePass:
        """Augmentation that we cannot seed changes parts of a batch at every reading. A second one shows which."""
        reading = self._rewound(notes, stand_in)
        reading.read_to(place.read)
        again = [reading.first_batch, reading.place.last_batch][: len(ours)]
        is_random = again != ours or not same_trail(place.trail, reading.place.trail, only_labels=False)
        if is_random and (sources.has_seeded_order(reading.source) or _agree_in_what_is_fixed(ours, theirs, again)):
            return reading
        raise _refusal("the source gives other batches than when the state was saved")

    def _begin_as_noted(self, notes: PassNotes, stand_in: Any) -> SourcePass:
        """A pass that begins with the noted batch, if there is a way to that."""

        def by_counting() -> SourcePass:
            while self._passes < notes.passes_before and sources.may_count_passes(self._sharing.source):
                # Each under its own epoch's seed, for a source that shuffles one list in place again and again.
                earlier = max(0, notes.epoch - (notes.passes_before - self._passes))
                self._open(dataclasses.replace(notes, epoch=earlier), stand_in)
            return self._open(notes, stand_in)

        def by_loading() -> SourcePass:
            reading = self._open(notes, stand_in, notes.first_state)
            if _begins_with(reading, notes.first_batch) or not (reading.is_empty or notes.length):
                return reading
            # A generator's state is that of the pass before, until its first batch. So finish that one.
            reading.read_to(math.inf)
            return self._open(notes, stand_in)

        def checked(way: Callable[[], SourcePass]) -> SourcePass | None:
            return self._try(lambda: reading if _begins_with(reading := way(), notes.first_batch) else None)

        if notes.first_state is None:
            return by_counting()
        is_behind = self._passes < notes.passes_before
        ways: list[Callable[[], SourcePass]] = [functools.partial(self._open, notes, stand_in), by_loading]
        if is_behind:
            ways.append(by_counting)
        return next(filter(None, map(checked, ways)), None) or self._rewound(notes, stand_in)

    def _rewound(self, notes: PassNotes, stand_in: Any) -> SourcePass:
        """A pass from the noted beginning, unchecked: its first batch may differ only by augmentation."""
        return self._try(lambda: self._open(notes, stand_in, notes.first_state)) or self._open(notes, stand_in)

    def _leave_earlier_epoch(self, epoch: int) -> None:
        """Put the source as an unbroken run would have it before this epoch, in case it counts the epochs itself."""
        reading, self.unfinished = self.unfinished, None
        if reading is not None and not self.has_taken_over(reading):
            with contextlib.suppress(Exception):  # no batch of it is wanted
                reading.read_to((sources.exact_length(reading.source) or math.inf) + 1)
        if self.disturbed is None or self.disturbed[0].epoch >= epoch:
            return
        (notes, used), self.disturbed = self.disturbed, None
        if notes.first_batch and sources.may_count_passes(self._sharing.source):
            with contextlib.suppress(Exception):  # the source may have changed since, and no sample is at stake
                self._repeat(notes, used)

    def _repeat(self, notes: PassNotes, used: int) -> None:
        reading = self._by_own_state(notes, used, None)
        if reading is None:
            reading = self._begin_as_noted(notes, None)
            if not sources.has_state(reading.source) or sources.listeners_of(reading.source):
                return  # it has been counted, and reading all of it again would take long
        total = notes.length if notes.total is None else notes.total
        reading.read_to(math.inf if total is not None and total <= used else used)

    # One pass.

    def _open(self, notes: PassNotes, stand_in: Any, state: Any = None, place: AfterBatch | None = None) -> SourcePass:
        seeds = self._sharing.seeds(notes)
        randomness: contextlib.AbstractContextManager[Any] = OwnRandomness(seeds)
        with contextlib.nullcontext() if notes.seeds_dataloaders_only else randomness:
            source = self._iterable() if stand_in is None else stand_in
            source = self._prepared(source, notes.epoch, seeds)
            if state is not None:
                source.load_state_dict(copy.deepcopy(state))
        if notes.seeds_dataloaders_only and not isinstance(source, DataLoader):
            randomness = contextlib.nullcontext()
        if state is None and sources.keeps_workers(source):
            self._start_workers(source, notes.epoch, seeds)
        self._passes += 1
        self._latest = weakref.ref(reading := SourcePass(source, randomness, place, self._sharing.batch_to_keep()))
        return reading

    def _iterable(self) -> Any:
        given = self._sharing.source
        source = given if sources.is_iterable(given) else given()
        if not sources.is_iterable(source):
            raise BatchMoveError(
                f"the source function returned a {type_name(source)}. It must return, or yield, batches."
            )
        return source

    def _prepared(self, source: Any, epoch: int, seeds: list[int]) -> Any:
        sources.forward_epoch(source, epoch)
        if sources.is_copied_for_each_epoch(source):
            return sources.seeded_copy(source, seeds[0], on_host=self._sharing.tracker.builds_on_host)
        if sources.keeps_workers(source) and epoch != self._workers_epoch:
            self._workers_epoch = epoch
            if sources.datasets_with_epochs(source.dataset):  # each worker has a copy, which was not told
                sources.stop_workers(source)
        self._sharing.prepare(source, epoch)
        return source

    def _start_workers(self, source: Any, epoch: int, seeds: list[int]) -> None:
        """Starting persistent workers takes a random number before the shuffle does, and so changes the order.

        An unbroken run starts them in epoch 0. So they are started anew for that epoch, and beforehand for any other.
        """
        if epoch == 0:
            sources.stop_workers(source)
        elif not sources.has_running_workers(source):
            with OwnRandomness(seeds):
                iter(source)
            self._sharing.prepare(source, epoch)


def _batches_to_check(reading: SourcePass) -> int:
    """How many batches it takes to show that a source's own state is whole.

    Each worker has a part of it, which only that worker's batches show. And the nested state of a pipeline often leaves
    a shuffle buffer out, from which one batch may yet be right by chance.
    """
    source, state = reading.source, reading.first_state
    workers = source.num_workers if isinstance(source, DataLoader) else 0
    is_flat = isinstance(state, dict) and not any(isinstance(value, dict | list | tuple) for value in state.values())
    return max(1, workers) * (1 if is_flat or sources.has_seeded_order(source) else _BATCHES_OF_A_PIPELINE)


def _arrives_at(reading: SourcePass, place: AfterBatch, notes: PassNotes) -> bool:
    reading.read_to(place.read)
    # The first batch shows which parts vary from one batch to the next.
    likeness = compare([notes.first_batch, reading.place.last_batch], [notes.first_batch, place.last_batch])
    is_same_way = same_trail(reading.place.trail, place.trail, only_labels=likeness is not Likeness.SAME)
    return likeness in ALIKE and is_same_way and reading.place.read == place.read


def _agree_in_what_is_fixed(ours: list[Sketch], theirs: list[Sketch], again: list[Sketch]) -> bool:
    return compare(ours, theirs, again) in ALIKE and compare(ours, again, again) in ALIKE


def _begins_with(reading: SourcePass, first_batch: Sketch) -> bool:
    return compare([reading.first_batch], [first_batch]) in ALIKE


def _cut_short(reading: SourcePass) -> BatchMoveError:
    return _refusal(f"the source now ends after {reading.place.read} batches, and more than that had been used")


def _refusal(cause: str) -> BatchMoveError:
    return BatchMoveError(
        f"cannot resume this epoch: {cause}, so going on would lose and repeat samples. Build the source as it was. "
        "If it shuffles with a generator that it makes itself, seed that in a set_epoch method. Or call set_epoch "
        "with the next epoch, to leave this one."
    )
