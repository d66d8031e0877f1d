"""Make one field of a batch from the examples' values for it.

torchtext pads and encodes each batch word by word, in every epoch. For a stock Field, a `Column` encodes all the
examples once, into a flat array, and pads many batches at a time with NumPy. Wherever that might give another
result, the loader calls the Field's own `process`, as torchtext does.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._epochs.plan import Rows
from batchmove._torchtext.loader.snapshots import Snapshot, gives_unk_for_unknown_words, is_predictable
from batchmove._torchtext.objects import stock_class


@contextlib.contextmanager
def borrowed(field: Any) -> Iterator[Any]:
    """The Field, to be used without the side effects that torchtext's own methods have on it.

    They add each unknown word to `stoi`, and those of a NestedField overwrite its options while they work.
    """
    if stock_class(field, "NestedField"):
        field = object_state.clone(field, nesting_field=object_state.clone(field.nesting_field))
    vocab = getattr(getattr(field, "nesting_field", field), "vocab", None)
    stoi: Any = getattr(vocab, "stoi", None)
    if not gives_unk_for_unknown_words(stoi):
        yield field
        return
    known, unk = len(stoi), stoi.default_factory()
    try:
        yield field
    finally:
        for word in list(itertools.islice(reversed(stoi), max(0, len(stoi) - known))):
            if stoi[word] == unk:
                del stoi[word]


def process(field: Any, values: list[Any], device: Any) -> Any:
    """What torchtext puts in a batch for these values."""
    if _are_feature_arrays(field, values):
        return torch.tensor(np.array(values), dtype=field.dtype, device=device)  # torch is slow on a list of arrays
    with borrowed(field) as usable:
        return usable.process(values, device=device)


def _are_feature_arrays(field: Any, values: list[Any]) -> bool:
    """Whether torchtext would only stack them. They are not encoded beforehand, since they can change in place."""
    if type(values[0]) is not np.ndarray or not is_predictable(field):
        return False
    only_converts = not (field.sequential or field.use_vocab or field.include_lengths)
    if not only_converts or field.dtype not in (torch.float32, torch.float64, torch.int64):
        return False
    is_exact = values[0].dtype.kind in ("fiub" if field.dtype.is_floating_point else "i")
    return is_exact and set(map(type, values)) == {np.ndarray}


def lengths_of(values: list[Any]) -> Rows:
    try:
        return np.fromiter(map(len, values), np.int64, len(values))
    except TypeError:  # for the Field to deal with, or to fail on
        return np.array([len(value) if isinstance(value, Sized) else value is not None for value in values], np.int64)


class Column:
    """What has been worked out from a snapshot. It is kept from epoch to epoch, for as long as that matches."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.has_lasted_an_epoch = False
        """Until it has, each batch's examples are compared with the snapshot, since the script may be editing them."""
        self.streams: dict[int, torch.Tensor] = {}
        """A BPTTIterator's encoded text, by the number of streams that it is cut into."""

    @functools.cached_property
    def lengths(self) -> Rows:
        return lengths_of(self.snapshot.values)

    @functools.cached_property
    def encoded(self) -> "_Scalars | _Sequences | None":
        """It reads the Field, so ask for it only while the snapshot matches."""
        try:
            with borrowed(self.snapshot.field) as field:
                if field.sequential:
                    return _Sequences(field, self.snapshot.values, self.lengths)
                return _Scalars(field, self.snapshot.values)
        except Exception:
            return None  # The Field will cope, or will raise this again for one batch, where we can name the examples.


class _Scalars:
    def __init__(self, field: Any, values: list[Any]) -> None:
        self._values = field.numericalize(values).numpy()

    def batches(self, rows: Rows, parts: list[slice]) -> Iterator[torch.Tensor]:
        """The field on the host, for each batch `rows[part]`."""
        return _tensors(self._values[rows], parts)


