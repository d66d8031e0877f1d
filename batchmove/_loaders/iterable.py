"""`IterableLoader`."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from torch.utils.data import DataLoader

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, UsageError, require_choice, require_int, warn
from batchmove._core.paths import type_name
from batchmove._loaders import plan, sources
from batchmove._loaders.base import Loader
from batchmove._loaders.engine import END, LoaderEngine
from batchmove._loaders.positions import Cursor
from batchmove._loaders.ranks import Placement, Ranks
from batchmove._loaders.seeding import global_seed, seeded
from batchmove._loaders.sources import forward_epoch, is_iterable, length_of
from batchmove._pickles import public

__all__ = ["IterableLoader", "forward_epoch", "is_iterable"]
_PASS_THE_FUNCTION = (
    "Pass the function that makes it: IterableLoader(make_batches), not IterableLoader(make_batches())."
)


@dataclasses.dataclass(eq=False, repr=False)
class IterableEngine(LoaderEngine):
    FORMAT = "IterableLoader"

    shard: bool
    uneven: str
    seed: int
    had_batches: bool = False

    @property
    def equal_steps(self) -> bool:
        return self.uneven != "allow"

    def length(self) -> int | None:
        ranks, length = self.find_ranks(), self._source_length()
        if length is None or (ranks.connected and not self.shard and self.equal_steps):
            return None
        return self._share_of(length, ranks) if self.shard else length

    def _share_of(self, batches: int, ranks: Ranks) -> int:
        if self.uneven == "allow":
            return len(range(ranks.rank, batches, ranks.world_size))
        return batches // ranks.world_size if self.uneven == "drop" else math.ceil(batches / ranks.world_size)

    def _source_length(self) -> int | None:
        return length_of(self.source) if is_iterable(self.source) else None

    def meet(self) -> Ranks:
        ranks = self.find_ranks(quiet=not self.shard)
        if ranks.connected and not self.shard and sources.ignores_ranks(self.source):
            warn(
                f"this IterableLoader wraps a {type_name(self.source)} that knows nothing of the ranks, so every rank "
                "gets all the data. Pass shard=True; or, if each rank has its own data, return it from a function."
            )
        if ranks.connected and self.shard and self.uneven != "allow":
            lengths, seeds = zip(*ranks.exchange((self._source_length(), self.seed)), strict=True)
            self.seed = seeds[0]
            if len(set(lengths)) > 1:
                raise BatchMoveError(
                    f"shard=True needs the same source on every rank, but the lengths are {list(lengths)}. "
                    "If the source shards itself, pass shard=False."
                )
        return ranks

    def _open(self, epoch: int, ranks: Ranks) -> Iterator[Any]:
        # A shuffle must be the same on every rank and after a resume, which the global generators are not.
        # With "allow" the ranks never talk, so they cannot agree on anything but a constant.
        base = 0 if self.shard and self.uneven == "allow" else self.seed
        seed = int(plan.generator(base, epoch, 0 if self.shard else ranks.rank).integers(2**63))
        with contextlib.ExitStack() as scope:
            if self.shard:
                scope.enter_context(seeded(seed))
            source: Any = self.source if is_iterable(self.source) else self.source()
            if not is_iterable(source):
                raise BatchMoveError(
                    f"the source function returned a {type_name(source)}. It must return, or yield, batches."
                )
            forward_epoch(source, epoch)
            if (copy := sources.seeded_copy(source, seed, on_host=self.builds_on_host)) is not None:
                source = copy
            elif isinstance(getattr(source, "loader", source), DataLoader) and not self.shard:
                scope.enter_context(seeded(seed))
            stream = iter(source)
            first = list(itertools.islice(stream, 1))
        if not first and self.had_batches:
            raise BatchMoveError(f"the source is used up: it gave batches before, and none now. {_PASS_THE_FUNCTION}")
        self.had_batches |= bool(first)
        if first:
            yield first.pop()
            yield from stream

    def _skip(self, cursor: Cursor, ranks: Ranks) -> int:
        """How many of the source's batches were used in this epoch at other world sizes."""
        if cursor.earlier and not self.shard:
            warn(
                f"the state is from {cursor.earlier[-1][0]} rank(s) and there are now {ranks.world_size}. A source "
                "that shards itself cannot be dealt out again, so this epoch starts over and repeats batches."
            )
            cursor.earlier.clear()
        return sum(size * steps for size, steps in cursor.earlier)

    def batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        rank, stride = (ranks.rank, ranks.world_size) if self.shard else (0, 1)
        skipped, length = self._skip(cursor, ranks), self._source_length()
        stream = itertools.islice(self._open(cursor.epoch, ranks), skipped + cursor.step * stride, None)
        mine = itertools.islice(stream, rank, None, stride)
        if ranks.world_size == 1 or self.uneven == "allow" or not (self.shard or ranks.connected):
            cursor.steps = None if length is None or ranks.world_size > 1 else length - skipped
            return mine
        spare = self._spare(cursor.epoch, ranks, rank, stride)
        if self.shard and length is not None:
            cursor.steps, over = divmod(length - skipped, stride)
            if over and self.uneven == "pad":
                cursor.steps += 1
            elif over:
                self._warn_dropped(
                    f"the source's {length} batches do not divide among {stride} ranks, so the last {over}"
                )
            return itertools.islice(itertools.chain(mine, spare), max(0, cursor.steps - cursor.step))
        return self._in_step(mine, spare, ranks) if ranks.connected else self._in_rounds(stream, spare, ranks)

    def _spare(self, epoch: int, ranks: Ranks, rank: int, stride: int) -> Iterator[Any]:
        """Batches to pad with: this rank's again from the start, or any if it has none."""
        for start in (rank, 0):
            found = True
            while found:
                found = False
                for batch in itertools.islice(self._open(epoch, ranks), start, None, stride):
                    found = True
                    yield batch

    def _in_step(self, mine: Iterator[Any], spare: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
        """Ask the other ranks before each step whether they have a batch."""
        pads = self.uneven == "pad"
        while True:
            held = [next(mine, END)]
            own = held[0] is not END
            if pads and not own:
                held = [next(spare, END)]
            having, lacking = ranks.tally(own, held[0] is END)
            if not having:
                return
            if lacking and pads:
                raise BatchMoveError(
                    f'uneven="pad" has nothing to repeat: {lacking} rank(s) have no batch at all. Use fewer ranks.'
                )
            if lacking:
                self._warn_dropped(
                    f"{lacking} of {ranks.world_size} ranks ran out of batches first, so the others' remaining batches"
                )
                return
            yield held.pop()

    def _in_rounds(self, stream: Iterator[Any], spare: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
        """With no way to ask, read each round to its end to see whether every rank gets a batch."""
        while dealt := list(itertools.islice(stream, ranks.world_size)):
            if len(dealt) < ranks.world_size and self.uneven == "drop":
                self._warn_dropped(
                    f"the source does not divide among {ranks.world_size} ranks, so its last {len(dealt)} batch(es)"
                )
                return
            yield dealt[ranks.rank] if ranks.rank < len(dealt) else next(spare)

    @staticmethod
    def _warn_dropped(what: str) -> None:
        warn(
            f"{what} are dropped from this epoch. "
            'Pass uneven="pad" to repeat batches instead, or "allow" for evaluation.'
        )

    def identity(self, cursor: Cursor) -> dict[str, Any]:
        length = self._source_length() if self.shard or not self.find_ranks().connected else None
        return {"seed": self.seed, "shard": bool(self.shard), "length": length}

    def adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        ours = self.identity(cursor)
        for name in ("shard", "length"):
            if state[name] != ours[name] and None not in (state[name], ours[name]) and not cursor.finished:
                raise BatchMoveError(
                    f"cannot load this state: it is from a source with {name} {state[name]}, and this one has "
                    f"{ours[name]}. Build the loader as it was, or load only the model's weights."
                )
        if not cursor.finished and ours["length"] is not None:
            stride = cursor.world_size if self.shard else 1
            if (
                self.shard * sum(size * steps for size, steps in cursor.earlier) + (cursor.step - 1) * stride
                >= ours["length"]
            ):
                raise ValueError(f"it is past the end of a source of {ours['length']} batches")
        self.seed = require_int("seed", state["seed"], 0)

    def describe(self, cursor: Cursor) -> str:
        ranks, step = self.find_ranks(), cursor.step - 1
        index = self._skip(cursor, ranks) + (step * ranks.world_size + ranks.rank if self.shard else step)
        return f"batch {index} of the source in epoch {cursor.epoch}"

    def steps_left(self, cursor: Cursor) -> int | None:
        ranks, length = self.find_ranks(), self.length()
        cursor = cursor.begun(ranks.world_size)
        if length is None or cursor.finished:
            return None if length is None else 0
        if self.shard:
            length = self._share_of(len(self.source) - self._skip(cursor, ranks), ranks)
        return max(0, length - cursor.step)


@public
class IterableLoader(Loader):
    """Any iterable of batches, or a function that returns one, made picklable, repeatable and resumable.

    Args:
        source: It must give the same batches for the same epoch, if resuming and sharding are to be exact.
        shard: Deal the source's batches out to the ranks in turn. Leave it off if the source shards itself.
        rank, world_size, process_group: By default, those of `torch.distributed` when iteration starts.
        uneven: When one rank runs out first, `"drop"` stops all and warns, `"pad"` repeats batches, and
            `"allow"` lets each finish, which is for evaluation.
    """

    _engine: IterableEngine
    _ENGINE, _SOURCE = IterableEngine, "source"

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        *,
        shard: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        uneven: Literal["drop", "pad", "allow"] = "drop",
    ) -> None:
        if isinstance(source, Iterator) and not object_state.has_attributes(type(source)):
            raise UsageError(
                f"a {type_name(source)} can be read only once, and cannot be pickled. {_PASS_THE_FUNCTION}"
            )
        if not is_iterable(source) and not callable(source):
            raise UsageError(
                f"the source must be an iterable of batches, or a function that returns one, not {source!r:.80}."
            )
        require_choice("uneven", uneven, ("drop", "pad", "allow"))
        placement = Placement(rank, world_size, process_group)
        self._engine = IterableEngine(source, placement, shard, uneven, seed=global_seed() or 0)
        self.source = source

    def __len__(self) -> int:
        """The number of batches that this rank gets, where that can be known without asking the others."""
        if (length := self._engine.length()) is None:
            raise TypeError(
                "this IterableLoader has no length: it is not known when its source, or another rank's, ends"
            )
        return length

    def __bool__(self) -> bool:
        return True
