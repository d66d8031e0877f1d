"""A list of sizes for `split`, `pad` for joining, and reordering."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch

import batchmove as bm
from batchmove._mover import reorder
from tests.helpers import ROOT, assert_same, graph, t
from tests.test_architecture import imports


@pytest.mark.parametrize("sizes", [[1, 3], (4,), [2, 0, 2], np.array([3, 1]), torch.tensor([1, 3])])
@pytest.mark.parametrize("more", [{}, {"ids": list("abcd")}])
def test_a_list_of_sizes_cuts_as_torch_split_does(sizes, more):
    shards = bm.split({"x": t(4, 2)} | more, sizes)
    assert_same(tuple(shard["x"] for shard in shards), t(4, 2).split(list(map(int, sizes))))
    assert_same(bm.concat(shards), {"x": t(4, 2)} | more)


@pytest.mark.parametrize(
    ("sizes", "cause"), [([1, 2], "4 samples.*add up to 3"), ([5, -1], "at least 0"), ([], "empty")]
)
def test_sizes_that_do_not_fit_are_named(sizes, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        bm.split(t(4), sizes)


def test_a_batch_of_graphs_cannot_be_empty():
    with pytest.raises(bm.BatchMoveError, match="size 0"):
        bm.split(Batch.from_data_list([graph(2), graph(3)]), [2, 0])


@pytest.mark.parametrize("join", [bm.concat, lambda shards, **options: bm.gather(shards, "cpu", **options)])
def test_pad_fills_the_other_axes_at_the_end(join):
    shards = [{"ids": t(1, n) + 1, "text": {"labels": t(n, 1).long()}, "array": t(1, n).numpy()} for n in (1, 3)]
    joined = join(shards, pad={"text": -100, "**": 0}, dims={"text": 1})
    assert joined["ids"].tolist() == [[1, 0, 0], [1, 2, 3]] and joined["array"].tolist() == [[0, 0, 0], [0, 1, 2]]
    assert joined["text"]["labels"].tolist() == [[0, 0], [-100, 1], [-100, 2]]


def test_gradients_flow_through_padding():
    x = t(1, 2).requires_grad_()
    bm.gather([x, t(1, 3)], "cpu", pad=0).sum().backward()
    assert x.grad.tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("dtype", "pad", "cause"),
    [
        (torch.bool, -100, "cannot hold"),
        (torch.half, -1e9, "cannot hold"),
        (torch.int64, 0.5, "cannot hold"),
        (torch.int64, {"y": 0}, "do not join"),
    ],
)
def test_a_tensor_with_no_fitting_pad_value_is_named(dtype, pad, cause):
    with pytest.raises(bm.BatchMoveError, match=f"'mask'.*{cause}"):
        bm.concat([{"mask": t(1, n).to(dtype), "y": t(1)} for n in (1, 2)], pad=pad)


def test_pad_must_be_a_number():
    with pytest.raises(bm.BatchMoveError, match="pad must be"):
        bm.Mover(pad="zero")


def collate(numbers, flat):
    batch = {
        "x": torch.tensor(numbers),
        "names": [f"s{n}" for n in numbers],
        "boxes": [t(n + 7, 4) for n in numbers],
        "graphs": Batch.from_data_list([graph(n + 1) for n in numbers]),
    }
    return batch | ({"flat": torch.cat([t(n) for n in numbers]), "n": torch.tensor(numbers)} if flat else {})


@given(st.permutations(range(5)), st.integers(1, 5), st.booleans())
def test_law_reordering_gives_what_collating_in_that_order_gives(order, count, flat):
    mover = bm.Mover(dims={"flat": bm.Ragged(lengths="n")} if flat else None)
    shards = [collate(numbers, flat) for numbers in ([0, 1], [2], [3, 4])]
    assert_same(reorder(mover, shards, [2, 1, 2], order[:count]), collate(order[:count], flat))


def test_cutting_and_joining_import_nothing_that_decides_a_layout():
    for name in ("cut", "join", "layout", "ragged", "receipts"):
        used = {
            module.split(".")[2] for module in imports(ROOT / f"batchmove/_split/{name}.py") if "._split." in module
        }
        assert used <= {"cut", "layout", "ragged", "receipts"}, name
