"""Turn an iterator's `sort_key` into integers, by which NumPy can sort the examples.

A key may read anything, such as a difficulty that training writes on each example. So it is called again in each epoch,
as torchtext calls it, unless it plainly reads nothing but fields that have not changed.
"""

import builtins
import dis
import itertools
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from batchmove._core.errors import BatchMoveError
from batchmove._epochs.plan import Rows
from batchmove._torchtext.loader.corpus import Corpus
from batchmove._torchtext.loader.snapshots import are_equal


class SortKeys:
    """Finds the keys for one epoch after another."""

    def __init__(self) -> None:
        self._keys: list[Any] | None = None  # the last ones, if they cannot change behind our back
        self._ranks: Rows = np.zeros(0, np.int64)
        self._inputs: list[Any] | None = None  # all that they were made from, if that is known

    def find(self, sort_key: Any, corpus: Corpus, rows: Rows) -> Rows:
        """For each example, an integer that orders it as `sort_key` does. Only those in `rows` are looked at."""
        inputs = _inputs_of(sort_key, corpus, rows)
        if inputs is None or inputs != self._inputs:
            keys = _call_on_each(sort_key, corpus, rows)
            if not are_equal(keys, self._keys):
                self._ranks = _narrowed(_ranked(keys))
                self._keys = keys if _are_immutable(keys) else None
            self._inputs = inputs if self._keys is not None else None
        by_row = np.zeros(len(corpus.examples), self._ranks.dtype)
        by_row[rows] = self._ranks
        return by_row


def _inputs_of(sort_key: Any, corpus: Corpus, rows: Rows) -> list[Any] | None:
    """All that the keys depend on, for a function such as `lambda example: len(example.text)`. Otherwise `None`.

    Such a function names nothing but encoded fields and a few pure functions, and so can reach nothing else.
    """
    if type(sort_key) is not FunctionType:
        return None
    if sort_key.__closure__ or sort_key.__defaults__ or sort_key.__kwdefaults__:
        return None
    if not corpus.examples or not type(corpus.examples[0]).__module__.startswith("torchtext."):
        return None  # `len(example)` or `example["x"]` would run the user's code
    code = sort_key.__code__
    if any(isinstance(constant, CodeType) for constant in code.co_consts):
        return None  # it has a function or a comprehension inside
    inputs: list[Any] = [code, rows.tobytes()]
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "LOAD_ATTR" and name in corpus.columns:
            inputs.append(corpus.columns[name])
        elif instruction.opcode in dis.hasname and not _loads_pure_function(instruction, sort_key):
            return None
    return inputs


def _loads_pure_function(instruction: dis.Instruction, function: FunctionType) -> bool:
    if instruction.opname != "LOAD_GLOBAL":
        return False
    found = function.__globals__.get(instruction.argval, getattr(builtins, instruction.argval, None))
    # The key of torchtext's translation and inference datasets. It takes longer than all the rest of an epoch.
    is_interleave_keys = type(found) is FunctionType and found.__name__ == "interleave_keys"
    if is_interleave_keys:
        return found.__module__.startswith("torchtext.")
    return any(found is pure for pure in (len, min, max, sum, abs))


def _call_on_each(sort_key: Any, corpus: Corpus, rows: Rows) -> list[Any]:
    examples = corpus.examples
    if len(rows) < len(examples):
        examples = [examples[row] for row in rows.tolist()]
    keys: list[Any] = []
    try:
        keys.extend(examples if sort_key is None else map(sort_key, examples))
    except Exception as error:
        error.add_note(f"batchmove: raised by sort_key on the dataset's row {rows[len(keys)]}.")
        raise
    return keys


def _are_immutable(keys: list[Any]) -> bool:
    kinds = set(map(type, keys))
    if kinds == {tuple}:
        kinds = set(map(type, itertools.chain.from_iterable(keys)))
    return all(issubclass(kind, int | float | str | np.number) for kind in kinds)


def _narrowed(ranks: Rows) -> Rows:
    """NumPy sorts 16-bit integers by radix, which is several times as fast."""
    return ranks.astype(np.int16) if np.abs(ranks).max(initial=0) < 2**15 else ranks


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
