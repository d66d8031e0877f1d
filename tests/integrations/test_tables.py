import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torch_frame
from scipy import sparse

import batchmove as bm
from tests.helpers import ROOT, t


def columns(rows):
    return {"id": rows, "name": [f"n{row}" for row in rows]}


def frame(rows):
    features = {torch_frame.numerical: t(9, 2)[rows], torch_frame.categorical: t(9, 1).long()[rows]}
    return torch_frame.TensorFrame(features, {torch_frame.numerical: ["a", "b"], torch_frame.categorical: ["c"]})


# For each type, how to make it of some rows, and how to read it.
TABLES = {
    "DataFrame": (lambda rows: pd.DataFrame(columns(rows), index=[9.0 - row for row in rows]), pd.DataFrame.to_dict),
    "Series": (lambda rows: pd.Series(rows, index=[9 - row for row in rows], name="w"), repr),
    "Index": (pd.Index, list),
    "pandas array": (lambda rows: pd.array(rows, "Int32"), repr),
    "polars": (lambda rows: pl.DataFrame(columns(rows)), pl.DataFrame.rows),
    "polars Series": (pl.Series, list),
    "arrow Table": (lambda rows: pa.table(columns(rows)), pa.Table.to_pydict),
    "arrow RecordBatch": (lambda rows: pa.record_batch(columns(rows)), pa.RecordBatch.to_pydict),
    "arrow Array": (pa.array, pa.Array.to_pylist),
    "arrow ChunkedArray": (lambda rows: pa.chunked_array([rows]), pa.ChunkedArray.to_pylist),
    "CSR": (lambda rows: sparse.csr_matrix(np.eye(9)[rows]), lambda matrix: matrix.toarray().tolist()),
    "COO": (lambda rows: sparse.coo_array(np.eye(9)[rows]), lambda matrix: matrix.toarray().tolist()),
    "TensorFrame": (frame, lambda frame: (frame.col_names_dict, [x.tolist() for x in frame.feat_dict.values()])),
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("rows", [[0, 1], [0, 1, 2, 3, 4]])
@pytest.mark.parametrize("beside_a_tensor", [True, False])
def test_a_table_is_cut_by_row_and_joined(kind, rows, beside_a_tensor):
    make, read = TABLES[kind]
    batch = {"rows": make(rows)} | ({"x": t(len(rows))} if beside_a_tensor else {})
    shards = bm.split(batch, 2)
    results = shards[1], bm.concat(shards), bm.gather(shards, "cpu")
    for result, wanted in zip(results, (rows[(len(rows) + 1) // 2 :], rows, rows), strict=True):
        assert type(result["rows"]) is type(make(rows)) and read(result["rows"]) == read(make(wanted))


def test_a_table_of_another_length_needs_a_rule():
    batch = {"x": t(2), "n": [1, 2], "rows": pd.DataFrame(columns([0, 1, 2]))}
    with pytest.raises(bm.BatchMoveError, match=r"'rows': this DataFrame has 3 rows"):
        bm.split(batch, 2)
    assert bm.concat(bm.split(batch, 2, dims={"rows": None}))["rows"] is batch["rows"]
    with pytest.raises(bm.BatchMoveError, match="'rows' has 3 samples"):
        bm.split(batch, 2, dims={"rows": 0})
    assert bm.split(batch, 2, dims={"rows": bm.Ragged(lengths="n")})[1]["rows"]["id"].tolist() == [1, 2]


def test_a_rule_inside_a_sparse_matrix_is_refused():
    with pytest.raises(bm.BatchMoveError, match="points inside"):
        bm.split({"rows": sparse.identity(4, format="csr")}, 2, dims={"rows.indptr": None})


def test_frames_with_other_columns_are_refused():
    with pytest.raises(bm.BatchMoveError, match="same columns"):
        bm.concat([pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})])


def test_a_tensor_frame_moves_by_its_parts_and_honours_keep():
    batch = frame([0, 1])
    moved = bm.move(batch, "meta", keep=["feat_dict.categorical"])
    assert [x.device.type for x in (*moved.feat_dict.values(), *batch.feat_dict.values())] == ["meta", *["cpu"] * 3]
    assert moved.col_names_dict == batch.col_names_dict and moved.get_col_feat("a").is_meta


@pytest.fixture
def the_manuals_recipe():
    """A registry with the function that docs/custom-types.md gives for NumPy arrays."""
    page = (ROOT / "docs/custom-types.md").read_text()
    recipe = re.search(r"@bm.register\(np.ndarray\).*?\n\n\n", page, re.DOTALL).group()
    exec(recipe, {"bm": (registry := bm.Registry()), "np": np, "torch": torch})
    return registry


ROW = np.arange(4.0)


@pytest.mark.parametrize(
    "array",
    [ROW[::-1], np.broadcast_to(ROW, (2, 4)), ROW.astype(">f4"), ROW.astype(np.ulonglong), ROW > 1, np.array(1.5)],
)
def test_the_recipe_for_arrays_converts_numbers_in_any_layout(the_manuals_recipe, array):
    (moved,) = bm.move([array], "cpu", registry=the_manuals_recipe)
    assert isinstance(moved, torch.Tensor) and moved.tolist() == array.tolist()


@pytest.mark.parametrize(
    "part",
    [
        *(ROW.astype(dtype) for dtype in (str, object, "M8[D]", "i4,f4", np.longdouble)),
        np.ma.masked_array(ROW, ROW > 1),
        pd.DataFrame({"a": ROW}),
        pd.Index(ROW),
        pd.array([1, None]),
        sparse.csr_matrix(np.eye(2)),
        sparse.coo_array(np.eye(2)),
    ],
)
def test_the_recipe_for_arrays_leaves_what_torch_cannot_hold(the_manuals_recipe, part):
    assert bm.move([part], "meta", registry=the_manuals_recipe)[0] is part
