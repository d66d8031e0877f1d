"""What the packed copy keeps from one batch to the next must never show in a result."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import batchmove as bm
from batchmove._move import pinned, upload
from tests import simdev
from tests.accelerator.device import DEVICE, costs, only_simulated
from tests.helpers import Frozen, assert_same, t


def batch(number, rows=4):
    return {f"key{i}": (t(rows, 4) + 100 * number + i).to([torch.float32, torch.int64][i % 2]) for i in range(48)}


def warm_up(make=batch, **options):
    for number in range(3):
        bm.move(make(number), DEVICE, **options)
    torch.accelerator.synchronize()


@pytest.mark.parametrize("wrap", [dict, Frozen], ids=["flat", "walked"])
def test_a_host_that_runs_ahead_never_waits_and_overwrites_nothing(wrap):
    warm_up()
    with costs(h2d=12, h2d_pageable=0, host_syncs=0):
        moved = [bm.move(wrap(batch(number)), DEVICE) for number in range(12)]
    assert_same(moved, [wrap(batch(number)) for number in range(12)])


CHANGES = {
    "strides": lambda x: x.t(),
    "expanded": lambda x: x[0].expand(4, 4),
    "dtype": lambda x: x.to(torch.int32),
    "shape": lambda x: x.view(2, 8),
    "gradients": lambda x: x.requires_grad_(),
    "subclass": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "device": lambda x: x.to(DEVICE),
    "negated": lambda x: torch._neg_view(x),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_one_tensor_that_differs_is_noticed(change):
    def form(tensors):
        return [(tensor.stride(), tensor.requires_grad) for tensor in tensors.values()]

    warm_up()
    odd = batch(7)
    odd["key2"] = change(odd["key2"])
    for _ in range(3):
        moved, wanted = bm.move(odd, DEVICE), {key: tensor.to(DEVICE) for key, tensor in odd.items()}
        assert_same(moved, wanted)
        assert form(moved) == form(wanted)


def test_the_same_shapes_under_other_rules():
    warm_up(lambda number: [t(3).half() for _ in range(40)], dtype=torch.float32)
    fine = [t(3) + 0.0001 for _ in range(40)]
    assert_same(bm.move(fine, DEVICE), fine)
    assert_same(bm.move(fine, DEVICE, dtype=torch.float16), [tensor.half() for tensor in fine])


def test_inference_mode_may_come_and_go():
    with torch.inference_mode():
        warm_up(lambda number: batch(number, 5))
    for inference in (False, True, False):
        with torch.inference_mode(inference):
            moved = bm.move(batch(4, 5), DEVICE)
        assert_same(moved, batch(4, 5))
        assert {tensor.is_inference() for tensor in moved.values()} == {inference}


def test_streams_that_take_turns():
    streams, moved = [torch.Stream(DEVICE), torch.Stream(DEVICE)], []
    for number in range(10):
        with streams[number % 2]:
            moved.append(bm.move(batch(number), DEVICE))
    torch.accelerator.synchronize()
    assert_same(moved, [batch(number) for number in range(10)])


def test_threads_that_share_a_mover():
    mover = bm.Mover()
    with ThreadPoolExecutor(4) as pool:
        moved = list(pool.map(lambda number: mover(batch(number), DEVICE), range(80)))
    assert_same(moved, [batch(number) for number in range(80)])


def test_no_source_and_no_result_is_held():
    for _ in range(3):
        source = batch(1, 7)
        moved = bm.move(source, DEVICE)
        references = [weakref.ref(tensor.untyped_storage()) for tensor in [*source.values(), *moved.values()]]
        del source, moved
        assert [reference for reference in references if reference() is not None] == []


@only_simulated
def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(upload, "KEPT_BYTES", 256 << 10)
    gc.collect()
    before = simdev.stats()["live_bytes"]
    for rows in range(20, 50):  # 1.2 MB in all
        warm_up(lambda number, rows=rows: batch(number, rows))
    assert simdev.stats()["live_bytes"] - before <= 256 << 10


@only_simulated
def test_the_bound_on_pinned_memory_counts_the_allocators_rounding(monkeypatch):
    monkeypatch.setattr(pinned, "AHEAD", 16 << 20)
    before = simdev.stats()["pinned_blocks"]
    for extra in range(1, 40):
        bm.move([torch.ones((2 << 20) + extra, dtype=torch.uint8)], DEVICE, pack=True)  # in a block of 4 MiB
    assert simdev.stats()["pinned_blocks"] - before <= 11
