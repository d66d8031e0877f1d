"""`Sharing`: how an `IterableLoader`'s source is shared among the ranks, and what follows from that.

Either all ranks have one source, whose batches are *dealt* out in turn, or each has a source of its own. That decides
the loader's length, how the source is seeded, and which of its batches a step has: of a source that is dealt out among
three ranks, step 2 of rank 1 is batch 7.
"""

import math
from typing import Any

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._epochs import plan
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._epochs.tracker import Tracker
from batchmove._loaders import sources
from batchmove._loaders.base import Loader, inherit
from batchmove._loaders.stream import distributed_sampler
from batchmove._loaders.stream.notes import PassNotes
from batchmove._loaders.stream.seeds import SourceSeeds

SHARDS_ITSELF = "If the source shards itself, pass shard=False."


class Sharing:
    def __init__(self, source: Any, tracker: Tracker, shard: bool | None, uneven: str) -> None:
        self.source, self.tracker, self.shard, self.uneven = source, tracker, shard, uneven
        self.own_seeds = SourceSeeds()
        self.is_one_source: dict[tuple[int, int], bool] = {}
        """What the ranks have found out, by the rank and the world size."""
        self.agreed_length: int | None = None
        self.inner: Loader | None = None
        """The source, if it is one of our loaders."""
        self.had_batches = False

    def talks(self, ranks: Ranks) -> bool:
        return ranks.connected and self.tracker.equal_steps

    # Whether to deal.

    def deals(self, ranks: Ranks) -> bool:
        """Whether we deal the batches out. A source that already gives this rank's share is not sharded again."""
        if ranks.world_size == 1:
            return False
        if self.shard is None:
            return self.is_one_source.get(ranks[:2], False)
        return self.shard and (self.has_own_group(ranks) or sources.own_share(self.source) != ranks[:2])

    def has_own_source(self, ranks: Ranks) -> bool:
        return ranks.world_size > 1 and not self.deals(ranks)

    def has_own_group(self, ranks: Ranks) -> bool:
        """Then it may be dealing one node's share of the data out among that node's ranks."""
        return ranks.group is not None and not self.tracker.placement.is_default

    def is_undecided(self, ranks: Ranks) -> bool:
        return self.shard is None and ranks.world_size > 1 and ranks[:2] not in self.is_one_source

    def compare_settings(self, ranks: Ranks) -> None:
        source = self.source
        mine = (
            sources.exact_length(source),
            self.deals(ranks),
            self.tracker.chosen_seed,
            self.own_seeds.first_seeds(source),
        )
        lengths, deals, seeds, generator_seeds = zip(*ranks.exchange(mine), strict=True)
        if any(deals) or not self.tracker.seed.is_given:
            self.tracker.seed.value = seeds[0]
        if any(deals):
            self.own_seeds.of_generators = generator_seeds[0]
            if len(set(zip(lengths, deals, strict=True))) > 1:
                raise BatchMoveError(
                    f"to be dealt out, the source must be the same on every rank, but the lengths are {list(lengths)}. "
                    + SHARDS_ITSELF
                )

    # For `SourceReader`.

    def seeds(self, notes: PassNotes) -> list[int]:
        """For the global generators in this pass."""
        ranks, stream = self.tracker.find_ranks(), 0
        if self.has_own_source(ranks):
            if notes.seeds_dataloaders_only or sources.has_seeded_order(self.source):
                stream = ranks.rank
            elif not notes.is_seeded_alike:
                return self.own_seeds.for_own_source(self.tracker.chosen_seed, notes.epoch)
        return [plan.derived_seed(self.tracker.chosen_seed, notes.epoch, stream)] * 3

    def prepare(self, source: Any, epoch: int) -> None:
        """Called with the source, or with what the source function returned, before it is iterated."""
        ranks = self.tracker.find_ranks()
        self.inner = source if isinstance(source, Loader) else None
        if deals := self.deals(ranks):
            check_can_be_dealt(source, may_be_a_share=self.has_own_group(ranks))
        if self.inner is not None:
            inherit(self.inner, {"seed": self.tracker.chosen_seed})
        self.own_seeds.reseed(source, epoch, self.tracker.chosen_seed if deals else None)

    def batch_to_keep(self) -> int | None:
        """The number of a batch that may be needed as a filler, if the source should not be read again for it.

        That would put its count of passes ahead of the other ranks'.
        """
        ranks = self.tracker.find_ranks()
        may_need_one = self.uneven == "pad" and self.deals(ranks) and ranks.rank > 0
        return ranks.rank if may_need_one and sources.may_count_passes(self.source) else None

    # Lengths.

    def length(self) -> int | None:
        ranks = self.tracker.find_ranks()
        if self.agreed_length is not None or not sources.is_iterable(self.source):
            return self.agreed_length
        if self.deals(ranks):
            length = sources.exact_length(self.source)
            return None if length is None else self.share_of(length, ranks)
        is_known = not self.talks(ranks) or sources.is_as_long_on_every_rank(self.source)
        return sources.length_of(self.source) if is_known else None

    def share_of(self, batches: int, ranks: Ranks) -> int:
        if self.uneven == "allow":
            return len(range(ranks.rank, batches, ranks.world_size))
        return batches // ranks.world_size if self.uneven == "drop" else math.ceil(batches / ranks.world_size)

    def steps_left(self, cursor: Cursor) -> int | None:
        ranks, length = self.tracker.find_ranks(), self.length()
        cursor = cursor.begun(ranks.world_size)
        if length is None or cursor.finished:
            return None if length is None else 0
        if self.shares_out_anew(cursor, ranks):
            length = len(distributed_sampler.rest_of_epoch(self.source, cursor, ranks.rank)[0])
        elif not self.has_own_source(ranks):
            length = self.share_of(len(self.source) - dealt_earlier(cursor), ranks)
        return max(0, length - cursor.step)

    def shares_out_anew(self, cursor: Cursor, ranks: Ranks) -> bool:
        if not cursor.earlier or self.deals(ranks):
            return False
        return distributed_sampler.settings_of(self.source) is not None

    def used(self, cursor: Cursor) -> int:
        """How many of the source's batches lie before the cursor."""
        ranks = self.tracker.find_ranks()
        if self.has_own_source(ranks) or self.shares_out_anew(cursor, ranks):
            return cursor.step
        return dealt_earlier(cursor) + cursor.step * cursor.world_size

    def index_before(self, cursor: Cursor) -> int:
        """The number, in the source, of the last batch before the cursor. It means nothing for a filler."""
        ranks = self.tracker.find_ranks()
        return self.used(cursor.at(cursor.step - 1)) + (ranks.rank if self.deals(ranks) else 0)


def dealt_earlier(cursor: Cursor) -> int:
    """How many of the source's batches were used in this epoch at other world sizes."""
    return sum(size * steps for size, steps in cursor.earlier)


def check_can_be_dealt(source: Any, may_be_a_share: bool) -> None:
    share = sources.own_share(source)
    if share is not None and share[1] > 1 and not may_be_a_share:
        raise BatchMoveError(
            f"this {type_name(source)} already gives only the share of rank {share[0]} of {share[1]}, so dealing it "
            "out would drop most of that. Pass shard=False."
        )
    if sources.is_unordered(source):
        raise BatchMoveError(
            "with in_order=False, each rank's DataLoader gives its batches in another order, so dealing them out would "
            "lose and repeat samples. Leave in_order out; or, if each rank has data of its own, pass shard=False."
        )
