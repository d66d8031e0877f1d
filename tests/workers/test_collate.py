import os
import pickle
import threading

import pytest
import torch
from hypothesis import given
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torch_geometric.loader import DataLoader as GraphLoader

import batchmove as bm
from batchmove._workers.parcel import packed
from tests.helpers import Frozen, assert_same, graph, run, t, tensors
from tests.strategies import batches

SAMPLES = [{"x": t(3) + i, "id": f"id{i}", "y": i, "large": t(40_000), "huge": t(300_000)} for i in range(5)]


def loader(dataset, collate_fn, batch_size=2, **options):
    if options.get("num_workers") != 0:
        options = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"} | options
    return DataLoader(dataset, batch_size, collate_fn=collate_fn, **options)


@given(batches)
def test_law_a_batch_arrives_as_it_left(batch):
    arrived = pickle.loads(pickle.dumps(packed(lambda: batch)))
    assert_same(arrived, batch)
    for new, old in zip(tensors(arrived), tensors(batch), strict=True):
        assert new.stride() == old.stride() and new.untyped_storage().nbytes() <= old.untyped_storage().nbytes()


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"multiprocessing_context": "fork", "persistent_workers": True, "pin_memory": True},
    ],
    ids=["no workers", "fork"],
)
def test_the_loop_gets_the_ordinary_batch(options):
    ours = loader(SAMPLES, bm.PackedCollate(lambda samples: Frozen(default_collate(samples)), pin=True), **options)
    for _ in range(2):
        assert_same(list(ours), [Frozen(batch) for batch in DataLoader(SAMPLES, 2)])


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("workers", [0, 1])
def test_by_default_it_does_what_the_dataloader_would(batch_size, workers):
    samples = [[t(2) + i, t(2).numpy()] for i in range(4)]
    ours = loader(samples, bm.PackedCollate(), batch_size, num_workers=workers)
    assert_same(list(ours), list(DataLoader(samples, batch_size)))


def test_pyg_batches():
    graphs = [graph(n) for n in range(2, 6)]
    stock = GraphLoader(graphs, 2, follow_batch=["x"])
    for ours, theirs in zip(loader(graphs, bm.PackedCollate(stock.collate_fn)), stock, strict=True):
        assert_same((ours, ours.to_data_list()), (theirs, theirs.to_data_list()))


def test_the_collate_function_still_knows_its_worker():
    assert list(loader(range(2), bm.PackedCollate(lambda samples: get_worker_info().num_workers))) == [1]


@pytest.mark.parametrize(("count", "sample"), [(5000, [t(2), t(2)]), (300, [t(2), t(100_000)])], ids=["pipe", "shared"])
def test_keeping_a_small_tensor_from_each_batch_leaks_nothing(count, sample):
    before = len(os.listdir("/dev/fd"))
    kept = [batch[0] for batch in loader([sample] * count, bm.PackedCollate(), 1)]
    assert len(kept) == count and len(os.listdir("/dev/fd")) < before + 20
    assert not any(tensor.is_shared() for tensor in kept)


def test_errors_reach_the_loop():
    with pytest.raises(ZeroDivisionError):
        list(loader(range(2), bm.PackedCollate(lambda samples: 1 / 0)))
    with pytest.raises(bm.BatchMoveError, match="'guard' is a lock"):
        list(loader(range(2), bm.PackedCollate(lambda samples: {"guard": threading.Lock()})))


def test_a_tensor_that_needs_gradients_still_does():
    (batch,) = loader(range(2), bm.PackedCollate(lambda samples: torch.ones(2, requires_grad=True)))
    assert batch.requires_grad


def test_a_forked_worker_gives_back_our_own_local_class():
    class Local(Frozen):
        pass

    (batch,) = loader(range(2), bm.PackedCollate(Local), multiprocessing_context="fork")
    assert type(batch) is Local


def test_unusual_small_tensors_arrive_and_hold_no_shared_memory():
    sent = [t(4).to(torch.uint16), t(4).to(torch.float8_e4m3fn), t(2, 2).to_sparse()]
    ((ids, eighth, sparse),) = loader(range(2), bm.PackedCollate(lambda samples: sent))
    assert_same([ids, eighth.float(), sparse], [sent[0], t(4), sent[2]])
    assert eighth.dtype is sent[1].dtype and not any(part.is_shared() for part in (ids, eighth, sparse._values()))


def test_a_loader_inside_a_worker_gets_ordinary_batches():
    class Outer(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (batch + 1 for batch in DataLoader(range(2), 2, collate_fn=bm.PackedCollate()))

    assert [batch.tolist() for batch in loader(Outer(), None, None, multiprocessing_context="fork")] == [[1, 2]]


def test_a_loader_inside_a_dataset_loaders_worker_gets_ordinary_batches():
    class Outer:
        def __len__(self):
            return 1

        def __getitem__(self, row):
            return next(iter(DataLoader(range(2), 2, collate_fn=bm.PackedCollate()))) + 1

    forked = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"}
    assert [batch.tolist() for batch in bm.DatasetLoader(Outer(), 1, **forked)] == [[[1, 2]]]


def test_one_inside_another_gives_its_caller_the_batch():
    inner = bm.PackedCollate(default_collate)
    assert [batch.tolist() for batch in loader(range(2), bm.PackedCollate(lambda rows: inner(rows) + 1))] == [[1, 2]]


def test_new_workers_get_a_lambda_and_the_scripts_own_function():
    assert "all arrived" in run("tests/scripts/starting_workers.py")
