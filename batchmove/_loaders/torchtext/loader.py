"""`TorchtextLoader`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from batchmove._core.errors import BatchMoveError, UsageError, require_choice, require_int, warn
from batchmove._core.paths import type_name
from batchmove._integrations.torchtext.classes import is_stock, stock_class
from batchmove._loaders.base import Loader
from batchmove._loaders.plan import Rows
from batchmove._loaders.planned import PlannedEngine, seed_fields
from batchmove._loaders.positions import Cursor
from batchmove._loaders.ranks import Placement, Ranks
from batchmove._loaders.row_epochs import list_rows
from batchmove._loaders.torchtext.corpus import Corpus, stamp
from batchmove._loaders.torchtext.epochs import ExampleEpochs, StreamEpochs
from batchmove._loaders.torchtext.iterators import is_torchtext_iterator
from batchmove._pickles import public


@dataclasses.dataclass(eq=False, repr=False)
class _TorchtextEngine(PlannedEngine):
    FORMAT = "TorchtextLoader"

    on_empty: str
    cache: bool
    transform: Callable[[Any], Any] | None = None
    reported: str | None = None
    """The last warning about empty examples, which is not given twice."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._prepared: tuple[Corpus, ExampleEpochs | StreamEpochs] | None = None
        self._digests: dict[str, Any] | None = None

    @property
    def makes_new_batches(self) -> bool:
        return self.transform is None

    def _prepare(self, refresh: bool = False) -> tuple[Corpus, ExampleEpochs | StreamEpochs]:
        if self._prepared is not None and self._prepared[0].stamp != stamp(self.source):
            self._prepared = self._digests = None
        if self._prepared is None or (refresh and not self.cache):
            corpus = Corpus(self.source, self.cache)
            rows = self._rows(corpus)
            if stock_class(self.source, "BPTTIterator"):
                self._prepared = corpus, StreamEpochs(self.source, corpus, self.drop_last)
            else:
                self._prepared = corpus, ExampleEpochs(self.source, corpus, rows, self.drop_last)
        return self._prepared

    def _rows(self, corpus: Corpus) -> Rows:
        """The rows to use, after dealing with the empty ones."""
        rows, empty = np.arange(len(corpus.examples)), corpus.empty_rows()
        if not empty:
            return rows
        if self.on_empty == "skip":
            return np.setdiff1d(rows, np.concatenate(list(empty.values())))
        found = "; ".join(f"the field {name!r} is empty in {list_rows(bad.tolist())}" for name, bad in empty.items())
        message = f'{found}. A packed RNN fails on an empty text. Remove those examples, or pass on_empty="skip".'
        if self.on_empty == "raise":
            raise BatchMoveError(message)
        if message != self.reported:
            warn(message)
            self.reported = message
        return rows

    def plan(self, refresh: bool = False) -> ExampleEpochs | StreamEpochs:
        return self._prepare(refresh)[1]

    def settings(self) -> dict[str, Any]:
        names = ("batch_size", "bptt_len", "shuffle", "sort", "sort_within_batch")
        settings = {name: int(getattr(self.source, name, 0) or 0) for name in names}
        return settings | {
            "iterator": type(self.source).__name__,
            "batch_size_fn": self.source.batch_size_fn is not None,
            "drop_last": bool(self.drop_last),
            "skips empty examples": self.on_empty == "skip",
        }

    def data(self, for_ranks: bool = False) -> dict[str, Any]:
        corpus = self._prepare()[0]
        if self._digests is None:
            self._digests = corpus.vocabularies() | (corpus.contents() if self.cache else {})
        # Examples that change from epoch to epoch cannot identify a saved state, but the ranks must still agree.
        return self._digests | (corpus.contents() if for_ranks and not self.cache else {})

    def _device(self) -> Any:
        return None if self.builds_on_host else self.source.device

    def batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        batches = self.plan().batches(self.chosen_seed, cursor, ranks, self._device)
        # Not `map`, which would take a StopIteration from the transform for the epoch's end.
        return batches if self.transform is None else (self.transform(batch) for batch in batches)


@public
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
        transform: A function that is applied to each batch.
    """

    _engine: _TorchtextEngine
    _ENGINE, _SOURCE = _TorchtextEngine, "iterator"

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
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        _check_iterator(iterator)
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of a batch, not {transform!r:.80}.")
        require_int("the iterator's batch_size", iterator.batch_size, 1)
        require_choice("on_empty", on_empty, ("warn", "skip", "raise"))
        self._engine = _TorchtextEngine(
            iterator,
            Placement(rank, world_size, process_group),
            **seed_fields(seed),
            shard=shard,
            drop_last=drop_last,
            on_empty=on_empty,
            cache=cache,
            transform=transform,
        )
        self.iterator = iterator

    @property
    def dataset(self) -> Any:
        return self.iterator.dataset

    def __len__(self) -> int:
        """The number of batches that this rank gets, which is the same in every epoch."""
        return self._engine.length()

    def rows(self) -> list[list[int]]:
        """For each of this rank's steps in the current epoch, its dataset rows."""
        return self._engine.rows()


def _check_iterator(iterator: Any) -> None:
    if isinstance(iterator, tuple | list) and iterator and all(map(is_torchtext_iterator, iterator)):
        raise UsageError(
            "TorchtextLoader wraps one iterator, but .splits() returns one for each dataset. Wrap each: "
            "train, valid = map(TorchtextLoader, BucketIterator.splits(...))."
        )
    if not is_torchtext_iterator(iterator):
        raise UsageError(
            f"TorchtextLoader wraps a torchtext Iterator, such as BucketIterator(dataset, 64), not a "
            f"{type_name(iterator)}. For any other source of batches, use IterableLoader."
        )
    if not is_stock(iterator, "__iter__"):
        raise UsageError(
            f"{type_name(iterator)} overrides __iter__, which TorchtextLoader would not run. Move that work "
            "to create_batches or on_before_batch_transfer, or use IterableLoader(iterator, shard=True)."
        )
    if not isinstance(getattr(iterator.dataset, "fields", None), Mapping):
        raise UsageError(
            f"this {type_name(iterator)} is over a {type_name(iterator.dataset)}, which has no Fields to build batches "
            "with. Use DatasetLoader(samples, batch_size, lengths=..., collate_fn=...), which also buckets by length."
        )
