"""`TorchtextLoader`: torchtext's batches, from a loader that can be sharded, pickled and resumed.

A legacy torchtext iterator gives every rank all the data, and cannot be sent to a spawned process. The loader plans
the iterator's epochs itself, from a seed, and builds the same `Batch` objects. It reads the iterator, its examples and
its Fields again as each epoch begins, so a script can go on changing them in place.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, Seen, UsageError, quoted, require_choice, require_flag, require_int
from batchmove._core.paths import type_name
from batchmove._epochs.plan import Rows
from batchmove._epochs.positions import Cursor, Next
from batchmove._epochs.ranks import Placement, Ranks
from batchmove._epochs.row_epochs import list_rows
from batchmove._epochs.seeding import LoaderSeed
from batchmove._epochs.tracker import Tracker
from batchmove._loaders.planned import PLANNED_PARTS, PlannedLoader
from batchmove._pickles import public
from batchmove._torchtext.loader.corpus import Corpus
from batchmove._torchtext.loader.epochs import ExampleEpochs, StreamEpochs
from batchmove._torchtext.objects import has_own_shuffler, is_stock, is_torchtext_iterator, stock_class

_COUNT_YOURSELF = "Count the steps yourself, or read the position in state_dict()."
_JUST_ITERATE = "Each iteration over the loader begins an epoch, and set_epoch(n) chooses which."
_NOT_THE_ITERATORS = {
    **dict.fromkeys(["iterations", "epoch"], _COUNT_YOURSELF),
    **dict.fromkeys(["init_epoch", "create_batches", "batches"], _JUST_ITERATE),
    "random_shuffler": "The order follows from the loader's seed, and set_epoch(n).",
}
"""What belongs to the iterator's own loop, which the loader does not run; with what to do instead."""


class _Reading(NamedTuple):
    """The iterator as it was at one moment."""

    corpus: Corpus
    epochs: ExampleEpochs | StreamEpochs
    outline: tuple[Any, ...]


def _outline(iterator: Any) -> tuple[Any, ...]:
    """What can be checked at once, of all that decides the number of steps."""
    plain = {name: value for name, value in vars(iterator).items() if isinstance(value, int | float | str)}
    others = (iterator.dataset, iterator.batch_size_fn, iterator.random_shuffler)
    return plain, len(iterator.dataset), *map(id, others), sorted(vars(iterator))


