"""The warnings about a Module that stays behind, a `keep` that comes too late, and a cast that cannot happen."""

import copy
import warnings

import pytest
import torch
from torch import nn

import batchmove as bm
from tests.accelerator.device import DEVICE, DEVICES, several_devices
from tests.helpers import Frozen, t


def warnings_of(make, device=DEVICE, prefetch=False, **options):
    mover = bm.Mover(**options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = [make() for _ in range(3)]
        list(bm.Prefetcher(batches, device, mover=mover) if prefetch else (mover(batch, device) for batch in batches))
    return [str(warning.message) for warning in caught if warning.category is bm.BatchMoveWarning]


class Pose(nn.Module):
    def __init__(self):
        super().__init__()
        self.rotation = t(3)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("module", [Pose, lambda: nn.Linear(1, 1), lambda: nn.BatchNorm1d(1, affine=False)])
def test_a_module_that_stays_behind_warns_once_with_its_path(module, prefetch):
    (message,) = warnings_of(lambda: {"x": t(1), "poses": [module(), module()]}, prefetch=prefetch)
    assert "'poses.0' is a Module" in message and f"on cpu, not {DEVICE}" in message


def test_the_cures_for_a_module_work(registry):
    assert "the batch is a Module" in warnings_of(lambda: nn.Linear(1, 1))[0]
    assert warnings_of(lambda: [nn.Linear(1, 1).to(DEVICE), nn.ReLU()], DEVICE.type) == []
    assert warnings_of(lambda: [nn.Linear(1, 1)], keep=["0"]) == []
    registry.register(nn.Linear, lambda module, device: copy.deepcopy(module).to(device))
    assert bm.move([nn.Linear(1, 1)], DEVICE, registry=registry)[0].weight.device == DEVICE


def test_a_module_that_a_dtype_rule_covers():
    assert "not torch.float16" in warnings_of(lambda: {"pose": Pose()}, "cpu", dtype={"pose": torch.float16})[0]
    assert warnings_of(lambda: {"model": nn.Linear(1, 1).half()}, "cpu", dtype=torch.float16) == []


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("holder", [lambda tensor: tensor, Frozen])
def test_a_keep_that_comes_too_late_warns_once(holder, prefetch):
    (message,) = warnings_of(lambda: {"lengths": holder(t(2).to(DEVICE))}, prefetch=prefetch, keep=["lengths"])
    assert "too late for 'lengths'" in message


def test_a_keep_that_holds_or_is_meant_for_the_device_is_quiet():
    mover = bm.Mover(keep=["lengths"])
    (once,) = bm.Prefetcher([{"x": t(2), "lengths": t(2)}], DEVICE, mover=mover)
    assert mover(mover(once, DEVICE), DEVICE)["lengths"].is_cpu
    assert mover({"lengths": t(2).to(DEVICE)}, "cpu")["lengths"].device == DEVICE


@several_devices
def test_shards_are_quiet():
    mover, model = bm.Mover(keep=["lengths"], dims={"model": None}), nn.Linear(1, 1).to(DEVICE)
    shards = mover.scatter({"x": t(4), "lengths": t(4).to(DEVICE), "model": model}, DEVICES[:2])
    assert [mover.gather(shards, device)["model"] for device in (DEVICE, "cpu")] == [model, model]


@pytest.mark.parametrize(
    ("rule", "count"),
    [("image", 1), ("ids", 1), ("ids.a", 1), ("mixed", 0), ("mixed.*", 0), ("**", 0), ("**.a", 0), ("", 0)],
)
def test_a_dtype_rule_warns_only_if_it_names_nothing_but_integers(rule, count):
    batch = {"image": t(2).byte(), "ids": {"a": t(2).long()}, "mixed": {"a": t(2).long(), "b": t(2)}}
    messages = warnings_of(lambda: batch, dtype={rule: torch.float16})
    assert len(messages) == count and all(f'"{rule}" casts nothing' in message for message in messages)
    assert warnings_of(lambda: batch, dtype={rule: None}) == []


def test_a_module_is_not_left_unpinned_in_silence():
    mover, batch = bm.Mover(), {"pose": torch.nn.Linear(1, 1)}
    with pytest.warns(bm.BatchMoveWarning, match=r"'pose' is a Module.*not pinned") as warned:
        mover.pin(batch), mover.pin(batch)
    assert len(warned) == 1 and bm.pin(batch, keep=["pose"]) is batch


def test_a_part_that_is_on_meta_already_is_too_late_to_keep():
    with pytest.warns(bm.BatchMoveWarning, match="too late for 'lengths'"):
        bm.Mover(keep=["lengths"])({"lengths": torch.ones(1, device="meta")}, "meta")
