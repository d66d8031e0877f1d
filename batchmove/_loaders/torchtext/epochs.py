"""The epochs of each kind of torchtext iterator: how many steps, and which batch goes where."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, warn
from batchmove._integrations.torchtext.classes import is_stock, stock_class
from batchmove._integrations.torchtext.dataset_view import DatasetView
from batchmove._loaders import plan
from batchmove._loaders.base import reseeded, seeded
from batchmove._loaders.plan import Rows
from batchmove._loaders.position import Cursor
from batchmove._loaders.ranks import Ranks
from batchmove._loaders.torchtext import columns
from batchmove._loaders.torchtext.corpus import Corpus, list_rows

_PROBES = 3
_TRIES = 16


class ExampleEpochs:
    """`Iterator`, `BucketIterator` and their subclasses: every example is in one batch."""

    def __init__(self, iterator: Any, corpus: Corpus, rows: Rows, drop_last: bool) -> None:
        self._iterator, self._corpus, self._rows, self._drop_last = iterator, corpus, rows, drop_last
        self._stock = is_stock(iterator, "create_batches", "data", "init_epoch")
        self._shuffles = bool(iterator.shuffle) and not (self._stock and iterator.sort)
        self._vectorised = self._stock and iterator.batch_size_fn is None
        self._mine: list[Rows] = []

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
        """The shuffle that fixes the number of steps. A trainer asks for that once, but a token budget gives
        each shuffle its own number of batches."""
        varies = not self._vectorised and (self._shuffles or not self._stock)
        probes = (self._make(plan.generator(0, probe)) for probe in range(_PROBES if varies else 1))
        return min(probes, key=len) if self._drop_last else max(probes, key=len)

    def _steps(self, batches: int, world_size: int) -> int:
        return batches // world_size if self._drop_last else math.ceil(batches / world_size)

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

    def _deal(self, seed: int, cursor: Cursor, world_size: int) -> plan.Deal:
        stretches = [*cursor.earlier, (world_size, 0)]
        batches = self._epoch(seed, cursor.epoch, stretches[0][0])
        for index, (size, done) in enumerate(stretches):
            steps = self._steps(len(batches), size) if index else self.steps(size)
            if len(batches) > steps * size:
                by_budget = self._iterator.batch_size_fn is not None
                batches = (
                    plan.keep_fullest(batches, steps * size, self._corpus.lengths)
                    if by_budget
                    else batches[: steps * size]
                )
            rng = plan.generator(seed, cursor.epoch, _TRIES + 1, index) if self._shuffles else None
            deal = plan.deal(batches, size, steps, self._corpus.lengths, rng)
            batches = deal.rest(done)
        return deal

    def steps_left(self, seed: int, cursor: Cursor, world_size: int) -> int:
        return len(self._deal(seed, cursor, world_size).steps)

    def batches(self, seed: int, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        deal = self._deal(seed, cursor, ranks.world_size)
        if deal.repeats:
            warn(
                f"there are too few examples to give each of {ranks.world_size} ranks {len(deal.steps)} batch(es), "
                f"even at one example a batch, so {deal.repeats} example(s) are repeated in this epoch. Use fewer "
                "ranks, a larger batch size, or drop_last=True."
            )
        cursor.steps = len(deal.steps)
        self._mine = [step[ranks.rank] for step in deal.steps]
        for rows in self._mine[cursor.step :]:
            yield self._corpus.batch(self._ordered(rows), self._iterator.device)

    def _ordered(self, rows: Rows) -> Rows:
        if not self._iterator.sort_within_batch or len(rows) == 1:
            return rows
        return rows[::-1] if self._iterator.sort else rows[(-self._keys[rows]).argsort(kind="stable")]

    def origin(self, step: int) -> str:
        return f"dataset {list_rows(self._ordered(self._mine[step]).tolist())}"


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
        self._mine = range(0)

    @functools.cached_property
    def _streams(self) -> Any:
        field = columns.private_field(self._corpus.fields["text"], {})
        padding = [field.pad_token] * (self._length * self._iterator.batch_size - len(self._text))
        return field.numericalize([[*self._text, *padding]]).view(self._iterator.batch_size, -1)

    def steps(self, world_size: int) -> int:
        windows: float = max(0, self._length - 1) / self._iterator.bptt_len
        return math.floor(windows) if self._drop_last else math.ceil(windows)

    def steps_left(self, seed: int, cursor: Cursor, world_size: int) -> int:
        return self.steps(world_size) - sum(steps for _, steps in cursor.earlier)

    def batches(self, seed: int, cursor: Cursor, ranks: Ranks) -> Iterator[Any]:
        count, window = self._iterator.batch_size, self._iterator.bptt_len
        if count < ranks.world_size:
            warn(
                f"the BPTTIterator has {count} stream(s) for {ranks.world_size} ranks, so some ranks repeat "
                f"another's stream. Give it a batch_size of at least {ranks.world_size}."
            )
            self._mine = range(ranks.rank % count, ranks.rank % count + 1)
        else:
            self._mine = range(ranks.rank * count // ranks.world_size, (ranks.rank + 1) * count // ranks.world_size)
        mine, field = self._mine, self._corpus.fields["text"]
        view = DatasetView(self._corpus.dataset, {"text": field, "target": field})
        cursor.steps = self.steps_left(seed, cursor, ranks.world_size)
        self._first = self.steps(ranks.world_size) - cursor.steps

        def window_at(start: int, stop: int) -> Any:
            tokens = self._streams[mine.start : mine.stop, start:stop]
            tokens = tokens if field.batch_first else tokens.t()
            return tokens.new_empty(tokens.shape, device=self._iterator.device).copy_(tokens)

        for step in range(self._first + cursor.step, self._first + cursor.steps):
            start, stop = step * window, min((step + 1) * window, self._length - 1)
            state = {"batch_size": len(mine), "dataset": view, "fields": ["text", "target"]}
            yield object_state.assign(
                self._corpus.batch_class(),
                state | {"text": window_at(start, stop), "target": window_at(start + 1, stop + 1)},
            )

    def origin(self, step: int) -> str:
        start = (self._first + step) * self._iterator.bptt_len
        return f"streams {self._mine.start} to {self._mine.stop - 1}, from token {start} of each"
