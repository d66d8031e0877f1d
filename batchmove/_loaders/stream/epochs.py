"""`SourceEpochs`: put one rank's steps of an epoch together, from the parts that this package's docstring lists.

Before the first batch, the ranks check that they are at the same place, and find out whether to deal. Each then brings
its source to that place, and takes the kind of `even_steps.Steps` that needs the least talking.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._epochs.in_step import out_of_step
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._loaders import sources
from batchmove._loaders.stream import dealing, distributed_sampler, even_steps
from batchmove._loaders.stream.log import SourceLog
from batchmove._loaders.stream.notes import PassNotes
from batchmove._loaders.stream.one_pass import SourcePass
from batchmove._loaders.stream.reader import SourceReader
from batchmove._loaders.stream.share import SourceShare
from batchmove._loaders.stream.sharing import Sharing, check_can_be_dealt, dealt_earlier


class SourceEpochs:
    def __init__(self, sharing: Sharing) -> None:
        self._sharing, self._tracker = sharing, sharing.tracker
        self._reader, self.log = SourceReader(sharing), SourceLog(sharing.own_seeds)
        self._dealing = dealing.Dealing(self._reader, sharing)
        self._begun: tuple[PassNotes, SourcePass] | None = None  # in order to compare the ranks' sources

    def meet(self) -> Ranks:
        sharing = self._sharing
        gives_each_rank_everything = sharing.shard is None and sources.ignores_ranks(sharing.source)
        ranks = self._tracker.find_ranks(quiet=not (sharing.shard or gives_each_rank_everything))
        if sharing.talks(ranks):
            sharing.compare_settings(ranks)
        elif gives_each_rank_everything and sharing.is_undecided(ranks) and not self.log.were_own_sources:
            raise BatchMoveError(
                f"this {type_name(sharing.source)} knows nothing of the {ranks.world_size} ranks, and they cannot "
                f'compare their data without a process group, or with uneven="allow". {dealing.CHOOSE}'
            )
        if self.log.loaded is not None:
            self._take_up_loaded(self.log.loaded, ranks)
        return ranks

    @contextlib.contextmanager
    def with_agreed_length(self) -> Iterator[None]:
        ranks, before, self._sharing.agreed_length = self._tracker.find_ranks(), self._sharing.agreed_length, None
        if ranks.connected:
            self._sharing.agreed_length = self._agree_on_length(ranks)
        try:
            yield
        finally:
            self._sharing.agreed_length = before

    def _agree_on_length(self, ranks: Ranks) -> int | None:
        lengths = ranks.exchange(sources.exact_length(self._sharing.source))
        if self._sharing.is_undecided(ranks) and (None not in lengths or not self._tracker.equal_steps):
            self._sharing.compare_settings(ranks)
            self._decide(ranks, self._tracker.cursor.epoch)
        if not self._tracker.equal_steps:
            # Lightning refuses a rank with a length of 0, or lets it skip the collectives at the epoch's end.
            return 1 if any(ranks.exchange(length := self._sharing.length())) and length == 0 else None
        if self._sharing.deals(ranks) or not all(lengths):
            return None
        if self._sharing.uneven == "drop" and min(lengths) < max(lengths):
            even_steps.warn_of_early_end(lengths.count(min(lengths)), ranks)
        return int(min(lengths) if self._sharing.uneven == "drop" else max(lengths))

    # Batches.

    def batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        if not self._sharing.talks(ranks):
            return self._steps(self._share(cursor, ranks), cursor, ranks)
        self._compare_places(cursor, ranks)
        if self._sharing.is_undecided(ranks):
            self._decide(ranks, cursor.epoch)
            self.deal_what_all_read_whole(cursor, ranks)
        shares: list[SourceShare] = []
        ranks.together(lambda: shares.append(self._share(cursor, ranks)))
        if self._dealing.is_refuted(shares[0].notes, ranks) and not (cursor.step or cursor.earlier):
            del self._sharing.is_one_source[ranks[:2]]
            shares.pop().reading.abandon()
            self._reader.forget_seeding()
            return self.batches(cursor, ranks)
        if not self._sharing.deals(ranks):
            self._tell_each_other(shares[0], ranks, cursor.step)
        elif self._dealing.check_beginning(shares[0].reading, shares[0].notes, ranks):
            shares[0] = self._share(cursor, ranks)
        return self._steps(shares[0], cursor, ranks)

    def _decide(self, ranks: Ranks, epoch: int) -> None:
        reading = self._dealing.decide(self._sharing.source, ranks, notes := PassNotes(epoch))
        self._begun = None if reading is None else (notes, reading)
        if reading is not None and self._sharing.deals(ranks):
            check_can_be_dealt(reading.source, may_be_a_share=self._sharing.has_own_group(ranks))
            reading.go_on_dealt(self._sharing.seeds(notes), self._sharing.batch_to_keep())

    def _take_begun(self, notes: PassNotes, is_at_start: bool) -> tuple[PassNotes, SourcePass | None]:
        """The pass that was begun to compare the ranks' sources, if this one can go on with it."""
        if self._begun is None or self._begun[0].epoch != notes.epoch or not is_at_start:
            self._abandon_begun()
            return notes, None
        begun, self._begun = self._begun, None
        return begun

    def _abandon_begun(self) -> None:
        begun, self._begun = self._begun, None
        if begun is not None:
            begun[1].abandon()

    def _compare_places(self, cursor: Cursor, ranks: Ranks) -> None:
        places = ranks.exchange(cursor.describe_start())
        for rank, place in enumerate(places):
            if place != places[0]:
                raise out_of_step({0: places[0], rank: place})

    def _share(self, cursor: Cursor, ranks: Ranks) -> SourceShare:
        """Bring the source to the cursor."""
        stand_in, used, is_peek = self._stand_in(cursor, ranks), self._sharing.used(cursor), self._is_peek(cursor)
        rank, stride = ranks[:2] if self._sharing.deals(ranks) else (0, 1)
        notes, reading = self._take_begun(PassNotes(cursor.epoch), is_at_start=not used and stand_in is None)
        notes.stretch = 0 if stand_in is None else len(cursor.earlier)
        latest = self.log.latest
        if used:
            known = cursor.notes or (latest and latest[0])
            if known and (known.epoch, known.stretch) == (notes.epoch, notes.stretch):
                notes = copy.copy(known)
                notes.places = known.places_up_to(used)
            reading = self._reader.resume(notes, used, stand_in, max([stride, *(size for size, _ in cursor.earlier)]))
        elif reading is None:
            reading = self._reader.begin(notes, stand_in)
        if not is_peek:
            self.log.latest, self.log.were_own_sources = (notes, cursor), False
        elif latest and latest[0].epoch == cursor.epoch and sources.has_state(reading.source):
            self._reader.disturbed = latest[0], self._sharing.used(latest[1])
        cursor.notes = notes
        return SourceShare(self._reader, reading, notes, used, rank, stride, stand_in, is_peek)

    def _is_peek(self, cursor: Cursor) -> bool:
        return cursor is not self._tracker.cursor

    def _stand_in(self, cursor: Cursor, ranks: Ranks) -> Any:
        """What to read in place of the source, for the rest of an epoch that began on another world size."""
        if self._sharing.shares_out_anew(cursor, ranks):
            sources.forward_epoch(self._sharing.source, cursor.epoch)
            rest, cursor.own_steps = distributed_sampler.rest_of_epoch(self._sharing.source, cursor, ranks.rank)
            return rest
        if cursor.earlier and (self.log.were_own_sources or self._sharing.has_own_source(ranks)):
            raise BatchMoveError(
                f"cannot resume this epoch: it began on {cursor.earlier[0][0]} rank(s), there are now "
                f"{ranks.world_size}, and only a source that shards itself knows which samples are left. Finish the "
                "epoch on as many ranks as before, or call set_epoch with the next epoch to leave it."
            )
        return None

    def _steps(self, share: SourceShare, cursor: Cursor, ranks: Ranks) -> even_steps.Steps:
        arguments = share, cursor, ranks, self._sharing.uneven == "pad"
        length = sources.exact_length(self._sharing.source) if share.stand_in is None else len(share.stand_in)
        left = None if length is None else length - (0 if share.stand_in is not None else dealt_earlier(cursor))
        if ranks.world_size == 1 or share.stand_in is not None:
            cursor.steps = left
            return even_steps.Steps(*arguments)
        if not self._tracker.equal_steps or not (self._sharing.deals(ranks) or ranks.connected):
            return even_steps.Steps(*arguments)
        if self._sharing.deals(ranks) and left is not None:
            cursor.steps = self._sharing.share_of(left, ranks)
            if self._sharing.uneven == "drop" and left % ranks.world_size:
                even_steps.warn_of_early_end(ranks.world_size - left % ranks.world_size, ranks)
            return even_steps.CountedSteps(*arguments)
        if not ranks.connected:
            return even_steps.ReadSteps(*arguments)
        if self._sharing.deals(ranks):
            return even_steps.AskedSteps(*arguments, talk=lambda _: self._dealing.check_end(share.reading, ranks))
        cursor.steps = self._sharing.length()
        return even_steps.AskedSteps(*arguments, talk=lambda steps: self._tell_each_other(share, ranks, steps))

    def _tell_each_other(self, share: SourceShare, ranks: Ranks, steps: int) -> None:
        self.log.exchange(share.notes, steps, ranks, share.is_peek)

    # After a state was loaded.

    def restart(self, has_other_seed: bool) -> None:
        self._abandon_begun()
        if has_other_seed:
            self._reader.forget_seeding()

    def _take_up_loaded(self, saved: Mapping[str, Any], ranks: Ranks) -> None:
        # Comparing again would make other passes than an unbroken run does, which matters not to a plain DataLoader.
        is_known = saved["world size"] == ranks.world_size and saved["dealt"] is not None
        if (
            is_known
            and self._sharing.is_undecided(ranks)
            and not (self._sharing.talks(ranks) and sources.ignores_ranks(self._sharing.source))
        ):
            self._sharing.is_one_source[ranks[:2]], self._dealing.is_presumed = bool(saved["dealt"]), True
        self.log.take_up(ranks)
        self._reader.disturbed = None
        if self.log.latest is not None:
            self._reader.expect(self.log.latest[0], saved["used"])

    def deal_what_all_read_whole(self, cursor: Cursor, ranks: Ranks) -> None:
        """Under version 1 of the state, each rank may have read all of one source. What is left of it is dealt out."""
        if self.log.were_own_sources and self._sharing.deals(ranks) and not cursor.earlier:
            cursor.earlier = [(1, cursor.step)] if cursor.step else []
            cursor.step = cursor.first_step = 0
            self.log.forget_passes()
