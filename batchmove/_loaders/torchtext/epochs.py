"""The epochs of each kind of torchtext iterator: how many steps, and which batch goes where."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, warn
from batchmove._integrations.torchtext.classes import is_stock, stock_class
from batchmove._integrations.torchtext.dataset_view import DatasetView
from batchmove._loaders import plan
from batchmove._loaders.plan import Rows
from batchmove._loaders.positions import Cursor
from batchmove._loaders.ranks import Ranks
from batchmove._loaders.row_epochs import RowEpochs
from batchmove._loaders.seeding import seeded
from batchmove._loaders.torchtext import columns
from batchmove._loaders.torchtext.corpus import Corpus
from batchmove._loaders.torchtext.iterators import reseeded

_PROBES = 3
_TRIES = 16


class ExampleEpochs(RowEpochs):
    """`Iterator`, `BucketIterator` and their subclasses: every example is in one batch."""

    def __init__(self, iterator: Any, corpus: Corpus, rows: Rows, drop_last: bool) -> None:
        self._iterator, self._corpus, self._rows = iterator, corpus, rows
        self._stock = is_stock(iterator, "create_batches", "data", "init_epoch")
        self._vectorised = self._stock and iterator.batch_size_fn is None
        shuffles = bool(iterator.shuffle) and not (self._stock and iterator.sort)
        super().__init__(shuffles=shuffles, drop_last=drop_last, has_budget=iterator.batch_size_fn is not None)

    @property
    def _lengths(self) -> Rows:
        return self._corpus.lengths

    @functools.cached_property
    def _keys(self) -> Rows:
        """Integers that order the examples as `sort_key` does."""
        keys = np.zeros(len(self._corpus.examples), np.int64)
        examples, key = map(self._corpus.examples.__getitem__, self._rows.tolist()), self._iterator.sort_key
        found: list[Any] = []
        try:
            found.extend(examples if key is None else map(key, examples))
        except Exception as error:
            error.add_note(f"batchmove: raised by sort_key on the dataset's row {self._rows[len(found)]}.")
            raise
        keys[self._rows] = self._ranked(found)
        return keys

    @staticmethod
    def _ranked(keys: list[Any]) -> Rows:
        if set(map(type, keys)) <= {int} and max(map(abs, keys), default=0) < 2**62:
            return np.array(keys, np.int64)
        try:
            order = sorted(range(len(keys)), key=keys.__getitem__)
        except TypeError as error:
            raise BatchMoveError(
                f"the iterator sorts, but its examples cannot be compared ({error}). Give it a sort_key, such "
                "as lambda example: len(example.text), or pass sort=False."
            ) from error
        ranks = np.zeros(len(keys), np.int64)
        ranks[order[1:]] = np.cumsum([keys[a] < keys[b] for a, b in itertools.pairwise(order)])
        return ranks

    def _make(self, rng: np.random.Generator) -> list[Rows]:
        iterator, rows = self._iterator, self._rows
        if not self._vectorised:
            batches = self._ask_iterator(int(rng.integers(2**63)))
        elif iterator.sort:
            batches = plan.make_batches(
                rows[np.argsort(self._keys[rows], kind="stable")], iterator.batch_size, None, None
            )
        else:
            pools = iterator.sort_within_batch and stock_class(iterator, "BucketIterator")
            order, shuffle = (rng.permutation(rows), rng) if iterator.shuffle else (rows, None)
            batches = plan.make_batches(order, iterator.batch_size, self._keys if pools else None, shuffle)
        if self._drop_last and iterator.batch_size_fn is None:
            return [batch for batch in batches if len(batch) >= iterator.batch_size]
        return batches

    def _ask_iterator(self, seed: int) -> list[Rows]:
        """Run the user's own batching, on copies, and note which rows it puts together."""
        rows, dataset = self._rows.tolist(), self._corpus.dataset
        examples = [self._corpus.examples[row] for row in rows]
        places = collections.defaultdict(list)
        for row, example in zip(rows, examples, strict=True):
            places[id(example)].append(row)
        turns = {key: itertools.cycle(own) for key, own in places.items() if len(own) > 1}  # oversampled objects
        cls = type(dataset) if is_stock(dataset, "__getitem__", "__len__") else stock_class(dataset, "Dataset")
        dataset = object_state.assign(object_state.blank(cls, {}), vars(dataset) | {"examples": examples})
        iterator = reseeded(self._iterator, seed, dataset=dataset)
        with seeded(seed):
            iterator.init_epoch()
            # torchtext gives an empty batch before an example that is over the budget.
            made = [list(map(id, batch)) for batch in iterator.batches if len(batch)]
        if not all(key in places for batch in made for key in batch):
            raise BatchMoveError(
                f"create_batches of {type(iterator).__name__} makes examples that are not in its Dataset, so "
                "they cannot be dealt out. Wrap the iterator in IterableLoader instead."
            )
        return [np.array([next(turns[k]) if k in turns else places[k][0] for k in batch]) for batch in made]

    @functools.cached_property
    def _reference(self) -> list[Rows]:
        """The shuffle that fixes the number of steps.

        With a token budget one shuffle may give 40 batches and the next 41, but a trainer asks for the length once.
        """
        varies = not self._vectorised and (self._shuffles or not self._stock)
        probes = (self._make(plan.generator(0, probe)) for probe in range(_PROBES if varies else 1))
        return min(probes, key=len) if self._drop_last else max(probes, key=len)

    def steps(self, world_size: int) -> int:
        if not self._vectorised:
            return self._steps(len(self._reference), world_size)
        return self._steps(self._steps(len(self._rows), self._iterator.batch_size), world_size)

    def _epoch(self, seed: int, epoch: int, world_size: int) -> list[Rows]:
        count = self.steps(world_size) * world_size
        for attempt in range(_TRIES):
            batches = self._make(plan.generator(seed, epoch, attempt))
            if len(batches) >= count if self._drop_last else len(batches) <= count:
                return batches
        order = plan.generator(seed, epoch, _TRIES).permutation(len(self._reference))
        return [self._reference[index] for index in order]

    def batches(self, seed: int, cursor: Cursor, ranks: Ranks, device: Callable[[], Any]) -> Iterator[Any]:
        for rows in self.open(seed, cursor, ranks)[cursor.step :]:
            yield self._corpus.batch(self.in_batch_order(rows), device())

    def in_batch_order(self, rows: Rows) -> Rows:
        if not self._iterator.sort_within_batch or len(rows) == 1:
            return rows
        return rows[::-1] if self._iterator.sort else rows[(-self._keys[rows]).argsort(kind="stable")]


