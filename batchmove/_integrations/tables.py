"""Tables, columns and sparse matrices: pandas, polars, pyarrow, SciPy and PyTorch Frame.

Each is cut by its own slicing and joined by its library's own function.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from batchmove._core.errors import Refusal
from batchmove._core.handler import FIRST_AXIS, Along, ExtendedHandler, Samples
from batchmove._core.integration import Integration, named
from batchmove._core.paths import type_name
from batchmove._handlers.records import SomeAttributes
from batchmove._handlers.splitter import Splitter, refuse_rules_inside


class Table(Splitter):
    """`join` is given the library and the shards. A table of another length than the batch's may be a look-up table."""

    def __init__(self, library: str, join: Callable[[Any, list[Any]], Any], inner: ExtendedHandler) -> None:
        super().__init__(inner)
        self._library, self._join = library, join

    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.OWN_OR_SHARED

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        if along.axis != 0:
            raise Refusal(f"a {type_name(obj)} is cut by row, not on axis {along.axis}. Set it to 0 in dims.")
        return len(obj)

    def take(self, obj: Any, start: int, stop: int, along: Along = FIRST_AXIS) -> Any:
        refuse_rules_inside(obj, along)
        return (obj.iloc if hasattr(type(obj), "iloc") else obj)[start:stop]  # pandas may slice by label otherwise

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        for shard in shards if hasattr(type(shards[0]), "iloc") and shards[0].ndim == 2 else ():
            if set(shard.columns) != set(shards[0].columns):  # pandas would fill the gaps with NaN
                raise Refusal("the shards do not have the same columns. Give each the same ones.")
        return self._join(importlib.import_module(self._library), list(shards))


class Frame(Table):
    """It holds tensors, so a length that is not the batch's is an error, as it is for a tensor."""

    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.OWN


class SparseMatrix(Splitter):
    """Only some formats can be sliced, so the work is done in CSR."""

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return int(obj.shape[along.axis])

    def take(self, obj: Any, start: int, stop: int, along: Along = FIRST_AXIS) -> Any:
        refuse_rules_inside(obj, along)
        key = "csr", id(obj)
        if key not in along.memo:
            along.memo[key] = obj.tocsr()
        return along.memo[key][(slice(None),) * (along.axis % obj.ndim) + (slice(start, stop),)].asformat(obj.format)

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        sparse, first = importlib.import_module("scipy.sparse"), shards[0]
        if first.ndim == 1:
            return sparse.hstack([shard.reshape(1, -1) for shard in shards]).reshape(-1).asformat(first.format)
        return (sparse.hstack if along.axis % 2 else sparse.vstack)(shards, format=first.format)


def _table(library: str, join: Callable[[Any, list[Any]], Any]) -> Callable[[ExtendedHandler], ExtendedHandler]:
    return functools.partial(Table, library, join)


def _join_pandas_arrays(pandas: Any, arrays: list[Any]) -> Any:
    return pandas.concat([pandas.Series(array) for array in arrays]).array


def _join_chunks(pyarrow: Any, arrays: list[Any]) -> Any:
    return pyarrow.chunked_array([chunk for array in arrays for chunk in array.chunks], arrays[0].type)


INTEGRATION = Integration(
    # A TensorFrame's own `.to` works in place on some columns, so it would need a copy. This is quicker.
    handlers={named("torch_frame", "TensorFrame"): lambda cls: SomeAttributes("TensorFrame", "feat_dict", "y")},
    host_only=[named("pandas", "Index", "ExtensionArray"), named("scipy", "sparray", "spmatrix")],
    splitters={
        named("pandas", "DataFrame", "Series"): _table("pandas", lambda pandas, shards: pandas.concat(shards)),
        named("pandas", "Index"): _table("pandas", lambda _, shards: shards[0].append(shards[1:])),
        named("pandas", "ExtensionArray"): _table("pandas", _join_pandas_arrays),
        named("polars", "DataFrame", "Series"): _table("polars", lambda polars, shards: polars.concat(shards)),
        named("pyarrow", "Table"): _table("pyarrow", lambda arrow, shards: arrow.concat_tables(shards)),
        named("pyarrow", "RecordBatch"): _table("pyarrow", lambda arrow, shards: arrow.concat_batches(shards)),
        named("pyarrow", "Array"): _table("pyarrow", lambda arrow, shards: arrow.concat_arrays(shards)),
        named("pyarrow", "ChunkedArray"): _table("pyarrow", _join_chunks),
        named("scipy", "sparray", "spmatrix"): SparseMatrix,
        named("torch_frame", "TensorFrame"): functools.partial(Frame, "torch_frame", lambda tf, xs: tf.cat(xs, 0)),
    },
)
