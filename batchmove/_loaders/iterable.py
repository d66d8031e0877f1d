"""`IterableLoader`."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from torch.utils.data import DataLoader

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, UsageError, require_choice, warn
from batchmove._core.paths import type_name
from batchmove._integrations.torchtext.classes import stock_class
from batchmove._loaders import plan
from batchmove._loaders.base import END, Loader, global_seed, reseeded, seeded
from batchmove._loaders.position import Cursor
from batchmove._loaders.ranks import Ranks, gives_everyone_everything

_PASS_THE_FUNCTION = (
    "Pass the function that makes it: IterableLoader(make_batches), not IterableLoader(make_batches())."
)


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


def forward_epoch(source: Any, epoch: int) -> None:
    """Tell a loader the epoch, wherever it listens for it."""
    batch_sampler = getattr(source, "batch_sampler", None)
    inner = [getattr(source, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    inner += [source.dataset] if isinstance(source, DataLoader) else []
    listeners: list[Any] = [source] if hasattr(source, "set_epoch") else inner
    for listener in {id(listener): listener for listener in listeners}.values():
        if hasattr(listener, "set_epoch"):
            listener.set_epoch(epoch)


def is_iterable(source: object) -> bool:
    return isinstance(source, Iterable) or object_state.definer(type(source), "__getitem__") is not None


class IterableLoader(Loader):
    """Any iterable of batches, or a function that returns one, made picklable, repeatable and resumable.

    Args:
        source: It must give the same batches for the same epoch, if resuming and sharding are to be exact.
        shard: Deal the source's batches out to the ranks in turn. Leave it off if the source shards itself.
        rank, world_size, process_group: By default, those of `torch.distributed` when iteration starts.
        uneven: When one rank runs out first, `"drop"` stops all and warns, `"pad"` repeats batches, and
            `"allow"` lets each finish, which is for evaluation.
    """

    _format = "IterableLoader"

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
        super().__init__(rank, world_size, process_group)
        self.source = source
        self._shard, self._uneven = shard, uneven
        self._seed = global_seed() or 0
        self._had_batches = False

    def __len__(self) -> int:
        """The number of batches that this rank gets, where that can be known without asking the others."""
        rank, world_size, connected, _ = self._placement.find(quiet=True)
        length = self._source_length()
        if length is None or (connected and not self._shard and self._uneven != "allow"):
            raise TypeError(
                "this IterableLoader has no length: it is not known when its source, or another rank's, ends"
            )
        if not self._shard:
            return length
        if self._uneven == "allow":
            return len(range(rank, length, world_size))
        return length // world_size if self._uneven == "drop" else math.ceil(length / world_size)

    def __bool__(self) -> bool:
        return True

    def _source_length(self) -> int | None:
        return length_of(self.source) if is_iterable(self.source) else None

    def _ranks(self) -> Ranks:
        ranks = self._placement.find(quiet=not self._shard)
        is_torchtext = stock_class(self.source, "Iterator")
        if ranks.connected and not self._shard and (is_torchtext or gives_everyone_everything(self.source)):
            warn(
                f"this IterableLoader wraps a {type_name(self.source)} that knows nothing of the ranks, so every rank "
                "gets all the data. Pass shard=True; or, if each rank has its own data, return it from a function."
            )
        if ranks.connected and self._shard and self._uneven != "allow":
            lengths, seeds = zip(*ranks.exchange((self._source_length(), self._seed)), strict=True)
            self._seed = seeds[0]
            if len(set(lengths)) > 1:
                raise BatchMoveError(
                    f"shard=True needs the same source on every rank, but the lengths are {list(lengths)}. "
                    "If the source shards itself, pass shard=False."
                )
        return ranks

    def _open(self, epoch: int, ranks: Ranks) -> Iterator[Any]:
        # A shuffle must be the same on every rank and after a resume, which the global generators are not.
        # With "allow" the ranks never talk, so they cannot agree on anything but a constant.
        base = 0 if self._shard and self._uneven == "allow" else self._seed
        seed = int(plan.generator(base, epoch, 0 if self._shard else ranks.rank).integers(2**63))
        with contextlib.ExitStack() as scope:
            if self._shard:
                scope.enter_context(seeded(seed))
            source: Any = self.source if is_iterable(self.source) else self.source()  # type: ignore[operator]
            if not is_iterable(source):
                raise BatchMoveError(
                    f"the source function returned a {type_name(source)}. It must return, or yield, batches."
                )
            forward_epoch(source, epoch)
            if stock_class(source, "Iterator"):
                source = reseeded(source, seed)
            elif isinstance(getattr(source, "loader", source), DataLoader) and not self._shard:
                scope.enter_context(seeded(seed))
            stream = iter(source)
            first = list(itertools.islice(stream, 1))
        if not first and self._had_batches:
            raise BatchMoveError(f"the source is used up: it gave batches before, and none now. {_PASS_THE_FUNCTION}")
        self._had_batches |= bool(first)
        if first:
            yield first.pop()
            yield from stream

    def _skip(self, cursor: Cursor, ranks: Ranks) -> int:
        """How many of the source's batches were used in this epoch at other world sizes."""
        if cursor.earlier and not self._shard:
            warn(
                f"the state is from {cursor.earlier[-1][0]} rank(s) and there are now {ranks.world_size}. A source "
                "that shards itself cannot be dealt out again, so this epoch starts over and repeats batches."
            )
            cursor.earlier.clear()
        return sum(size * steps for size, steps in cursor.earlier)

    def _batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        rank, stride = (ranks.rank, ranks.world_size) if self._shard else (0, 1)
        skipped, length = self._skip(cursor, ranks), self._source_length()
        stream = itertools.islice(self._open(cursor.epoch, ranks), skipped + cursor.step * stride, None)
        mine = itertools.islice(stream, rank, None, stride)
        if ranks.world_size == 1 or self._uneven == "allow" or not (self._shard or ranks.connected):
            cursor.steps = None if length is None or ranks.world_size > 1 else length - skipped
            return mine
        spare = self._spare(cursor.epoch, ranks, rank, stride)
        if self._shard and length is not None:
            cursor.steps, over = divmod(length - skipped, stride)
            if over and self._uneven == "pad":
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
        pads = self._uneven == "pad"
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
            if len(dealt) < ranks.world_size and self._uneven == "drop":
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

    def _identity(self) -> dict[str, Any]:
        length = self._source_length() if self._shard or not self._placement.find(quiet=True).connected else None
        return {"seed": self._seed, "shard": bool(self._shard), "length": length}

    def _adopt(self, state: Mapping[str, Any]) -> None:
        ours = self._identity()
        for name in ("shard", "length"):
            if (
                state[name] != ours[name]
                and None not in (state[name], ours[name])
                and not state["position"]["finished"]
            ):
                raise BatchMoveError(
                    f"cannot load this state: it is from a source with {name} {state[name]}, and this one has "
                    f"{ours[name]}. Build the loader as it was, or load only the model's weights."
                )
        self._seed = int(state["seed"])

    def _origin(self, step: int) -> str:
        ranks, cursor = self._placement.find(quiet=True), self._position.cursor
        index = self._skip(cursor, ranks) + (step * ranks.world_size + ranks.rank if self._shard else step)
        return f"batch {index} of the source in epoch {cursor.epoch}"

    def _steps_left(self) -> int | None:
        cursor, length = self._position.cursor, self._source_length()
        size = self._placement.find(quiet=True).world_size
        if not self._position.is_waiting_to_resume or cursor.exhausted or cursor.world_size == size or length is None:
            return None
        if not self._shard:
            return length
        left = length - sum(size * steps for size, steps in [*cursor.earlier, (cursor.world_size, cursor.step)])
        return left // size if self._uneven == "drop" else math.ceil(left / size)
