"""What is behind an `IterableLoader`: which of the source's batches this rank gets, and the checks on the source."""

import contextlib
import dataclasses
import itertools
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from batchmove._core.errors import BatchMoveError, require_int, warn
from batchmove._core.paths import type_name
from batchmove._loaders import batch_sketch, even_steps, plan, source_generators, sources
from batchmove._loaders.batch_sketch import Likeness
from batchmove._loaders.engine import LoaderEngine
from batchmove._loaders.positions import Cursor
from batchmove._loaders.ranks import Ranks
from batchmove._loaders.source_reader import SourceReader
from batchmove._loaders.source_state import PassNotes

_SHARDS_ITSELF = "If the source shards itself, pass shard=False."


@dataclasses.dataclass(eq=False, repr=False)
class IterableEngine(LoaderEngine):
    FORMAT = "IterableLoader"

    shard: bool
    uneven: str
    seed: int
    had_batches: bool = False
    generator_seeds: list[int] = dataclasses.field(default_factory=list)
    """For each of the source's own random generators, the seed that it had when we first saw it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.latest_reader: weakref.ref[SourceReader] | None = None
        self._agreed_length: int | None = None

    @property
    def equal_steps(self) -> bool:
        return self.uneven != "allow"

    def _deals(self, ranks: Ranks) -> bool:
        """Whether we deal the batches out. A source that already gives this rank's share is not sharded again."""
        is_sharded = sources.own_share(self.source) == (ranks.rank, ranks.world_size)
        return bool(self.shard) and (self._has_own_group(ranks) or not is_sharded)

    def _has_own_group(self, ranks: Ranks) -> bool:
        """Then it may be dealing one node's share of the data out among that node's ranks."""
        return ranks.group is not None and not self.placement.is_default

    # Lengths.

    def _source_length(self) -> int | None:
        return sources.length_of(self.source) if sources.is_iterable(self.source) else None

    def length(self) -> int | None:
        ranks, length = self.find_ranks(), self._source_length()
        if self._agreed_length is not None or length is None:
            return self._agreed_length
        if self._deals(ranks):
            return self._share_of(length, ranks)
        is_known = not (ranks.connected and self.equal_steps) or sources.is_as_long_on_every_rank(self.source)
        return length if is_known else None

    def _share_of(self, batches: int, ranks: Ranks) -> int:
        if self.uneven == "allow":
            return len(range(ranks.rank, batches, ranks.world_size))
        return batches // ranks.world_size if self.uneven == "drop" else math.ceil(batches / ranks.world_size)

    @contextlib.contextmanager
    def with_agreed_length(self) -> Iterator[None]:
        """Ask all ranks for their lengths, which `len()` may not do, and give a trainer one that suits them all."""
        ranks, before, self._agreed_length = self.find_ranks(), self._agreed_length, None
        if ranks.connected and not self.equal_steps:
            # Lightning refuses a rank with a length of 0, or lets it skip the collectives at the epoch's end.
            if any(ranks.exchange(length := self.length())) and length == 0:
                self._agreed_length = 1
        elif ranks.connected and not self._deals(ranks):
            lengths = ranks.exchange(self._source_length() if sources.has_exact_length(self.source) else None)
            if all(lengths):
                self._agreed_length = min(lengths) if self.uneven == "drop" else max(lengths)
                if self._agreed_length < max(lengths):
                    even_steps.warn_of_early_end(lengths.count(min(lengths)), ranks)
        try:
            yield
        finally:
            self._agreed_length = before

    def steps_left(self, cursor: Cursor) -> int | None:
        ranks, length = self.find_ranks(), self.length()
        cursor = cursor.begun(ranks.world_size)
        if length is None or cursor.finished:
            return None if length is None else 0
        if self._deals(ranks):
            length = self._share_of(len(self.source) - _dealt_earlier(cursor), ranks)
        return max(0, length - cursor.step)

    def _used(self, cursor: Cursor) -> int:
        """How many of the source's batches lie before the cursor."""
        if self._deals(self.find_ranks()):
            return _dealt_earlier(cursor) + cursor.step * cursor.world_size
        return cursor.step

    # Checks on the source.

    def meet(self) -> Ranks:
        ranks = self.find_ranks(quiet=not self.shard)
        is_shared = ranks.connected or (ranks.world_size > 1 and self.placement.is_default)  # the latter under XLA
        if is_shared and not self.shard and sources.ignores_ranks(self.source):
            warn(
                f"this IterableLoader wraps a {type_name(self.source)} that knows nothing of the ranks, so every rank "
                "gets all the data. Pass shard=True; or, if each rank has its own data, return it from a function."
            )
        if ranks.connected and self.shard and self.equal_steps:
            own_seeds = list(map(source_generators.seed_of, source_generators.generators_of(self.source)))
            mine = self._source_length(), self._deals(ranks), self.seed, self.generator_seeds or own_seeds
            lengths, deals, seeds, generator_seeds = zip(*ranks.exchange(mine), strict=True)
            if any(deals):
                self.seed, self.generator_seeds = seeds[0], generator_seeds[0]
            if any(deals) and len(set(zip(lengths, deals, strict=True))) > 1:
                raise BatchMoveError(
                    f"shard=True needs the same source on every rank, but the lengths are {list(lengths)}. "
                    + _SHARDS_ITSELF
                )
        return ranks

    def prepare(self, source: Any, epoch: int) -> None:
        ranks = self.find_ranks()
        is_dealt = self._deals(ranks) and ranks.world_size > 1
        if is_dealt:
            _check_can_be_dealt(source, may_be_a_share=self._has_own_group(ranks))
        generators = source_generators.generators_of(source)
        if len(generators) != len(self.generator_seeds):
            # Ranks that have not compared their seeds can agree only on numbers that they all know.
            own = map(source_generators.seed_of, generators)
            common = range(self._common_seed, self._common_seed + len(generators))
            self.generator_seeds = list(common if is_dealt else own)
        source_generators.reseed(generators, self.generator_seeds, epoch)

    @property
    def _common_seed(self) -> int:
        return self.seed if self.equal_steps else 0  # with "allow" the ranks never talk

    def _check_first_batch(self, reader: SourceReader, ranks: Ranks) -> None:
        def first_batch() -> list[str]:
            reader.open()
            return reader.first_batch

        first, *others = ranks.together(first_batch)
        found = {batch_sketch.compare(first, other) for other in others}
        cure = f"{_SHARDS_ITSELF} If it shuffles, give it a set_epoch method that seeds the shuffle."
        if Likeness.DIFFERENT in found:
            raise BatchMoveError(
                "shard=True needs the same source on every rank, but its first batch differs between them, so "
                f"dealing it out would lose and repeat samples. {cure}"
            )
        if Likeness.UNSURE in found:
            warn(
                "parts of the source's first batch differ between the ranks. Unless random augmentation is the "
                f"cause, shard=True loses and repeats samples. {cure}"
            )

    # Batches.

    def _reader(self, epoch: int, start: int, ranks: Ranks, saved: PassNotes | None = None) -> SourceReader:
        # A shuffle must be the same on every rank and after a resume, which the global generators are not.
        base, stream = (self._common_seed, 0) if self.shard else (self.seed, ranks.rank)
        seed = int(plan.generator(base, epoch, stream).integers(2**63))
        return SourceReader(self, epoch, start, seed=seed, seeds_any_source=bool(self.shard), saved=saved)

    def batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        deals = self._deals(ranks)
        if cursor.earlier and not deals:
            warn(
                f"the state is from {cursor.earlier[-1][0]} rank(s) and there are now {ranks.world_size}. A source "
                "that shards itself cannot be dealt out again, so this epoch starts over and repeats batches."
            )
            cursor.earlier, cursor.notes = [], None
        saved, start = cursor.notes, self._used(cursor)
        reader = self._reader(cursor.epoch, start, ranks, saved)
        cursor.notes = reader.notes
        if deals and ranks.connected and self.equal_steps:
            self._check_first_batch(reader, ranks)
        batches = map(reader.handing_over, self._share(reader, cursor, ranks))
        return _checking_order(batches, reader, saved.first_batch) if saved is not None and start else batches

    def _share(self, reader: SourceReader, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        deals, length = self._deals(ranks), self._source_length()
        rank, stride = (ranks.rank, ranks.world_size) if deals else (0, 1)
        mine = _counting(itertools.islice(reader, rank, None, stride), cursor)
        if ranks.world_size == 1 and length is not None:
            cursor.steps = length - _dealt_earlier(cursor)
        if ranks.world_size == 1 or not self.equal_steps or not (deals or ranks.connected):
            return mine
        spare = self._spare(cursor.epoch, ranks, rank, stride) if self.uneven == "pad" else None
        if deals and length is not None:
            cursor.steps = self._share_of(left := length - _dealt_earlier(cursor), ranks)
            if spare is None and (over := left % stride):
                even_steps.warn_dropped(
                    f"the source's {length} batches do not divide among {stride} ranks, so the last {over}"
                )
            return itertools.islice(itertools.chain(mine, spare or ()), max(0, cursor.steps - cursor.step))
        if ranks.connected:
            return even_steps.by_asking(mine, spare, ranks)
        return even_steps.by_reading(reader, spare, ranks)

    def _spare(self, epoch: int, ranks: Ranks, rank: int, stride: int) -> Iterator[Any]:
        """Batches to pad with: this rank's again from the start, or any if it has none."""
        for start in (rank, 0):
            found = True
            while found:
                found = False
                for batch in itertools.islice(self._reader(epoch, start, ranks), 0, None, stride):
                    found = True
                    yield batch

    def source_index(self, batch_idx: int) -> int:
        """The number, in the source, of the batch of the trainer's step. It means nothing for a filler."""
        return self._index_before(self.epochs.in_hand(batch_idx, 0))

    def _index_before(self, cursor: Cursor) -> int:
        ranks = self.find_ranks()
        return self._used(cursor.at(cursor.step - 1)) + (ranks.rank if self._deals(ranks) else 0)

    def describe(self, cursor: Cursor) -> str:
        return f"batch {self._index_before(cursor)} of the source in epoch {cursor.epoch}"

    # State.

    def _common_length(self, ranks: Ranks) -> int | None:
        has_own_source = not self._deals(ranks) and (ranks.connected or sources.own_share(self.source) is not None)
        return None if has_own_source else self._source_length()

    def identity(self, cursor: Cursor) -> dict[str, Any]:
        ranks = self.find_ranks()
        state: dict[str, Any] = {"seed": self.seed, "shard": bool(self.shard), "length": self._common_length(ranks)}
        notes = PassNotes() if cursor.finished or cursor.notes is None else cursor.notes
        source = notes.saved(self._used(cursor)) | {"generator seeds": list(self.generator_seeds)}
        if self._deals(ranks) or cursor.world_size == 1:
            return state | {"source": source | {"rank": None if self._deals(ranks) else 0}}
        # This rank has a source of its own. Only for that source's state is it worth differing from the other ranks.
        return state | ({"source": source | {"rank": ranks.rank}} if notes.snapshots else {})

    def adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        ranks = self.find_ranks()
        length = self._common_length(ranks)
        for name, ours in (("shard", bool(self.shard)), ("length", length)):
            if state[name] != ours and None not in (state[name], ours) and not cursor.finished:
                raise BatchMoveError(
                    f"cannot load this state: it is from a source with {name} {state[name]}, and this one has "
                    f"{ours}. Build the loader as it was, or load only the model's weights."
                )
        is_bounded = None not in (length, state["length"]) and not cursor.finished
        if is_bounded and self._used(cursor.at(cursor.step - 1)) >= state["length"]:
            raise ValueError(f"it is past the end of a source of {length} batches")
        seed, source = require_int("seed", state["seed"], 0), state.get("source")
        if source is not None and source["rank"] in (None, ranks.rank):
            cursor.notes = PassNotes.loaded(source)
            seeds = [require_int("a generator's seed", value, 0) for value in source["generator seeds"]]
            self.generator_seeds = seeds or self.generator_seeds
        self.seed = seed


def _counting(mine: Iterator[Any], cursor: Cursor) -> Iterator[Any]:
    yield from mine
    cursor.own_steps = cursor.step


def _dealt_earlier(cursor: Cursor) -> int:
    """How many of the source's batches were used in this epoch at other world sizes."""
    return sum(size * steps for size, steps in cursor.earlier)


def _check_can_be_dealt(source: Any, may_be_a_share: bool) -> None:
    share = sources.own_share(source)
    if share is not None and share[1] > 1 and not may_be_a_share:
        raise BatchMoveError(
            f"this {type_name(source)} already gives only the share of rank {share[0]} of {share[1]}, so shard=True "
            "would drop most of that. Pass shard=False."
        )
    if sources.is_unordered(source):
        raise BatchMoveError(
            "with in_order=False, each rank's DataLoader gives its batches in another order, so shard=True would "
            "lose and repeat samples. Leave in_order out."
        )


def _checking_order(batches: Iterator[Any], reader: SourceReader, saved_first_batch: list[str]) -> Iterator[Any]:
    """A resume that reads and skips is exact only if the source gives the batches that it gave before."""
    held = list(itertools.islice(batches, 1))
    if batch_sketch.compare(saved_first_batch, reader.first_batch) is not Likeness.SAME:
        warn(
            "this resume may lose and repeat samples, because the source began the epoch with another batch than "
            "when the state was saved. Give the source a set_epoch method that seeds its shuffle, or state_dict "
            "and load_state_dict methods."
        )
    while held:
        yield held.pop()
    yield from batches
