"""What a DataLoader gives, it also gives by our route."""

import collections
import io
import multiprocessing.managers  # noqa: F401 - it registers reducers for the views of a dict
import pickle
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from batchmove._workers import pool
from batchmove._workers.parcel import packed
from tests.helpers import Plain, assert_same, t
from tests.workers.support import LARGE, Child, numbered, stacked

SIZES = pytest.mark.parametrize("size", [4, LARGE], ids=["small", "large"])


def both_ways(collate):
    """The first batch by torch's route, and by ours."""
    stock = DataLoader([0], collate_fn=collate, num_workers=1, timeout=60, multiprocessing_context="fork")
    return next(iter(stock)), ours(collate)


def ours(collate):
    return next(iter(numbered(1, collate)))


@SIZES
def test_views_keep_their_strides_and_share_their_memory(size):
    def collate(_):
        ids = default_collate([t(size), t(size)])
        return [ids, ids, ids[:, 1:], ids.t(), ids[1].expand(5, -1), ids.view(torch.uint8), ids[:0]]

    stock, batch = both_ways(collate)
    stock[0][1, 1] = batch[0][1, 1] = -100
    assert_same(batch, stock)
    assert [view.stride() for view in batch] == [view.stride() for view in stock] and batch[0] is batch[1]


def test_a_slice_comes_without_what_it_was_cut_from():
    table = t(40, LARGE)
    parts = [table[3], table[30:32], table[31, :5], table[:, 7].clone().expand(1000, -1), t(40, LARGE)[:, 7]]
    batch = ours(lambda _: parts)
    assert_same(batch, parts)
    assert [part.untyped_storage().nbytes() // 4 for part in batch] == [LARGE, 2 * LARGE, 2 * LARGE, 40, 40]


def test_thin_slices_that_overlap_still_share_their_memory():
    def collate(_):
        series = t(4, LARGE)
        return series[:, :5], series[:, 1:6]

    inputs, targets = ours(collate)
    inputs[2, 1] = -1
    assert targets[2].tolist() == [-1, *range(2 * LARGE + 2, 2 * LARGE + 6)]


def test_saving_a_tensor_saves_no_other():
    first, second = ours(lambda rows: (stacked([1]), stacked([2, 2])))
    torch.save(first, file := io.BytesIO())
    assert file.tell() < 4 * LARGE + 4096 and len(pickle.dumps(first)) < 4 * LARGE + 4096
    assert_same([torch.load(io.BytesIO(file.getvalue())), second], [stacked([1]), stacked([2, 2])])


def test_writing_to_one_tensor_does_not_spoil_the_backward_of_another():
    first, second = ours(lambda rows: (stacked([1]), stacked([2])))
    loss = (first * (weight := torch.ones((), requires_grad=True))).sum()
    second.add_(1)
    loss.backward()
    assert weight.grad == LARGE


def test_a_large_storage_cannot_grow_as_torchs_cannot():
    for batch in both_ways(stacked):
        assert batch.resize_(10).shape == (10,)
        with pytest.raises(RuntimeError, match="not resizable"):
            batch.resize_(2 * LARGE)


class Tagged(torch.Tensor):
    pass


@SIZES
def test_unusual_tensors(size):
    def collate(_):
        tagged = t(size).as_subclass(Tagged)
        tagged.tag = "mask"
        return {
            "subclass": tagged,
            "stacked subclass": default_collate([tagged, tagged]),
            "leaf": t(size).requires_grad_(),
            "parameter": torch.nn.Parameter(t(size)),
            "sparse": t(size).to_sparse(),
            "jagged": torch.nested.nested_tensor([t(size), t(2)], layout=torch.jagged),
            "mixed dtypes": default_collate([t(size), t(size).double()]),
            "channels last": t(2, 3, 2, size).contiguous(memory_format=torch.channels_last),
            "from numpy": default_collate([np.arange(size, dtype=np.int16)] * 3),
        }

    stock, batch = both_ways(collate)
    assert_same(batch, stock)
    assert batch["leaf"].requires_grad and batch["subclass"].tag == "mask"
    assert batch["channels last"].stride() == stock["channels last"].stride()


def test_large_arrays_are_writable_and_private():
    def collate(_):
        rows = np.arange(4.0 * LARGE).reshape(4, -1)
        return [rows, rows.T, rows[:, ::2], rows.astype(">f8"), np.ma.masked_less(rows, 3), np.frombuffer(bytes(rows))]

    stock, batch = both_ways(collate)
    assert Child(lambda: batch[0].fill(0) is None).is_content()
    assert_same(batch, stock)
    for new, old in zip(batch, stock, strict=True):
        assert new.strides == old.strides and new.flags.writeable >= old.flags.writeable


def test_memory_that_the_program_shares_is_the_same_memory_on_arrival():
    priorities = torch.zeros(4).share_memory_()
    ours(lambda _: priorities[1:3]).fill_(7)
    assert priorities.tolist() == [0, 7, 7, 0]


@pytest.mark.parametrize(("make", "copies"), [(torch.ones, 1), (lambda size: torch.from_numpy(np.ones(size)), 2)])
def test_a_huge_tensor_that_is_in_every_batch_is_not_copied_each_time(make, copies):
    features = make(5_000_000)
    batches = list(numbered(5, lambda _: features))
    assert len({batch.data_ptr() for batch in batches[copies:]}) == 1 and all(
        batch.equal(features) for batch in batches
    )


class Handle:
    def __init__(self, number):
        self.number, self.lock = number, threading.Lock()


ForkingPickler.register(Handle, lambda handle: (Handle, (handle.number,)))


@pytest.mark.parametrize("beside", [None, lambda: None], ids=["alone", "beside a lambda"])
def test_a_type_that_is_registered_with_multiprocessing(beside):
    assert ours(lambda _: (Handle(3), beside))[0].number == 3


def test_the_keys_of_a_dict_stay_keys():
    assert ours(lambda _: {"text": 1}.keys()) & {"text", "label"} == {"text"}


def test_no_python_code_runs_for_each_small_object():
    def calls(count):
        batch, events = [Plain(word=str(n)) for n in range(count)], collections.Counter()
        sys.setprofile(lambda frame, event, arg: events.update([event]))
        try:
            packed(lambda: batch)
        finally:
            sys.setprofile(None)
        return events["call"]

    assert calls(10) + 10 > calls(1000)


def test_a_system_with_no_memfd_uses_torchs_shared_memory(monkeypatch):
    def refuse():
        raise OSError("no memfd")

    monkeypatch.setattr(pool, "_new_memfd", refuse)
    images, label = ours(lambda _: (stacked([3]), t(2)))
    assert_same([images, label], [stacked([3]), t(2)])
    assert images.is_shared() and not label.is_shared()


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn, torch.float32])
def test_attributes_and_gradients_arrive_for_every_dtype(dtype):
    def collate(_):
        tensor = torch.ones(2, 3).to(dtype).requires_grad_(dtype.is_floating_point)
        tensor.spacing = (1.0, 2.0)
        return tensor

    found = ours(collate)
    assert (found.dtype, found.requires_grad, found.spacing) == (dtype, dtype.is_floating_point, (1.0, 2.0))
    assert found.float().sum() == 6


@SIZES
@pytest.mark.parametrize("shared", [False, True])
def test_rows_of_a_mapped_file_arrive(size, shared, tmp_path):
    t(2, size).numpy().tofile(path := tmp_path / "rows.bin")
    rows = torch.from_file(str(path), shared, 2 * size).view(2, size)
    assert_same(ours(lambda _: list(rows)), list(t(2, size)))
