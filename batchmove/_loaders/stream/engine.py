"""What is behind an `IterableLoader`: its length, each epoch's steps on this rank, and its state."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from batchmove._core.errors import BatchMoveError, require_int
from batchmove._core.paths import type_name
from batchmove._epochs import plan
from batchmove._epochs.in_step import out_of_step
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._loaders import sources
from batchmove._loaders.base import loader_engine
from batchmove._loaders.engine import LoaderEngine
from batchmove._loaders.stream import dealing, distributed_sampler, even_steps
from batchmove._loaders.stream.log import SourceLog
from batchmove._loaders.stream.notes import PassNotes
from batchmove._loaders.stream.one_pass import SourcePass
from batchmove._loaders.stream.reader import SourceReader
from batchmove._loaders.stream.seeds import SourceSeeds
from batchmove._loaders.stream.share import SourceShare
from batchmove._pickles import migrations


@dataclasses.dataclass(eq=False, repr=False)
class IterableEngine(LoaderEngine):
    FORMAT = "IterableLoader"

    shard: bool | None
    uneven: str
    had_batches: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._seeds = SourceSeeds()
        self._agreed_length: int | None = None
        self._inner: LoaderEngine | None = None  # of the source, if that is one of our loaders
        self.replace_source(self.source)

    def replace_source(self, source: Any) -> None:
        self.source, self._reader, self._log = source, SourceReader(self), SourceLog(self._seeds)
        self._dealing = dealing.Dealing(self._reader, self._seeds)
        self._begun: tuple[PassNotes, SourcePass] | None = None  # in order to compare the ranks' sources

    @property
    def equal_steps(self) -> bool:
        return self.uneven != "allow"

    def _talks(self, ranks: Ranks) -> bool:
        return ranks.connected and self.equal_steps

    # Whether to deal.

    def _deals(self, ranks: Ranks) -> bool:
        """Whether we deal the batches out. A source that already gives this rank's share is not sharded again."""
        if ranks.world_size == 1:
            return False
        if self.shard is None:
            return self._dealing.is_one_source.get(ranks[:2], False)
        return self.shard and (self._has_own_group(ranks) or sources.own_share(self.source) != ranks[:2])

    def _has_own_source(self, ranks: Ranks) -> bool:
        return ranks.world_size > 1 and not self._deals(ranks)

    def _has_own_group(self, ranks: Ranks) -> bool:
        """Then it may be dealing one node's share of the data out among that node's ranks."""
        return ranks.group is not None and not self.placement.is_default

    def _is_undecided(self, ranks: Ranks) -> bool:
        return self.shard is None and ranks.world_size > 1 and ranks[:2] not in self._dealing.is_one_source

    def meet(self) -> Ranks:
        must_be_shared = self.shard or (self.shard is None and sources.ignores_ranks(self.source))
        ranks = self.find_ranks(quiet=not must_be_shared)
        if self._talks(ranks):
            self._compare_settings(ranks)
        elif self._is_undecided(ranks) and sources.ignores_ranks(self.source) and not self._log.were_own_sources:
            raise BatchMoveError(
                f"this {type_name(self.source)} knows nothing of the {ranks.world_size} ranks, and they cannot compare "
                f'their data without a process group, or with uneven="allow". {dealing.CHOOSE}'
            )
        if self._log.loaded is not None:
            self._take_up_loaded(self._log.loaded, ranks)
        return ranks

    def _compare_settings(self, ranks: Ranks) -> None:
        source = self.source
        mine = sources.exact_length(source), self._deals(ranks), self.chosen_seed, self._seeds.first_seeds(source)
        lengths, deals, seeds, generator_seeds = zip(*ranks.exchange(mine), strict=True)
        if any(deals) or not self.seed_is_given:
            self.seed = seeds[0]
        if any(deals):
            self._seeds.of_generators = generator_seeds[0]
            if len(set(zip(lengths, deals, strict=True))) > 1:
                raise BatchMoveError(
                    f"to be dealt out, the source must be the same on every rank, but the lengths are {list(lengths)}. "
                    + dealing.SHARDS_ITSELF
                )

    # For `SourceReader`.

    def seeds(self, notes: PassNotes) -> list[int]:
        ranks, stream = self.find_ranks(), 0
        if self._has_own_source(ranks):
            if notes.seeds_dataloaders_only or sources.has_seeded_order(self.source):
                stream = ranks.rank
            elif not notes.is_seeded_alike:
                return self._seeds.for_own_source(self.chosen_seed, notes.epoch)
        return [plan.derived_seed(self.chosen_seed, notes.epoch, stream)] * 3

    def prepare(self, source: Any, epoch: int) -> None:
        ranks, self._inner = self.find_ranks(), loader_engine(source)
        if deals := self._deals(ranks):
            dealing.check_can_be_dealt(source, may_be_a_share=self._has_own_group(ranks))
        if self._inner is not None:
            self._inner.inherit({"seed": self.chosen_seed})
        self._seeds.reseed(source, epoch, self.chosen_seed if deals else None)

    def batch_to_keep(self) -> int | None:
        """Reading a source again for a filler would put its count of passes ahead of the other ranks'."""
        ranks = self.find_ranks()
        may_need_one = self.uneven == "pad" and self._deals(ranks) and ranks.rank > 0
        return ranks.rank if may_need_one and sources.may_count_passes(self.source) else None

    # Lengths.

    def length(self) -> int | None:
        ranks = self.find_ranks()
        if self._agreed_length is not None or not sources.is_iterable(self.source):
            return self._agreed_length
        if self._deals(ranks):
            length = sources.exact_length(self.source)
            return None if length is None else self._share_of(length, ranks)
        is_known = not self._talks(ranks) or sources.is_as_long_on_every_rank(self.source)
        return sources.length_of(self.source) if is_known else None

    def _share_of(self, batches: int, ranks: Ranks) -> int:
        if self.uneven == "allow":
            return len(range(ranks.rank, batches, ranks.world_size))
        return batches // ranks.world_size if self.uneven == "drop" else math.ceil(batches / ranks.world_size)

    @contextlib.contextmanager
    def with_agreed_length(self) -> Iterator[None]:
        """Ask all ranks for their lengths, which `len()` may not do, and give a trainer one that suits them all."""
        ranks, before, self._agreed_length = self.find_ranks(), self._agreed_length, None
        if ranks.connected:
            self._agreed_length = self._agree_on_length(ranks)
        try:
            yield
        finally:
            self._agreed_length = before

    def _agree_on_length(self, ranks: Ranks) -> int | None:
        lengths = ranks.exchange(sources.exact_length(self.source))
        if self._is_undecided(ranks) and (None not in lengths or not self.equal_steps):
            self._compare_settings(ranks)
            self._decide(ranks, self.epochs.position.cursor.epoch)
        if not self.equal_steps:
            # Lightning refuses a rank with a length of 0, or lets it skip the collectives at the epoch's end.
            return 1 if any(ranks.exchange(length := self.length())) and length == 0 else None
        if self._deals(ranks) or not all(lengths):
            return None
        if self.uneven == "drop" and min(lengths) < max(lengths):
            even_steps.warn_of_early_end(lengths.count(min(lengths)), ranks)
        return int(min(lengths) if self.uneven == "drop" else max(lengths))

    def steps_left(self, cursor: Cursor) -> int | None:
        ranks, length = self.find_ranks(), self.length()
        cursor = cursor.begun(ranks.world_size)
        if length is None or cursor.finished:
            return None if length is None else 0
        if self._shares_out_anew(cursor, ranks):
            length = len(distributed_sampler.rest_of_epoch(self.source, cursor, ranks.rank)[0])
        elif not self._has_own_source(ranks):
            length = self._share_of(len(self.source) - _dealt_earlier(cursor), ranks)
        return max(0, length - cursor.step)

    def _shares_out_anew(self, cursor: Cursor, ranks: Ranks) -> bool:
        if not cursor.earlier or self._deals(ranks):
            return False
        return distributed_sampler.settings_of(self.source) is not None

    def _used(self, cursor: Cursor) -> int:
        """How many of the source's batches lie before the cursor."""
        ranks = self.find_ranks()
        if self._has_own_source(ranks) or self._shares_out_anew(cursor, ranks):
            return cursor.step
        return _dealt_earlier(cursor) + cursor.step * cursor.world_size

    # Batches.

    def batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        if not self._talks(ranks):
            return self._steps(self._share(cursor, ranks), cursor, ranks)
        self._compare_places(cursor, ranks)
        if self._is_undecided(ranks):
            self._decide(ranks, cursor.epoch)
            self._deal_what_all_read_whole(cursor, ranks)
        shares: list[SourceShare] = []
        ranks.together(lambda: shares.append(self._share(cursor, ranks)))
        if self._dealing.is_refuted(shares[0].notes, ranks) and not (cursor.step or cursor.earlier):
            del self._dealing.is_one_source[ranks[:2]]
            shares.pop().reading.abandon()
            self._reader.forget_seeding()
            return self.batches(cursor, ranks)
        if not self._deals(ranks):
            self._tell_each_other(shares[0], ranks, cursor.step)
        elif self._dealing.check_beginning(shares[0].reading, shares[0].notes, ranks):
            shares[0] = self._share(cursor, ranks)
        return self._steps(shares[0], cursor, ranks)

    def _decide(self, ranks: Ranks, epoch: int) -> None:
        reading = self._dealing.decide(self.source, ranks, notes := PassNotes(epoch))
        self._begun = None if reading is None else (notes, reading)
        if reading is not None and self._deals(ranks):
            dealing.check_can_be_dealt(reading.source, may_be_a_share=self._has_own_group(ranks))
            reading.go_on_dealt(self.seeds(notes), self.batch_to_keep())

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
        stand_in, used, is_peek = self._stand_in(cursor, ranks), self._used(cursor), self._is_peek(cursor)
        rank, stride = ranks[:2] if self._deals(ranks) else (0, 1)
        notes, reading = self._take_begun(PassNotes(cursor.epoch), is_at_start=not used and stand_in is None)
        notes.stretch = 0 if stand_in is None else len(cursor.earlier)
        latest = self._log.latest
        if used:
            known = cursor.notes or (latest and latest[0])
            if known and (known.epoch, known.stretch) == (notes.epoch, notes.stretch):
                notes = copy.copy(known)
                notes.places = known.places_up_to(used)
            reading = self._reader.resume(notes, used, stand_in, max([stride, *(size for size, _ in cursor.earlier)]))
        elif reading is None:
            reading = self._reader.begin(notes, stand_in)
        if not is_peek:
            self._log.latest, self._log.were_own_sources = (notes, cursor), False
        elif latest and latest[0].epoch == cursor.epoch and sources.has_state(reading.source):
            self._reader.disturbed = latest[0], self._used(latest[1])
        cursor.notes = notes
        return SourceShare(self._reader, reading, notes, used, rank, stride, stand_in, is_peek)

    def _is_peek(self, cursor: Cursor) -> bool:
        return cursor is not self.epochs.position.cursor

    def _stand_in(self, cursor: Cursor, ranks: Ranks) -> Any:
        """What to read in place of the source, for the rest of an epoch that began on another world size."""
        if self._shares_out_anew(cursor, ranks):
            sources.forward_epoch(self.source, cursor.epoch)
            rest, cursor.own_steps = distributed_sampler.rest_of_epoch(self.source, cursor, ranks.rank)
            return rest
        if cursor.earlier and (self._log.were_own_sources or self._has_own_source(ranks)):
            raise BatchMoveError(
                f"cannot resume this epoch: it began on {cursor.earlier[0][0]} rank(s), there are now "
                f"{ranks.world_size}, and only a source that shards itself knows which samples are left. Finish the "
                "epoch on as many ranks as before, or call set_epoch with the next epoch to leave it."
            )
        return None

    def _steps(self, share: SourceShare, cursor: Cursor, ranks: Ranks) -> even_steps.Steps:
        arguments = share, cursor, ranks, self.uneven == "pad"
        length = sources.exact_length(self.source) if share.stand_in is None else len(share.stand_in)
        left = None if length is None else length - (0 if share.stand_in is not None else _dealt_earlier(cursor))
        if ranks.world_size == 1 or share.stand_in is not None:
            cursor.steps = left
            return even_steps.Steps(*arguments)
        if not self.equal_steps or not (self._deals(ranks) or ranks.connected):
            return even_steps.Steps(*arguments)
        if self._deals(ranks) and left is not None:
            cursor.steps = self._share_of(left, ranks)
            if self.uneven == "drop" and left % ranks.world_size:
                even_steps.warn_of_early_end(ranks.world_size - left % ranks.world_size, ranks)
            return even_steps.CountedSteps(*arguments)
        if not ranks.connected:
            return even_steps.ReadSteps(*arguments)
        if self._deals(ranks):
            return even_steps.AskedSteps(*arguments, talk=lambda _: self._dealing.check_end(share.reading, ranks))
        cursor.steps = self.length()
        return even_steps.AskedSteps(*arguments, talk=lambda steps: self._tell_each_other(share, ranks, steps))

    def _tell_each_other(self, share: SourceShare, ranks: Ranks, steps: int) -> None:
        self._log.exchange(share.notes, steps, ranks, share.is_peek)

    def go_on(self, batches: Iterator[Any], cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        assert isinstance(batches, even_steps.Steps)
        batches.go_on()
        return batches

    def is_filler(self, batch_idx: int) -> bool:
        inners = None if self._inner is None else self._inner.epochs.position.cursor.own_steps
        return super().is_filler(batch_idx) or (inners is not None and self.source_index(batch_idx) >= inners)

    def source_index(self, batch_idx: int) -> int:
        """The number, in the source, of the batch of the trainer's step. It means nothing for a filler."""
        return self._index_before(self.epochs.in_hand(batch_idx, 0))

    def _index_before(self, cursor: Cursor) -> int:
        ranks = self.find_ranks()
        return self._used(cursor.at(cursor.step - 1)) + (ranks.rank if self._deals(ranks) else 0)

    def describe(self, cursor: Cursor) -> str:
        return f"batch {self._index_before(cursor)} of the source in epoch {cursor.epoch}"

    # State.

    def identity(self, cursor: Cursor) -> dict[str, Any]:
        return {"seed": self.chosen_seed, "source": self._source_state(cursor)} | self._measures()

    def _measures(self) -> dict[str, Any]:
        is_a_share = self._has_own_source(self.find_ranks()) or sources.own_share(self.source) is not None
        length = None if is_a_share else sources.exact_length(self.source)
        return {"length": length, "sampler": distributed_sampler.settings_of(self.source)}

    def _source_state(self, cursor: Cursor) -> dict[str, Any]:
        ranks, notes, used = self.find_ranks(), cursor.notes, self._used(cursor)
        if notes is None and self._log.latest is not None and self._log.latest[0].epoch <= cursor.epoch:
            notes, latest = self._log.latest  # this epoch has yet to begin
            used = used if notes.epoch == cursor.epoch else self._used(latest)
        is_dealt = None if ranks.world_size == 1 or self._is_undecided(ranks) else self._deals(ranks)
        return self._log.saved(notes, used, ranks, is_dealt)

    def adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        state, ranks = migrations.iterable_state(state), self.find_ranks()
        seed = require_int("seed", state["seed"], -(2**63))
        if not cursor.finished and (cursor.step or cursor.earlier):
            self._check_fits(state, cursor, ranks)
        self._log.load(state["source"])
        self._abandon_begun()  # it was begun under another seed
        if seed != self.seed:
            self._reader.forget_seeding()
        self.seed = seed
        if state["source"]["dealt"] is None:
            self._deal_what_all_read_whole(cursor, ranks)

    def _check_fits(self, state: Mapping[str, Any], cursor: Cursor, ranks: Ranks) -> None:
        ours, is_one_source = self._measures(), len(state["source"]["ranks"]) == 1
        pairs = {"length": (state["length"], ours["length"])}
        pairs["the rows, batch size, shuffle and seed"] = state["sampler"], ours["sampler"]
        if cursor.world_size == ranks.world_size > 1 and self.shard is not None:
            pairs["shard"] = is_one_source, self._deals(ranks)
        for name, (theirs, mine) in pairs.items():
            if theirs != mine and None not in (theirs, mine):
                raise BatchMoveError(
                    f"cannot load this state: it is from a source with {name} {theirs}, and this one has {mine}. "
                    "Build the loader as it was, or load only the model's weights."
                )
        before_last_step = _dealt_earlier(cursor) + (cursor.step - 1) * cursor.world_size
        if is_one_source and state["length"] is not None and before_last_step >= state["length"]:
            raise ValueError(f"it is past the end of a source of {state['length']} batches")

    def _take_up_loaded(self, saved: Mapping[str, Any], ranks: Ranks) -> None:
        # Comparing again would make other passes than an unbroken run does, which matters not to a plain DataLoader.
        is_known = saved["world size"] == ranks.world_size and saved["dealt"] is not None
        if is_known and self._is_undecided(ranks) and not (self._talks(ranks) and sources.ignores_ranks(self.source)):
            self._dealing.is_one_source[ranks[:2]], self._dealing.is_presumed = bool(saved["dealt"]), True
        self._log.take_up(ranks)
        self._reader.disturbed = None
        if self._log.latest is not None:
            self._reader.expect(self._log.latest[0], saved["used"])

    def _deal_what_all_read_whole(self, cursor: Cursor, ranks: Ranks) -> None:
        """Under version 1 of the state, each rank may have read all of one source. What is left of it is dealt out."""
        if self._log.were_own_sources and self._deals(ranks) and not cursor.earlier:
            cursor.earlier = [(1, cursor.step)] if cursor.step else []
            cursor.step = cursor.first_step = 0
            self._log.forget_passes()

    def inherit(self, state: Mapping[str, Any]) -> None:
        super().inherit(state)
        if state.get("format") == self.FORMAT:
            self._log.inherit(migrations.iterable_state(state)["source"], self.find_ranks())

    def saved_progress(self) -> dict[str, Any]:
        if self._log.loaded is None and self._log.latest is None:
            return super().saved_progress()
        return super().saved_progress() | {"source": self._source_state(self.epochs.used())}

    def restore_progress(self, saved: Mapping[str, Any]) -> None:
        super().restore_progress(saved)
        self._seeds.of_generators = list(saved.get("generator seeds", ()))
        if "source" in saved:
            self._log.load(saved["source"])


def _dealt_earlier(cursor: Cursor) -> int:
    """How many of the source's batches were used in this epoch at other world sizes."""
    return sum(size * steps for size, steps in cursor.earlier)
