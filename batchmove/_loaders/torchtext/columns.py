"""Turn the examples' values for one Field into a batch: from flat arrays where that is exact, else by the Field."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._integrations.torchtext.classes import is_stock, stock_class
from batchmove._loaders.plan import Rows


def private_field(field: Any, copies: dict[int, Any]) -> Any:
    """A copy that may be used freely: `process` adds unknown words to `stoi`, and NestedField sets attributes."""
    changes = {}
    if (vocab := vars(field).get("vocab")) is not None and isinstance(getattr(vocab, "stoi", None), defaultdict):
        if id(vocab) not in copies:
            copies[id(vocab)] = vocab if _grows(vocab) else object_state.clone(vocab, stoi=copy.copy(vocab.stoi))
        changes["vocab"] = copies[id(vocab)]
    if "nesting_field" in vars(field):
        changes["nesting_field"] = private_field(field.nesting_field, copies)
    return object_state.clone(field, **changes)


def _grows(vocab: Any) -> bool:
    """Whether unknown words get their index from the user's own function, which may count on being called."""
    factory = getattr(vocab.stoi, "default_factory", None)
    return factory is not None and getattr(factory, "__name__", None) != "_default_unk_index"


class Processed:
    """The Field's own `process`, on the examples as they are now."""

    def __init__(self, name: str, field: Any, examples: Sequence[Any]) -> None:
        self._name, self._field, self._examples = name, field, examples

    def batch(self, rows: Rows, device: Any) -> Any:
        values = [getattr(self._examples[row], self._name) for row in rows.tolist()]
        return self._field.process(values, device=device)


class _Scalars:
    def __init__(self, field: Any, values: list[Any]) -> None:
        self._values = field.numericalize(values).numpy()

    def batch(self, rows: Rows, device: Any) -> Any:
        tensor = torch.from_numpy(self._values[rows])
        return tensor if device is None else tensor.to(device)


class _Sequences:
    """All the token ids in one array, already truncated and with their first and last tokens."""

    def __init__(self, field: Any, values: list[Any]) -> None:
        self._field = field
        before, after = ([] if token is None else [token] for token in (field.init_token, field.eos_token))
        extra = len(before) + len(after)
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        rows: Any = values
        if field.fix_length is not None:
            room = field.fix_length - extra
            if room <= 0:
                raise ValueError("torchtext's slicing gives this its own meaning")
            lengths = np.minimum(lengths, room)
            rows = (row[-room:] if field.truncate_first else row[:room] for row in values)
        if extra:
            rows = itertools.chain.from_iterable((before, row, after) for row in rows)
        self._lengths = lengths + extra
        self._starts = np.cumsum(self._lengths) - self._lengths
        count = int(self._lengths.sum())
        self._ids = self._encode(itertools.chain(itertools.chain.from_iterable(rows), [field.pad_token]), count + 1)
        self._pad_at = count
        self._out_lengths = torch.tensor(self._lengths.tolist(), dtype=field.dtype).numpy()  # as torchtext has it
        self._places = np.arange(field.fix_length or self._lengths.max())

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

    def batch(self, rows: Rows, device: Any) -> Any:
        field, lengths, starts = self._field, self._lengths[rows], self._starts[rows]
        width = field.fix_length or int(lengths.max())
        places = self._places[:width]
        if field.batch_first:
            lengths, starts = lengths[:, None], starts[:, None]
        else:
            places = places[:, None]
        if field.pad_first:
            places = places - (width - lengths)
            padding = places < 0
        else:
            padding = places >= lengths
        index = places + starts
        index[padding] = self._pad_at
        tokens = torch.from_numpy(self._ids.take(index))
        tokens = tokens if device is None else tokens.to(device)
        if not field.include_lengths:
            return tokens
        sizes = torch.from_numpy(self._out_lengths[rows])
        return tokens, sizes if device is None else sizes.to(device)


Column = Processed | _Scalars | _Sequences


def _can_encode(field: Any) -> bool:
    methods = "process", "pad", "numericalize"
    return (
        is_stock(field, *methods)
        and all(object_state.definer(type(field), method) is stock_class(field, "Field") for method in methods)
        and field.postprocessing is None
        and (not field.use_vocab or (type(field.vocab.stoi) in (dict, defaultdict) and not _grows(field.vocab)))
    )


def encoded(name: str, field: Any, examples: Sequence[Any], values: list[Any]) -> Column:
    if _can_encode(field):
        try:
            if not field.sequential:
                return _Scalars(field, values)
            if set(map(type, values)) <= {list, tuple, str}:
                return _Sequences(field, values)
        except Exception:
            pass  # The Field will cope, or will raise this again for one batch, where we can name the examples.
    return Processed(name, field, examples)
