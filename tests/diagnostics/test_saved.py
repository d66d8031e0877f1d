import collections
import dataclasses
import datetime
import enum
import pathlib
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from torch_geometric.data import Batch

import batchmove as bm
from batchmove._diagnostics.saved import save_batch
from tests.helpers import ROOT, Frozen, Pair, Plain, assert_same, graph, hetero_graph, t, text_batch
from tests.strategies import batches


class Split(enum.Enum):
    TRAIN = 1


def of_every_kind():
    return {
        "text": text_batch(3),
        "graphs": Batch.from_data_list([graph(2), graph(3)]),
        "hetero": Batch.from_data_list([hetero_graph(2)] * 2),
        "records": [Frozen(t(2), np.arange(2)), Pair(b"bytes", np.float32(1)), collections.defaultdict(list, a=1)],
        "values": (Split.TRAIN, pathlib.Path("a/b"), torch.float16, t(2, 2).to_sparse()),
    }


def saved(batch, directory):
    save_batch(batch, directory / "batch.pt", {})
    return directory / "batch.pt"


@given(batches)
def test_law_a_saved_batch_loads_as_it_was(tmp_path, batch):
    assert_same(bm.load_batch(saved(batch, tmp_path)), batch)


@pytest.mark.parametrize("fixture", [False, True], ids=["fresh", "version 1"])
def test_every_kind_is_ready_for_replay(tmp_path, fixture):
    loaded = bm.load_batch(ROOT / "tests/fixtures/batch-v1.pt" if fixture else saved(of_every_kind(), tmp_path))
    assert_same(loaded, of_every_kind())
    assert_same(loaded["graphs"][1].x, graph(3).x)
    assert bm.batch_size(loaded["text"]) == 3


def test_no_code_runs_unless_the_caller_allows_it(tmp_path):
    class Trap(datetime.date):
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    path = saved({"x": t(2), "trap": Trap(2020, 1, 1)}, tmp_path)
    with pytest.warns(bm.BatchMoveWarning, match="'trap'.*trust=True"):
        assert bm.load_batch(path)["trap"] is None
    assert not (tmp_path / "ran").exists()
    bm.load_batch(path, trust=True)
    assert (tmp_path / "ran").exists()

    torch.save({"format": "batchmove.batch", "version": 1, "nodes": Trap(2020, 1, 1)}, path)
    (tmp_path / "ran").unlink()
    with pytest.raises(bm.BatchMoveError, match="not a saved batch"):
        bm.load_batch(path)
    assert not (tmp_path / "ran").exists()


def test_a_class_that_is_not_imported_becomes_a_namespace(tmp_path):
    gone = dataclasses.make_dataclass("Gone", ["x"])
    with pytest.warns(bm.BatchMoveWarning, match="Gone.* is a SimpleNamespace"):
        assert_same(bm.load_batch(saved(gone(t(2)), tmp_path)), types.SimpleNamespace(x=t(2)))


def test_a_view_does_not_bring_its_storage(tmp_path):
    assert saved(t(1_000_000)[:2], tmp_path).stat().st_size < 10_000


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    path = saved(t(2), tmp_path)
    with pytest.raises(Exception, match="pickle"):
        save_batch(Plain(x=t(3)), path, {"bad": (n for n in ())})
    assert list(tmp_path.iterdir()) == [path] and len(bm.load_batch(path)) == 2


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save(t(1), path), "not a saved batch"),
        (lambda path: torch.save(torch.load(path) | {"version": 2}, path), "Upgrade"),
        (lambda path: torch.save(torch.load(path) | {"nodes": []}, path), "damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, write, cause):
    write(path := saved(t(2), tmp_path))
    with pytest.raises(bm.BatchMoveError, match=cause) as caught:
        bm.load_batch(path)
    assert "batch.pt" in str(caught.value)


def test_an_enormous_integer_does_not_spoil_the_file(tmp_path):
    assert bm.load_batch(saved([2**5000], tmp_path), trust=True) == [2**5000]
