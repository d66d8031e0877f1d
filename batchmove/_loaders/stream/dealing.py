"""Find out whether the ranks have one and the same source, which must be dealt out, or each a source of its own.

Nothing in a generator function says which it is, so the ranks compare the batches that they get. One batch that differs
shows that the sources do. Equal first batches, such as a header, prove little, so then the ranks read further.
"""

import itertools
from typing import Any

from torch.utils.data import Subset

from batchmove._core.errors import BatchMoveError
from batchmove._epochs.ranks import Ranks
from batchmove._loaders import dataset_identity as identity
from batchmove._loaders import sources
from batchmove._loaders.stream.batch_sketch import ALIKE, Likeness, Sketch, agree_on_samples, compare, share_a_part
from batchmove._loaders.stream.notes import PassNotes
from batchmove._loaders.stream.one_pass import SourcePass
from batchmove._loaders.stream.reader import SourceReader
from batchmove._loaders.stream.sharing import SHARDS_ITSELF, Sharing

BATCHES_COMPARED, _ROWS_COMPARED = 16, 1 << 16
CHOOSE = "Pass shard=True if every rank has the same source, or shard=False if each has its own."


class Dealing:
    """What the ranks have found out about their sources. All of them must call each method that takes `ranks`."""

    def __init__(self, reader: SourceReader, sharing: Sharing) -> None:
        self._reader, self._seeds, self._is_one_source = reader, sharing.own_seeds, sharing.is_one_source
        self.is_presumed = False
        """Whether we go by what a loaded state said, and have not compared the batches."""
        self._is_augmented = False  # then batches differ between the ranks, although the source does not

    def decide(self, source: Any, ranks: Ranks, notes: PassNotes) -> SourcePass | None:
        """Returns the pass that was begun, if the epoch can go on with it. Not every source can be read twice."""
        place = ranks[:2]
        facts = ranks.exchange((sources.exact_length(source), sources.own_share(source) == place))
        if len({length for length, _ in facts}) > 1 or all(is_share for _, is_share in facts):
            self._is_one_source[place] = False
            return None
        begun: list[SourcePass] = []
        # A function is seeded as the program is. Its ranks may be meant to draw samples of their own.
        notes.is_seeded_alike = sources.is_iterable(source) and not sources.has_seeded_order(source)

        def begin() -> tuple[Sketch | None, bool]:
            begun.append(reading := self._reader.begin(notes))
            return None if reading.is_empty else reading.first_batch, sources.ignores_ranks(reading.source)

        first_batches, ignore_ranks = zip(*ranks.together(begin), strict=True)
        if all(sketch == [] for sketch in first_batches):
            raise BatchMoveError(f"cannot compare the ranks' batches: they hold no tensor, array or text. {CHOOSE}")
        if not all(ignore_ranks):
            is_one = self._judge_by_reading_on(begun[0], list(filter(None, first_batches)), ranks)
            is_seeded_as_dealt = all(ranks.exchange(notes.is_seeded_alike or not begun[0].has_drawn_random_numbers()))
            if is_one is False or (is_one and is_seeded_as_dealt):
                self._is_one_source[place] = is_one
                return begun.pop()
        has_workers, dataset = bool(getattr(begun[0].source, "num_workers", 0)), sources.dataset_of(begun[0].source)
        begun.pop().abandon()
        self._compare_further(source, ranks, notes.epoch, has_workers)
        if all(ignore_ranks) and not self._is_one_source[place]:
            _refuse_if_rows_overlap(dataset, ranks)
        return None

    def _judge_by_reading_on(self, reading: SourcePass, first_batches: list[Sketch], ranks: Ranks) -> bool | None:
        """Whether the source is the same on all ranks. `None` if it has the same samples, but parts of them differ."""
        if not _any_begin_alike(first_batches):
            return False
        first, *others = everyones = ranks.together(lambda: reading.look_ahead(BATCHES_COMPARED))
        if all(other == first for other in others):
            return True
        _refuse_if_some_are_the_same(everyones)
        return None if all(agree_on_samples(first, other) for other in others) else False

    def _compare_further(self, source: Any, ranks: Ranks, epoch: int, has_workers: bool) -> None:
        """Read the source as if it were dealt out, and so seeded alike on all ranks. Then keep to that, or go back."""
        own_seeds = self._seeds.first_seeds(source)
        self._is_one_source[ranks[:2]], self._seeds.of_generators = True, ranks.exchange(own_seeds)[0]
        self._reader.forget_seeding()
        try:
            likeness = self._likeness(ranks, epoch, has_workers)
        finally:
            del self._is_one_source[ranks[:2]]
        if likeness is Likeness.UNKNOWN:
            raise BatchMoveError(
                "cannot tell whether the ranks have the same source: parts of its batches differ between them, as "
                f"they would with random augmentation too. {CHOOSE}"
            )
        self._is_one_source[ranks[:2]], self._is_augmented = likeness in ALIKE, likeness is Likeness.AUGMENTED
        if likeness is Likeness.DIFFERENT:
            self._seeds.of_generators = own_seeds
            self._reader.forget_seeding()

    def _likeness(self, ranks: Ranks, epoch: int, has_workers: bool) -> Likeness:
        """`has_workers` matters, since those may be seeded by rank in ways that we cannot see."""

        def read() -> list[Sketch]:
            reading = self._reader.begin(PassNotes(epoch))
            sketches = reading.look_ahead(BATCHES_COMPARED)
            reading.abandon()
            return sketches

        first, *others = everyones = ranks.together(read)
        found = {compare(first, other) for other in others}
        if found == {Likeness.SAME}:
            return Likeness.SAME
        _refuse_if_some_are_the_same(everyones)
        again = ranks.together(read)[0]
        given_again = {compare(first, other, again) for other in others}
        if given_again <= set(ALIKE):
            return Likeness.AUGMENTED
        is_doubtful = Likeness.UNKNOWN in given_again or (has_workers and Likeness.AUGMENTED in found)
        return Likeness.UNKNOWN if is_doubtful else Likeness.DIFFERENT

    def is_refuted(self, notes: PassNotes, ranks: Ranks) -> bool:
        """Whether the first batches contradict what a state said. After an epoch, a fit may go on with other data."""
        if not self.is_presumed:
            return False
        self.is_presumed = False
        first, *others = ranks.exchange(notes.first_batch)
        if self._is_one_source[ranks[:2]]:
            return not all(first == other or share_a_part(first, other) for other in others)
        return first in others

    def check_beginning(self, reading: SourcePass, notes: PassNotes, ranks: Ranks) -> bool:
        """Refuse to deal a source that differs between the ranks. Returns whether it had to be read again for that."""
        first, *others = ranks.exchange(notes.first_batch)
        if self._is_augmented or all(compare([first], [other]) in ALIKE for other in others):
            return False
        likeness = self._likeness(ranks, notes.epoch, has_workers=False)
        is_trusted = likeness is Likeness.UNKNOWN and sources.has_seeded_order(reading.source)
        if not (likeness in ALIKE or is_trusted):
            raise BatchMoveError(
                "to be dealt out, the source must be the same on every rank, but its first batch differs between them. "
                f"{SHARDS_ITSELF} If it shuffles, give it a set_epoch method that seeds the shuffle."
            )
        self._is_augmented = True
        return True

    def check_end(self, reading: SourcePass, ranks: Ranks) -> None:
        """Sources that began alike may yet differ. The ranks that have read to the end can tell."""
        places = ranks.exchange((reading.has_ended, reading.place.read, reading.place.trail))
        totals = {read for has_ended, read, _ in places if has_ended}
        trails = {trail.partition(" ")[0] for has_ended, _, trail in places if has_ended and trail}
        if (len(trails) > 1 and not self._is_augmented) or any(
            read > total for _, read, _ in places for total in totals
        ):
            raise BatchMoveError(
                "the ranks' sources began with the same batches and were dealt out, but later ones differ, so this "
                "epoch has lost batches. If each rank has a source of its own, pass shard=False."
            )


