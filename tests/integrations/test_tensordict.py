import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

import batchmove as bm
from tests.helpers import t


@tensorclass
class Step:
    x: torch.Tensor
    name: str


def plain(**options):
    return TensorDict({"x": t(4, 3), "sub": {"y": t(4)}, "name": "a"}, batch_size=[4], **options)


KINDS = {
    "plain": plain,
    "on a device": lambda: plain(device="cpu", names=["n"]),
    "locked": lambda: plain().lock_(),
    "consolidated": lambda: plain().consolidate(),
    "lazy": lambda: lazy_stack([TensorDict(x=t(3) + i) for i in range(4)]),
    "tensorclass": lambda: Step(x=t(4, 3), name="a", batch_size=[4], device="cpu"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_moves_with_its_metadata(kind):
    batch = KINDS[kind]()
    was_locked = batch.is_locked
    moved = bm.move(batch, "meta", dtype=torch.float16)
    assert type(moved) is type(batch) and batch.get("x").is_cpu and moved.get("x").dtype is torch.float16
    assert (moved.batch_size, moved.names, moved.is_locked) == (batch.batch_size, batch.names, batch.is_locked)
    assert moved.device == (batch.device and torch.device("meta"))
    assert all(leaf.is_meta for leaf in moved[1:].values(True, True))
    assert not moved.unlock_().is_locked and batch.is_locked == was_locked


def test_a_kept_entry_leaves_it_without_one_device():
    moved = bm.move(plain(device="cpu"), "meta", keep=["sub.y"])
    assert moved.device is None and moved["sub", "y"].is_cpu and moved["x"].is_meta


@pytest.mark.parametrize("kind", KINDS)
def test_is_cut_and_joined(kind):
    batch = KINDS[kind]()
    shards = bm.split(batch, 3)
    assert [shard.batch_size[0] for shard in shards] == [2, 1, 1]
    assert torch.equal(bm.concat(shards).get("x"), batch.get("x"))


def test_a_dims_rule_inside_one_is_refused():
    with pytest.raises(bm.BatchMoveError, match="points inside"):
        bm.split(plain(), 2, dims={"x": None})