class StreamEpochs:
    """`BPTTIterator`: one text, cut into `batch_size` streams that are read side by side.

    A rank gets whole streams, so the hidden state that it carries from step to step stays valid.
    """

    def __init__(self, iterator: Any, corpus: Corpus, drop_last: bool) -> None:
        if "text" not in corpus.fields or not corpus.examples:
            raise BatchMoveError("a BPTTIterator needs a Dataset with one example, whose field is named 'text'.")
        self._iterator, self._corpus, self._drop_last = iterator, corpus, drop_last
        self._text = corpus.examples[0].text
        self._length = math.ceil(len(self._text) / iterator.batch_size)

    @functools.cached_property
    def _streams(self) -> Any:
        field = columns.private_field(self._corpus.fields["text"], {})
        padding = [field.pad_token] * (self._length * self._iterator.batch_size - len(self._text))
        return field.numericalize([[*self._text, *padding]]).view(self._iterator.batch_size, -1)

    def steps(self, world_size: int) -> int:
        windows: float = max(0, self._length - 1) / self._iterator.bptt_len
        return math.floor(windows) if self._drop_last else math.ceil(windows)

    def steps_in_stretch(self, seed: int, cursor: Cursor) -> int:
        return self.steps(cursor.world_size) - self._first_window(cursor)

    @staticmethod
    def _first_window(cursor: Cursor) -> int:
        return sum(steps for _, steps in cursor.earlier)

    def _streams_of(self, rank: int, world_size: int) -> range:
        count = self._iterator.batch_size
        if count < world_size:
            return range(rank % count, rank % count + 1)
        return range(rank * count // world_size, (rank + 1) * count // world_size)

    def batches(self, seed: int, cursor: Cursor, ranks: Ranks, device: Callable[[], Any]) -> Iterator[Any]:
        count, window = self._iterator.batch_size, self._iterator.bptt_len
        if count < ranks.world_size:
            warn(
                f"the BPTTIterator has {count} stream(s) for {ranks.world_size} ranks, so some ranks repeat "
                f"another's stream. Give it a batch_size of at least {ranks.world_size}."
            )
        mine, field = self._streams_of(ranks.rank, ranks.world_size), self._corpus.fields["text"]
        view = DatasetView(self._corpus.dataset, {"text": field, "target": field})
        cursor.steps, first = self.steps_in_stretch(seed, cursor), self._first_window(cursor)

        def window_at(start: int, stop: int) -> Any:
            tokens = self._streams[mine.start : mine.stop, start:stop]
            tokens = tokens if field.batch_first else tokens.t()
            return tokens.new_empty(tokens.shape, device=device()).copy_(tokens)

        for step in range(first + cursor.step, first + cursor.steps):
            start, stop = step * window, min((step + 1) * window, self._length - 1)
            state = {"batch_size": len(mine), "dataset": view, "fields": ["text", "target"]}
            yield object_state.assign(
                self._corpus.batch_class(),
                state | {"text": window_at(start, stop), "target": window_at(start + 1, stop + 1)},
            )

    def describe(self, seed: int, cursor: Cursor, rank: int) -> str:
        mine = self._streams_of(rank, cursor.world_size)
        start = (self._first_window(cursor) + cursor.step - 1) * self._iterator.bptt_len
        return f"streams {mine.start} to {mine.stop - 1}, from token {start} of each"