def _tensors(array: Any, parts: list[slice]) -> Iterator[torch.Tensor]:
    return map(torch.from_numpy, map(array.__getitem__, parts))


class _Sequences:
    """All the token ids in one array, already truncated and with their first and last tokens.

    Each example has one pad token on either side. An index that is clamped to those pads the example to any width.
    """

    def __init__(self, field: Any, values: list[Any], lengths: Rows) -> None:
        self._field = field
        before, after = ([] if token is None else [token] for token in (field.init_token, field.eos_token))
        extra = len(before) + len(after)
        rows: Any = values
        if field.fix_length is not None:
            room = field.fix_length - extra
            if room <= 0:
                raise ValueError("torchtext's slicing gives this its own meaning")
            lengths = np.minimum(lengths, room)
            rows = (row[-room:] if field.truncate_first else row[:room] for row in values)
        if extra:
            rows = itertools.chain.from_iterable((before, row, after) for row in rows)
        self._lengths = lengths = lengths + extra
        tokens = itertools.chain(itertools.chain.from_iterable(rows), [field.pad_token])
        ids = self._encode(tokens, int(lengths.sum()) + 1)
        self._ids = np.insert(ids, np.cumsum(lengths) - lengths, ids[-1])
        self._pads_after = np.cumsum(lengths + 1)
        self._out_lengths = torch.tensor(lengths.tolist(), dtype=field.dtype).numpy()  # as torchtext has it

    def _encode(self, tokens: Any, count: int) -> Any:
        field = self._field
        if field.use_vocab:
            tokens = map(field.vocab.stoi.__getitem__, tokens)
            if field.dtype is torch.int64:
                return np.fromiter(tokens, np.int64, count)
        elif field.dtype not in field.dtypes:
            raise ValueError("torchtext refuses this dtype")
        # Through torch.tensor, which decides how a number is converted, a slice at a time to bound the memory.
        ids = torch.empty(count, dtype=field.dtype).numpy()
        for start in range(0, count, 1 << 14):
            piece = torch.tensor(list(itertools.islice(tokens, 1 << 14)), dtype=field.dtype)
            if piece.ndim != 1:
                raise ValueError("the tokens are themselves sequences")
            ids[start : start + len(piece)] = piece.numpy()
        return ids

    def batches(self, rows: Rows, parts: list[slice]) -> Iterator[Any]:
        """The field on the host, for each batch `rows[part]`."""
        field = self._field
        longest = np.maximum.reduceat(self._lengths[rows], [part.start for part in parts]).tolist()
        batches_by_shape = collections.defaultdict(list)
        for index, part in enumerate(parts):
            batches_by_shape[part.stop - part.start, field.fix_length or longest[index]].append(index)
        order = list(itertools.chain.from_iterable(batches_by_shape.values()))
        by_shape = np.concatenate([rows[parts[index]] for index in order])
        ends, used = self._pads_after[by_shape], 0
        starts = ends - self._lengths[by_shape]
        arrays: dict[int, Any] = {}
        for (size, width), indices in batches_by_shape.items():
            group = slice(used, used + size * len(indices))
            used = group.stop
            arrays.update(zip(indices, self._padded(starts[group], ends[group], size, width), strict=True))
        tokens = map(torch.from_numpy, map(arrays.__getitem__, range(len(parts))))
        return zip(tokens, _tensors(self._out_lengths[rows], parts), strict=True) if field.include_lengths else tokens

    def _padded(self, starts: Rows, ends: Rows, size: int, width: int) -> Any:
        """The ids of several batches of one shape, stacked, from where each of their examples starts and ends."""
        places, shape = (np.arange(width), (-1, size, 1))
        if not self._field.batch_first:
            places, shape = places[:, None], (-1, 1, size)
        starts, ends = starts.reshape(shape), ends.reshape(shape)
        if self._field.pad_first:
            return self._ids.take(np.maximum(places + (ends - width), starts - 1))
        index = places + starts
        return self._ids.take(np.minimum(index, ends, out=index))
