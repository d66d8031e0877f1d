"""Real batches: recommenders and tables."""

import numpy as np
import torch

from tests.wild.case import LENGTHS, Case, rand, real, words


def _kjt(ix, counts):
    from torchrec import KeyedJaggedTensor

    keys = list(counts)
    values = [torch.arange(counts[key][i]) + 10 * i + 100 * f for f, key in enumerate(keys) for i in ix]
    return KeyedJaggedTensor.from_lengths_sync(keys, torch.cat(values), torch.tensor([len(v) for v in values]))


def _kjt_view(k):
    return {
        "type": type(k).__name__,
        "keys": k.keys(),
        "values": k.values(),
        "lengths": k.lengths(),
        "stride": k.stride(),
        "per_key": k.length_per_key_or_none(),
    }


@real
def torchrec_batch():
    from torchrec.datasets.utils import Batch

    counts = {"clicks": LENGTHS, "tags": [1] * 8}
    return Case(
        lambda ix: Batch(torch.stack([rand(i, 3) for i in ix]), _kjt(ix, counts), torch.tensor(list(ix))),
        lambda b: {"dense": b.dense_features, "sparse": _kjt_view(b.sparse_features), "labels": b.labels},
        soft="per_key",
    )


@real
def torchrec_kjt_one_hot():
    """One id for each feature of each sample, as in Criteo."""

    return Case(lambda ix: _kjt(ix, {"user": [1] * 8, "item": [1] * 8, "site": [1] * 8}), _kjt_view, soft="per_key")


def _frame(ragged):
    import pandas as pd
    import torch_frame as tf

    table = pd.DataFrame({"a": np.arange(8.0), "b": np.arange(8.0) * 2, "c": list("xyzxyzxy"), "y": np.arange(8.0)})
    kinds = {"a": tf.numerical, "b": tf.numerical, "c": tf.categorical, "y": tf.numerical}
    if ragged:
        table["tags"] = pd.Series([words(i).split() for i in range(8)], dtype=object)
        table["e"] = pd.Series([rand(i, 3).tolist() for i in range(8)], dtype=object)
        kinds |= {"tags": tf.multicategorical, "e": tf.embedding}
    frame = tf.data.Dataset(table, kinds, target_col="y").materialize().tensor_frame
    return Case(lambda ix: frame[torch.tensor(list(ix))])


@real
def frame_dense():
    return _frame(False)


def _beside(column, view):
    return Case(
        lambda ix: {
            "x": torch.stack([rand(i, 3) for i in ix]),
            "rows": column({"id": list(ix), "name": [f"n{i}" for i in ix]}),
        },
        lambda b: {"x": b["x"], "type": type(b["rows"]).__name__, "rows": view(b["rows"])},
    )


@real
def pandas_frame():
    import pandas as pd

    return _beside(pd.DataFrame, lambda rows: rows.to_dict("list"))


@real
def pandas_series():
    import pandas as pd

    return _beside(lambda columns: pd.Series(columns["id"], index=columns["id"]), lambda rows: rows.to_dict())


@real
def scipy_csr():
    from scipy import sparse

    return _beside(
        lambda columns: sparse.csr_matrix(np.eye(9)[columns["id"]]),
        lambda rows: rows.copy().check_format() or rows.toarray(),
    )  # a corrupt one can crash toarray


@real
def frame_ragged():
    return _frame(True)


@real
def polars_frame():
    import polars

    return _beside(polars.DataFrame, lambda rows: rows.rows())


@real
def pyarrow_table():
    import pyarrow

    return _beside(pyarrow.table, lambda rows: rows.to_pydict())