def _any_begin_alike(first_batches: list[Sketch]) -> bool:
    if len(set(map(tuple, first_batches))) < len(first_batches):
        return True
    return any(share_a_part(first_batches[0], other) for other in first_batches[1:])


def _refuse_if_rows_overlap(dataset: Any, ranks: Ranks) -> None:
    """Subsets that differ between the ranks are either shares of one dataset, or an unseeded split made on each."""
    is_subset = isinstance(dataset, Subset)
    rows = {int(row) for row in itertools.islice(dataset.indices, _ROWS_COMPARED)} if is_subset else set()
    whole = [len(dataset.dataset), identity.some_samples(dataset.dataset)] if is_subset else None
    (first_whole, first), *others = ranks.exchange((whole, rows))
    if any(whole == first_whole and rows != first and rows & first for whole, rows in others):
        raise BatchMoveError(
            "the ranks have different Subsets of one dataset, with some rows in common, as an unseeded random_split "
            "gives. Each would train on rows that another holds out. Seed the split; or, if the datasets are each "
            "rank's own, pass shard=False."
        )


def _refuse_if_some_are_the_same(everyones: list[list[Sketch]]) -> None:
    by_batches = sorted(range(len(everyones)), key=everyones.__getitem__)
    for one, other in itertools.pairwise(by_batches):
        if any(everyones[one]) and everyones[one] == everyones[other]:
            raise BatchMoveError(
                f"ranks {one} and {other} get the same batches from their sources, and other ranks get others. To deal "
                "each source out among its ranks, pass their process_group. If they are meant to get the same, as "
                "with tensor parallelism, pass shard=False."
            )
