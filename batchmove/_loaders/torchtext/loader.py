"""`TorchtextLoader`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from batchmove._core.errors import BatchMoveError, UsageError, require_choice, require_int, warn
from batchmove._core.paths import type_name
from batchmove._integrations.torchtext.classes import is_stock, stock_class
from batchmove._loaders.base import Loader, global_seed
from batchmove._loaders.plan import Rows
from batchmove._loaders.position import Cursor
from batchmove._loaders.ranks import ALONE, Ranks
from batchmove._loaders.torchtext.corpus import Corpus, list_rows, stamp
from batchmove._loaders.torchtext.epochs import ExampleEpochs, StreamEpochs
from batchmove._loaders.torchtext.fingerprint import differences


class TorchtextLoader(Loader):
    """A legacy torchtext iterator, made picklable, sharded, sized and resumable.

    Over all ranks every example appears once an epoch, and every rank takes the same number of steps.

    Args:
        iterator: An `Iterator`, `BucketIterator` or `BPTTIterator`, or a subclass. It is not changed.
        seed: With the epoch, it decides the order. `None` follows Lightning's `seed_everything`, else 0.
        shard: `False` gives all the data to whichever rank iterates, for work on one rank.
        rank, world_size, process_group: By default, those of `torch.distributed` when iteration starts.
        drop_last: Give full batches only.
        on_empty: What to do about examples with an empty sequential field.
        cache: Encode the examples once. Pass `False` if you change them between epochs.
    """

    _format = "TorchtextLoader"

    def __init__(
        self,
        iterator: Any,
        *,
        seed: int | None = None,
        shard: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        drop_last: bool = False,
        on_empty: Literal["warn", "skip", "raise"] = "warn",
        cache: bool = True,
    ) -> None:
        if stock_class(iterator, "Iterator") is None:
            raise UsageError(
                f"TorchtextLoader wraps a torchtext Iterator, such as BucketIterator(dataset, 64), not a "
                f"{type_name(iterator)}. For any other source of batches, use IterableLoader."
            )
        if not is_stock(iterator, "__iter__"):
            raise UsageError(
                f"{type_name(iterator)} overrides __iter__, which TorchtextLoader would not run. Move that work "
                "to create_batches or on_before_batch_transfer, or use IterableLoader(iterator, shard=True)."
            )
        require_int("the iterator's batch_size", iterator.batch_size, 1)
        require_choice("on_empty", on_empty, ("warn", "skip", "raise"))
        super().__init__(rank, world_size, process_group)
        self.iterator = iterator
        self._seed_is_given = seed is not None
        self._seed = global_seed() if seed is None else require_int("seed", seed, -(2**63))
        self._shard, self._drop_last, self._on_empty, self._cache = shard, drop_last, on_empty, cache
        self._reported: str | None = None
        self._prepared: tuple[Corpus, ExampleEpochs | StreamEpochs] | None = None
        self._digests: dict[str, Any] | None = None
        self._current: ExampleEpochs | StreamEpochs | None = None
        self._compared = False

    def __getstate__(self) -> dict[str, Any]:
        # The encoded arrays are quicker to make again than to send.
        return vars(self) | {"_prepared": None, "_digests": None, "_current": None, "_compared": False}

    @property
    def dataset(self) -> Any:
        return self.iterator.dataset

    def __len__(self) -> int:
        """The number of batches that this rank gets, which is the same in every epoch."""
        ranks = self._placement.find(quiet=True) if self._shard else ALONE
        return self._prepare(fresh=not self._cache)[1].steps(ranks.world_size)

    def _prepare(self, fresh: bool = False) -> tuple[Corpus, ExampleEpochs | StreamEpochs]:
        if self._prepared is not None and self._prepared[0].stamp != stamp(self.iterator):
            self._prepared = self._digests = None
        if self._prepared is None or fresh:
            corpus = Corpus(self.iterator, self._cache)
            rows = self._rows(corpus)
            if stock_class(self.iterator, "BPTTIterator"):
                self._prepared = corpus, StreamEpochs(self.iterator, corpus, self._drop_last)
            else:
                self._prepared = corpus, ExampleEpochs(self.iterator, corpus, rows, self._drop_last)
        return self._prepared

    def _rows(self, corpus: Corpus) -> Rows:
        """The rows to use, after dealing with the empty ones."""
        rows, empty = np.arange(len(corpus.examples)), corpus.empty_rows()
        if not empty:
            return rows
        if self._on_empty == "skip":
            return np.setdiff1d(rows, np.concatenate(list(empty.values())))
        found = "; ".join(f"the field {name!r} is empty in {list_rows(bad.tolist())}" for name, bad in empty.items())
        message = f'{found}. A packed RNN fails on an empty text. Remove those examples, or pass on_empty="skip".'
        if self._on_empty == "raise":
            raise BatchMoveError(message)
        if message != self._reported:
            warn(message)
            self._reported = message
        return rows

    def _settings(self) -> dict[str, Any]:
        names = ("batch_size", "bptt_len", "shuffle", "sort", "sort_within_batch")
        settings = {name: int(getattr(self.iterator, name, 0) or 0) for name in names}
        return settings | {
            "iterator": type(self.iterator).__name__,
            "batch_size_fn": self.iterator.batch_size_fn is not None,
            "drop_last": bool(self._drop_last),
            "skips empty examples": self._on_empty == "skip",
        }

    def _data(self) -> dict[str, Any]:
        corpus = self._prepare()[0]
        if self._digests is None:
            # Examples that change from epoch to epoch do not tell one dataset from another.
            self._digests = corpus.vocabularies() | (corpus.contents() if self._cache else {})
        return self._digests

    def _chosen_seed(self) -> int:
        return (global_seed() or 0) if self._seed is None else self._seed

    def _ranks(self) -> Ranks:
        ranks = self._placement.find() if self._shard else ALONE
        if ranks.connected and not self._compared:
            self._compare(ranks)
        else:
            self._prepare(fresh=not self._cache)
        return ranks

    def _compare(self, ranks: Ranks) -> None:
        """Stop every rank, and not just some, if they would not be dealing from the same deck."""
        try:
            corpus = self._prepare(fresh=not self._cache)[0]
            mine = self._data() | ({} if self._cache else corpus.contents()) | self._settings()
        except Exception as error:
            ranks.exchange((None, str(error)))
            raise
        seed = self._chosen_seed()
        everyone = ranks.exchange((seed, mine | ({"seed": seed} if self._seed_is_given else {})))
        for rank, (_, theirs) in enumerate(everyone):
            if isinstance(theirs, str):
                raise BatchMoveError(f"the loader of rank {rank} failed: {theirs}")
        for rank, (_, theirs) in enumerate(everyone):
            if found := differences(everyone[0][1], theirs):
                raise BatchMoveError(
                    f"rank {rank} (there) differs from rank 0 (here) in {', '.join(found)}.\nEvery rank must build "
                    "the same Dataset and vocabulary: seed any split(), or build them before the processes start. "
                    "If each rank has data of its own, use IterableLoader."
                )
        self._seed, self._compared = everyone[0][0], True  # ranks often seed everything else apart

    def _batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        self._current = self._prepare()[1]
        return self._current.batches(self._chosen_seed(), cursor, ranks)

    def _identity(self) -> dict[str, Any]:
        return {"seed": self._chosen_seed(), "data": dict(self._data()), "settings": self._settings()}

    def _adopt(self, state: Mapping[str, Any]) -> None:
        found = differences(self._data(), state["data"])
        if not state["position"]["finished"] and (state["position"]["step"] or state["position"]["earlier"]):
            found += differences(self._settings(), state["settings"])
        if found:
            raise BatchMoveError(
                f"cannot load this state: the loader that saved it (there) differs in {', '.join(found)}.\n"
                "Build the loader as it was, or load only the model's weights and start a new epoch."
            )
        self._seed = int(state["seed"])

    def _origin(self, step: int) -> str:
        assert self._current is not None
        return self._current.origin(step)

    def _steps_left(self) -> int | None:
        cursor = self._position.cursor
        world_size = self._placement.find().world_size if self._shard else 1
        if (
            not self._position.is_waiting_to_resume
            or cursor.exhausted
            or not cursor.step
            or cursor.world_size == world_size
        ):
            return None
        ahead = dataclasses.replace(cursor, earlier=[*cursor.earlier, (cursor.world_size, cursor.step)])
        return self._prepare()[1].steps_left(self._chosen_seed(), ahead, world_size)