@public
class TorchtextLoader(PlannedLoader):
    """A legacy torchtext iterator, made picklable, sharded, sized and resumable.

    Over all ranks every example appears once an epoch, and every rank takes the same number of steps.
    Each epoch reads the examples, the Fields and their vocabularies as they are when it begins. The iterator's
    options, such as `batch_size` and `sort`, can be read and set on the loader.

    Args:
        iterator: An `Iterator`, `BucketIterator` or `BPTTIterator`, or a subclass. It is not changed.
        seed: With the epoch, it decides the order. `None` draws one from torch's generator.
        shard: `False` gives all the data to whichever rank iterates, for work on one rank.
        rank, world_size, process_group: By default, those of `torch.distributed` when iteration starts.
        drop_last: Give full batches only.
        on_empty: What to do about examples with an empty sequential field.
        cache: Encode the examples once, and again in an epoch before which they changed. `False` encodes each batch
            as it is drawn, for a script that edits single examples or vocabulary entries in mid-epoch.
        transform: A function that is applied to each batch.

    Raises:
        BatchMoveError: If the iterator is not torchtext's, or overrides `__iter__`.
    """

    _FORMAT, _SOURCE = "TorchtextLoader", "iterator"
    _NOT_PICKLED = (*PLANNED_PARTS, "_latest", "_planned", "_seen")
    _transform: Callable[[Any], Any] | None = None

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
            raise UsageError(f"transform must be a function of a batch, not {quoted(transform)}.")
        require_int("the iterator's batch_size", iterator.batch_size, 1)
        require_choice("on_empty", on_empty, ("warn", "skip", "raise"))
        self.iterator, self._on_empty, self._transform = iterator, on_empty, transform
        self._shard, self._drop_last = require_flag("shard", shard), require_flag("drop_last", drop_last)
        self._cache = require_flag("cache", cache)
        self._set_up(Tracker(Placement(rank, world_size, process_group), LoaderSeed.from_argument(seed)))

    def _set_up(self, tracker: Tracker) -> None:
        super()._set_up(tracker)
        self._seen = Seen()
        self._forget_source()

    def _forget_source(self) -> None:
        self._latest: _Reading | None = None
        self._planned: _Reading | None = None
        """What the running or the last pass was planned from. Asking for the length between epochs leaves it alone."""

    @property
    def dataset(self) -> Any:
        return self.iterator.dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self.iterator.dataset = dataset

    def _belongs_to_iterator(self, name: str) -> bool:
        """Whether a script that was written for the bare iterator means the iterator's attribute by this name."""
        is_own = name.startswith("_") or name in vars(self) or object_state.definer(type(self), name) is not None
        if is_own or "iterator" not in vars(self):
            return False
        if name in _NOT_THE_ITERATORS:
            raise AttributeError(f"a TorchtextLoader has no attribute {name!r}. {_NOT_THE_ITERATORS[name]}")
        return hasattr(self.iterator, name)

    if not TYPE_CHECKING:  # so that type checkers go on reporting a misspelt name

        def __getattr__(self, name: str) -> Any:
            if self._belongs_to_iterator(name):
                return getattr(self.iterator, name)
            raise AttributeError(f"neither a TorchtextLoader nor its .iterator has an attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "iterator":
            _check_iterator(value)
        if not self._belongs_to_iterator(name):
            super().__setattr__(name, value)
        elif name == "repeat" and value:
            raise UsageError("a TorchtextLoader's epochs always end. To repeat it, loop over it again.")
        else:
            setattr(self.iterator, name, value)

    def _makes_new_batches(self) -> bool:
        return self._transform is None

    def _read(self) -> _Reading:
        iterator, earlier = self.iterator, self._latest
        require_int("the iterator's batch_size", iterator.batch_size, 1)
        columns = {} if earlier is None else earlier.corpus.columns
        corpus = Corpus(iterator, columns if self._cache else None)
        epochs: ExampleEpochs | StreamEpochs
        if stock_class(iterator, "BPTTIterator"):
            epochs = StreamEpochs(iterator, corpus, self._drop_last)
            self._advise_on_unused_text(corpus)
        else:
            epochs = ExampleEpochs(iterator, corpus, self._rows(corpus), self._drop_last, earlier and earlier.epochs)
        self._latest = _Reading(corpus, epochs, _outline(iterator))
        return self._latest

    def _reading(self, refresh: bool = False) -> _Reading:
        if refresh or self._planned is None:
            self._planned = self._read()
        return self._planned

    def _is_in_a_pass(self) -> bool:
        cursor = self._tracker.cursor
        return cursor.running and not cursor.finished

    def _advise_on_unused_text(self, corpus: Corpus) -> None:
        words, streams = len(corpus.examples[0].text), self.iterator.batch_size
        if words <= streams:
            self._seen.warn_once(
                f"the BPTTIterator's text is unused: {words} word(s) are too few to give each of {streams} streams "
                "an input and a target. Give it a smaller batch_size."
            )
        elif unused := [name for name in corpus.fields if name != "text"]:
            self._seen.warn_once(f"a BPTTIterator uses only the field 'text', and not {', '.join(map(repr, unused))}.")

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
        self._seen.warn_once(message)
        return rows

    def _plan(self, refresh: bool = False) -> ExampleEpochs | StreamEpochs:
        return self._reading(refresh).epochs

    def __len__(self) -> int:
        """The number of batches that this rank gets, which is the same in every epoch unless the data changes."""
        # A loop may ask on every step, so the examples are read again only where that could change the answer.
        reading = self._latest
        if reading is None or reading.outline != _outline(self.iterator) or self._length_may_have_changed(reading):
            reading = self._read()
        return reading.epochs.steps(self._tracker.find_ranks().world_size)

    def _length_may_have_changed(self, reading: _Reading) -> bool:
        counts_rows = isinstance(reading.epochs, ExampleEpochs) and reading.epochs.is_vectorised
        follows_from_the_outline = counts_rows and self._on_empty != "skip"
        return not follows_from_the_outline and not self._is_in_a_pass()

    def rows(self) -> list[list[int]]:
        has_begun = self._tracker.epochs.position.next is Next.NEXT_EPOCH
        self._plan(refresh=not has_begun)
        return super().rows()

    def _settings(self) -> dict[str, Any]:
        names = ("batch_size", "bptt_len", "shuffle", "sort", "sort_within_batch")
        settings = {name: int(getattr(self.iterator, name, 0) or 0) for name in names}
        return settings | {
            "iterator": type(self.iterator).__name__ + " with its own shuffler" * has_own_shuffler(self.iterator),
            "batch_size_fn": self.iterator.batch_size_fn is not None,
            "drop_last": bool(self._drop_last),
            "skips empty examples": self._on_empty == "skip",
        }

    def _data(self, for_ranks: bool = False) -> dict[str, Any]:
        corpus = self._for_a_state().corpus
        # With `cache=False`, examples that change from epoch to epoch do not stand in the way of a resume.
        return corpus.vocabularies | (corpus.contents if self._cache or for_ranks else {})

    def _for_a_state(self) -> _Reading:
        return self._reading() if self._is_in_a_pass() else self._read()

    def _epoch_digest(self, cursor: Cursor) -> str:
        """`sort_key` and `batch_size_fn` decide the plan too, and `data` cannot see what they read."""
        return self._plan().order(self._tracker.chosen_seed, cursor)

    def _identity(self, cursor: Cursor) -> dict[str, Any]:
        order = {"order": self._epoch_digest(cursor)} if cursor.is_in_mid_epoch else {}
        return super()._identity(cursor) | order

    def _adopt(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        seed_before = self._tracker.seed.value
        self._plan(refresh=True)
        super()._adopt(state, cursor)
        if "order" in state and cursor.is_in_mid_epoch and state["order"] != self._epoch_digest(cursor):
            self._tracker.seed.value = seed_before
            raise BatchMoveError(
                "cannot load this state: the loader that saved it put other examples together in this epoch, so its "
                "sort_key, its batch_size_fn or the examples' lengths differ.\n"
                "Build the loader as it was, or load only the model's weights and start a new epoch."
            )

    def _device(self) -> Any:
        return None if self._tracker.builds_on_host else self.iterator.device

    def _batches(self, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        batches = self._plan().batches(self._tracker.chosen_seed, cursor, ranks, self._device)
        # Not `map`, which would take a StopIteration from the transform for the epoch's end.
        return batches if self._transform is None else (self._transform(batch) for batch in batches)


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
