import pickle

import pytest
import torch

import batchmove as bm
from batchmove._diagnostics.saved import save_batch
from batchmove._workers.parcel import packed
from tests import zoo

cases = pytest.mark.parametrize("case", zoo.CASES, ids=lambda case: case.name)


@cases
def test_moves_whole_and_unchanged(case):
    assert zoo.problems(bm.move, case) == []


@cases
def test_moves_under_rules_too(case):
    assert zoo.problems(bm.Mover(dtype={"**": None}), case) == []


@cases
def test_nothing_is_copied_when_nothing_has_to_move(case):
    batch = case()
    assert bm.move(batch, "cpu") is batch


@cases
def test_is_cast(case):
    cast = bm.move(case(), "cpu", dtype=torch.float64)
    assert all(leaf.dtype is torch.float64 for leaf in case.leaves(cast) if leaf.is_floating_point())


@cases
def test_is_described(case):
    assert " on cpu" in bm.describe(case())


def assert_same_leaves(case, batch, copy):
    for old, new in zip(case.leaves(batch), case.leaves(copy), strict=True):
        old, new = (leaf.values() if leaf.is_nested or leaf.is_sparse else leaf for leaf in (old, new))
        assert torch.equal(old, new)


@cases
def test_survives_the_trip_from_a_worker(case):
    batch = case()
    copy = pickle.loads(pickle.dumps(packed(lambda: batch)))
    assert type(copy) is type(batch) and case.keep(copy) == case.keep(batch)
    assert all(a is b for a, b in case.alias(copy))
    assert_same_leaves(case, batch, copy)


@cases
@pytest.mark.filterwarnings("ignore::batchmove.BatchMoveWarning")  # some classes cannot be found by name
def test_survives_being_saved(case, tmp_path):
    batch = case()
    save_batch(batch, tmp_path / "batch.pt", {})
    loaded = bm.load_batch(tmp_path / "batch.pt", trust=case.name == "msgspec_struct")
    assert_same_leaves(case, batch, loaded)
    assert all(a is b for a, b in case.alias(loaded))
