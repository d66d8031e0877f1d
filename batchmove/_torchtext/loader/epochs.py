"""The epochs of each kind of torchtext iterator: how many steps, and which batch goes where.

Each object here plans from the options and the examples as they were when it was made. The loader makes a new one for
each epoch, and hands it the last one, from which it takes what has provably not changed.
"""

import collections
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import type_name
from batchmove._epochs import plan
from batchmove._epochs.plan import Rows
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._epochs.row_epochs import RowEpochs
from batchmove._epochs.seeding import seeded
from batchmove._torchtext.batch import DatasetView
from batchmove._torchtext.loader.columns import borrowed
from batchmove._torchtext.loader.corpus import Corpus
from batchmove._torchtext.loader.sort_keys import SortKeys
from batchmove._torchtext.objects import has_own_shuffler, is_stock, reseeded, stock_class

_PROBES = 3
_TRIES = 16
_BATCHES_AT_ONCE, _TOKENS_AT_ONCE = 512, 250_000
"""Batches are padded together, which spreads the cost of NumPy's calls. These bound the memory that it takes."""


class ExampleEpochs(RowEpochs):
    """`Iterator`, `BucketIterator` and their subclasses: every example is in one batch."""

    def __init__(self, iterator: Any, corpus: Corpus, rows: Rows, drop_last: bool, earlier: object) -> None:
        self._iterator, self._corpus, self._rows = object_state.clone(iterator), corpus, rows
        self._stock = is_stock(iterator, "create_batches", "data", "init_epoch")
        self.is_vectorised = self._stock and iterator.batch_size_fn is None and not has_own_shuffler(iterator)
        """Whether we form the batches ourselves. Their number then follows from the number of rows."""
        shuffles = bool(iterator.shuffle) and not (self._stock and iterator.sort)
        super().__init__(shuffles=shuffles, drop_last=drop_last, has_budget=iterator.batch_size_fn is not None)
        self._sort_keys: SortKeys = earlier._sort_keys if isinstance(earlier, ExampleEpochs) else SortKeys()
        self._probes: list[list[Rows]] = earlier._probes if isinstance(earlier, ExampleEpochs) else []
        self._key_seed = 0
        self._keys_found: Rows | None = None
        self._last_epoch: tuple[Any, list[Rows]] = (None, [])
        self._last_order: tuple[Any, str] = (None, "")

    @property
    def _lengths(self) -> Rows:
        return self._corpus.lengths

    @property
    def _keys(self) -> Rows:
        """Integers that order the examples as `sort_key` does, in the epoch that was planned last."""
        if self._keys_found is None:
            with seeded(self._key_seed):  # a key may add noise, which must be the same on every rank
                self._keys_found = self._sort_keys.find(self._iterator.sort_key, self._corpus, self._rows)
        return self._keys_found

    def _make(self, rng: np.random.Generator) -> list[Rows]:
        iterator, rows = self._iterator, self._rows
        if not self.is_vectorised:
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
        examples = [*map(self._corpus.examples.__getitem__, rows)]
        is_plain = is_stock(dataset, "__getitem__", "__len__", "__iter__")
        blank = object_state.blank(type(dataset) if is_plain else self._corpus.torchtext.Dataset, {})
        dataset = object_state.assign(blank, vars(dataset) | {"examples": examples})
        made, numbers = _run_an_epoch(self._iterator, seed, dataset=dataset)
        if numbers and (counters := _run_an_epoch(self._iterator, seed, dataset=dataset, **numbers)[1]):
            raise BatchMoveError(
                f"{type_name(self._iterator)} carries its attribute {min(counters)!r} from one epoch to the next, but "
                "TorchtextLoader plans each epoch from the seed alone. Set that attribute from your training loop, "
                "or wrap the iterator in IterableLoader instead."
            )
        row_of = _row_finder(examples, rows)
        try:
            return [np.array([*map(row_of, batch)]) for batch in made]
        except KeyError:
            raise BatchMoveError(
                f"create_batches of {type_name(self._iterator)} makes examples that are not in its Dataset, so "
                "they cannot be dealt out. Wrap the iterator in IterableLoader instead."
            ) from None

    @functools.cached_property
    def _reference(self) -> list[Rows]:
        """The shuffle that fixes the number of steps.

        With a token budget one shuffle may give 40 batches and the next 41, but a trainer asks for the length once.
        """
        varies = not self.is_vectorised and (self._shuffles or not self._stock)
        first = self._make(plan.generator(0, 0))
        if not varies:
            return first
        # The user's functions may depend on anything. If they batch one shuffle as before, the others are kept too.
        if not self._probes or not _are_same_batches(first, self._probes[0]):
            self._probes = [first, *(self._make(plan.generator(0, probe)) for probe in range(1, _PROBES))]
        return min(self._probes, key=len) if self._drop_last else max(self._probes, key=len)

    def steps(self, world_size: int) -> int:
        if not self.is_vectorised:
            return self._steps(len(self._reference), world_size)
        return self._steps(self._steps(len(self._rows), self._iterator.batch_size), world_size)

    def _epoch(self, seed: int, epoch: int, world_size: int) -> list[Rows]:
        if self._last_epoch[0] != (seed, epoch, world_size):
            self._key_seed, self._keys_found = plan.derived_seed(seed, epoch, 0, 1), None
            self._last_epoch = (seed, epoch, world_size), self._fitting_epoch(seed, epoch, world_size)
        return self._last_epoch[1]

    def _fitting_epoch(self, seed: int, epoch: int, world_size: int) -> list[Rows]:
        """A shuffle whose batches fit the number of steps."""
        count = self.steps(world_size) * world_size
        for attempt in range(_TRIES):
            batches = self._make(plan.generator(seed, epoch, attempt))
            if len(batches) >= count if self._drop_last else len(batches) <= count:
                return batches
        order = plan.generator(seed, epoch, _TRIES).permutation(len(self._reference))
        return [self._reference[index] for index in order]

    def order(self, seed: int, cursor: Cursor) -> str:
        """A digest of which rows each rank gets in each step of the cursor's epoch."""
        key = seed, cursor.epoch, tuple(cursor.earlier), cursor.world_size
        if key != self._last_order[0]:
            batches = self._deal(seed, cursor, cursor.world_size).batches
            numbers = np.concatenate([np.array([*map(len, batches)], np.int64), *batches])
            self._last_order = key, hashlib.blake2b(numbers.astype("<i8").tobytes(), digest_size=8).hexdigest()
        return self._last_order[1]

    def batches(self, seed: int, cursor: Cursor, ranks: Ranks, device: Callable[[], Any]) -> Iterator[Any]:
        share = self.open(seed, cursor, ranks)[cursor.step :]
        tokens_a_batch = 1 + self._lengths.sum() // max(1, len(share) + cursor.step) // ranks.world_size
        count = min(_BATCHES_AT_ONCE, 1 + _TOKENS_AT_ONCE // int(tokens_a_batch))
        for start in range(0, len(share), count):
            some = share[start : start + count]
            sizes = [*map(len, some)]
            if min(sizes) == max(sizes):
                rows = self.in_batch_order(np.concatenate(some).reshape(len(some), -1)).ravel()
            else:
                rows = np.concatenate([*map(self.in_batch_order, some)])
            batches = self._corpus.batches(rows, sizes, device)
            yield from itertools.islice(batches, len(some) - 1)
            last = next(batches)
            if start + count >= len(share):
                self._corpus.end_epoch()  # now, since a trainer does not ask for a batch after the last
            yield last

    def in_batch_order(self, rows: Rows) -> Rows:
        """The rows of one batch, or of several along the last axis, as `sort_within_batch` arranges them."""
        if not self._iterator.sort_within_batch or rows.shape[-1] == 1:
            return rows
        if self._iterator.sort:
            return rows[..., ::-1]
        return np.take_along_axis(rows, (-self._keys[rows]).argsort(kind="stable"), -1)


def _row_finder(examples: list[Any], rows: list[int]) -> Callable[[int], int]:
    """A function from an example's id to its row. An object that is in the dataset twice gets each row in turn."""
    row_by_id = dict(zip(map(id, examples), rows, strict=True))
    if len(row_by_id) == len(rows):
        return row_by_id.__getitem__
    rows_by_id = collections.defaultdict(list)
    for row, example in zip(rows, examples, strict=True):
        rows_by_id[id(example)].append(row)
    turns = {key: itertools.cycle(own) for key, own in rows_by_id.items()}
    return lambda key: next(turns[key])


def _run_an_epoch(iterator: Any, seed: int, **changes: Any) -> tuple[list[list[int]], dict[str, Any]]:
    """The ids of each batch's examples, from a copy of the iterator; and the numbers that a subclass changed on it."""
    iterator = reseeded(iterator, seed, **changes)
    before = dict(vars(iterator))
    with seeded(seed):
        iterator.init_epoch()
        # torchtext gives an empty batch before an example that is over the budget.
        made = [list(map(id, batch)) for batch in iterator.batches if len(batch)]
    numbers = {name: value for name, value in vars(iterator).items() if type(value) in (int, float)}
    ours = {name: value for name, value in numbers.items() if name not in ("iterations", "_iterations_this_epoch")}
    return made, {name: value for name, value in ours.items() if value != before.get(name)}


def _are_same_batches(ours: list[Rows], theirs: list[Rows]) -> bool:
    if [*map(len, ours)] != [*map(len, theirs)]:
        return False
    return not ours or np.array_equal(np.concatenate(ours), np.concatenate(theirs))


class StreamEpochs:
    """`BPTTIterator`: one text, cut into `batch_size` streams that are read side by side.

    A rank gets whole streams, so the hidden state that it carries from step to step stays valid.
    """

    def __init__(self, iterator: Any, corpus: Corpus, drop_last: bool) -> None:
        if "text" not in corpus.fields or not corpus.examples:
            raise BatchMoveError("a BPTTIterator needs a Dataset with one example, whose field is named 'text'.")
        if len(corpus.examples) > 1:
            raise BatchMoveError(
                f"a BPTTIterator reads only the first example, but its Dataset has {len(corpus.examples):,}. Join "
                "them into one: dataset.examples = [Example.fromlist([[word for example in dataset for word in "
                "example.text]], [('text', RawField())])]."
            )
        self._iterator, self._corpus, self._drop_last = object_state.clone(iterator), corpus, drop_last
        self._text = corpus.examples[0].text
        self._length = math.ceil(len(self._text) / iterator.batch_size)
        self._most_windows = math.inf if is_stock(iterator, "__len__") else len(iterator)

    @functools.cached_property
    def _streams(self) -> Any:
        count, column = self._iterator.batch_size, self._corpus.columns.get("text")
        if column is not None and count in column.streams:
            return column.streams[count]
        with borrowed(self._corpus.fields["text"]) as field:
            padding = [field.pad_token] * (self._length * count - len(self._text))
            streams = field.numericalize([[*self._text, *padding]]).view(count, -1)
        if column is not None:
            column.streams = {count: streams}
        return streams

    def steps(self, world_size: int) -> int:
        windows: float = min(max(0, self._length - 1) / self._iterator.bptt_len, self._most_windows)
        return math.floor(windows) if self._drop_last else math.ceil(windows)

    def order(self, seed: int, cursor: Cursor) -> str:
        return f"{self._iterator.batch_size} streams of {self._length}, in windows of {self._iterator.bptt_len}"

    def steps_in_stretch(self, seed: int, cursor: Cursor) -> int:
        return self.steps(cursor.world_size) - self._first_window(cursor)

    def samples_before(self, seed: int, cursor: Cursor, rank: int) -> int:
        """A window has a sample for each of this rank's streams."""
        streams: int = self._iterator.batch_size
        return max(1, (rank + 1) * streams // cursor.world_size - rank * streams // cursor.world_size)

    @staticmethod
    def _first_window(cursor: Cursor) -> int:
        return sum(steps for _, steps in cursor.earlier)

    def _streams_of(self, rank: int, world_size: int) -> range:
        count = self._iterator.batch_size
        if count < world_size:
            return range(rank % count, rank % count + 1)
        return range(rank * count // world_size, (rank + 1) * count // world_size)

    def batches(self, seed: int, cursor: Cursor, ranks: Ranks, device: Callable[[], Any]) -> Iterator[Any]:
        window = self._iterator.bptt_len
        if ranks.rank >= self._iterator.batch_size:  # there are too few streams, so this rank repeats another's
            cursor.own_steps = 0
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
                self._corpus.torchtext.Batch(),
                state | {"text": window_at(start, stop), "target": window_at(start + 1, stop + 1)},
            )

    def describe(self, seed: int, cursor: Cursor, rank: int) -> str:
        mine = self._streams_of(rank, cursor.world_size)
        start = (self._first_window(cursor) + cursor.step - 1) * self._iterator.bptt_len
        return f"streams {mine.start} to {mine.stop - 1}, from token {start} of each"
