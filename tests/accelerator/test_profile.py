"""The advice that needs a device. A registered function that advances the clock stands for a slow copy."""

import itertools
from collections import UserDict

import pytest
from torch.utils.data import DataLoader

import batchmove as bm
from batchmove._diagnostics.profile.measure import Measurement
from tests.accelerator.device import DEVICE
from tests.clock import manual_clock  # noqa: F401 - a fixture
from tests.helpers import Frozen, Plain, t


@pytest.mark.parametrize(
    ("holder", "workers", "cure"),
    [
        (dict, 1, "Give the loader pin_memory=True."),
        (UserDict, 1, "Give the loader pin_memory=True."),
        (dict, 0, "pin_memory=True, and num_workers=1 or more"),
        (Frozen, 1, "PackedCollate(your_collate_fn, pin=True)"),
    ],
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_the_cure_for_pageable_batches_is_one_that_works(
    holder, workers, cure, is_inside, registry, clock, monkeypatch
):
    monkeypatch.setattr(Measurement, "saved_by", lambda *trial: 1.0)
    registry.register(Plain, lambda obj, device: clock.work(0.02) or obj)
    batch = holder(x=[t(2), Plain()])
    loader = DataLoader([[batch] if is_inside else batch] * 4, None, num_workers=workers)
    assert cure in str(bm.profile(loader, DEVICE, mover=bm.Mover(registry=registry)))


def test_a_batch_that_cannot_be_pinned_still_gets_a_report(registry, clock):
    registry.register(slice, lambda obj, device: clock.work(0.02) or obj)
    assert "pinned" not in str(bm.profile([[t(2), slice(1)]] * 3, DEVICE, mover=bm.Mover(registry=registry)))


def test_a_cost_that_falls_on_every_other_move_is_no_gain_from_pinning(registry, clock):
    pauses = itertools.cycle([0.1, 0.05])
    registry.register(Plain, lambda obj, device: clock.work(next(pauses)) or obj)
    assert "pinned" not in str(bm.profile([[t(2), Plain()]] * 2, DEVICE, mover=bm.Mover(registry=registry)))


def test_a_move_that_the_step_could_hide_is_advised_to_be_prefetched_unless_it_is(registry, clock):
    def report(loader):
        return str(bm.profile(loader, DEVICE, step=lambda batch: clock.work(0.03), mover=bm.Mover(registry=registry)))

    registry.register(Plain, lambda obj, device: clock.work(0.02) or obj)
    batches = [[t(2), Plain()] for _ in range(3)]
    assert "Up to 20.00 ms of each move could run during the step" in report(batches)
    assert "Prefetcher" not in report(bm.Prefetcher(batches, DEVICE))
