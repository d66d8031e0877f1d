import collections
import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch_geometric.data import Batch

import batchmove as bm
from batchmove import _torch_compat
from examples.graph_classifier import Network, make_graphs
from tests.accelerator import lightning_support
from tests.accelerator.device import DEVICE, DEVICES, costs, several_devices
from tests.helpers import Frozen, Rows, t, tensors, text_batch
from tests.lightning.conftest import pl  # noqa: F401 - a fixture
from tests.lightning.recorder import recorder


class Rnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(20, 3), nn.RNN(3, 4)

    def forward(self, batch):
        tokens, lengths = batch.text
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths, enforce_sorted=False)
        return {"hidden": self.rnn(packed)[1]}


class Captioned(nn.Linear):
    def forward(self, batch, weights, *, table, scale):
        assert len(batch.x) == len(batch.y) == len(weights) and batch.x.device == table.device
        return Frozen(super().forward(batch.x) * weights * table.sum() * scale, [name.upper() for name in batch.y])


def cases(size):
    return {
        "rnn": (Rnn(), [text_batch(size)], {}, {"mover": bm.Mover(keep=["text.1"]), "output_dims": {"hidden": 1}}),
        "graphs": (Network(), [Batch.from_data_list(make_graphs(size))], {}, {}),
        "dataclass": (
            Captioned(2, 1),
            [Frozen(t(size, 2), [f"n{i}" for i in range(size)]), t(size, 1)],
            {"table": t(9), "scale": 0.5},
            {"mover": bm.Mover(dims={"table": None})},
        ),
    }


@pytest.mark.parametrize("kind", ["rnn", "graphs", "dataclass"])
@pytest.mark.parametrize("size", [1, 3, 9])
@pytest.mark.parametrize("device_ids", [None, [0]])
def test_outputs_and_gradients_equal_those_on_one_device(kind, size, device_ids):
    single, args, kwargs, options = cases(size)[kind]
    parallel = bm.DataParallel(copy.deepcopy(single).to(DEVICE), device_ids, **options)
    wanted, found = single(*args, **kwargs), parallel(*args, **kwargs)
    for output in (wanted, found):
        tensors(output)[0].square().sum().backward()
    assert tensors(found)[0].device == DEVICE and getattr(found, "y", None) == getattr(wanted, "y", None)
    ours = [tensors(found)[0], *(weight.grad for weight in parallel.parameters())]
    theirs = [tensors(wanted)[0], *(weight.grad for weight in single.parameters())]
    torch.testing.assert_close([tensor.cpu() for tensor in ours], theirs, atol=1e-2, rtol=1e-3)


@several_devices
def test_a_host_batch_goes_straight_to_each_device_packed():
    parallel = bm.DataParallel(nn.Identity(), mover=bm.Mover(pack=True))
    with costs(h2d=len(DEVICES), h2d_pageable=0, host_syncs=0):
        args, kwargs = parallel.scatter((t(16), t(16)), {"a": t(16), "b": t(16)}, parallel.device_ids)
    assert [shard[0].device for shard in args] == [shard["b"].device for shard in kwargs] == DEVICES


@several_devices
def test_per_sample_outputs_losses_and_another_dim():
    class Detector(nn.Module):
        def forward(self, images):
            return {"found": [{"boxes": image.new_ones(5, 4)} for image in images], "loss": images[0].sum()}

    merged = bm.DataParallel(Detector(), [0, 1], mover=bm.Mover(dims={"": 0}))([t(3, 4), t(3, 5)] * 2)
    assert len(merged["found"]) == 4 and merged["loss"].shape == (2,)
    assert torch.equal(bm.DataParallel(nn.Identity(), dim=1)(t(3, 8)).cpu(), t(3, 8))


@several_devices
def test_arguments_that_disagree_are_named():
    with pytest.raises(bm.BatchMoveError, match=r"'x' of <argument 0> has 4 rows, but 'table' has 9"):
        bm.DataParallel(nn.Identity())(Frozen(t(4)), table=t(9))


@several_devices
def test_scatter_and_gather_across_devices():
    x = t(7).requires_grad_()
    shards = bm.scatter({"x": x, "ids": list("abcdefg")}, DEVICES[:2])
    merged = bm.gather(shards, DEVICES[1])
    (merged["x"] * 3).sum().backward()
    assert merged["x"].device == DEVICES[1] and merged["ids"] == list("abcdefg") and x.grad.tolist() == [3] * 7


@pytest.fixture
def process_group():
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield
    dist.destroy_process_group()


def awkward():
    return collections.defaultdict(list, x=Rows([t(2)]), lengths=t(2), frozen=Frozen(t(2)))


def assert_whole(batch):
    assert (type(batch), type(batch["x"])) == (collections.defaultdict, Rows)
    assert batch["x"][0].device == batch["frozen"].x.device == DEVICE and batch["lengths"].is_cpu


class Echo(nn.Linear):
    def forward(self, *args, **kwargs):
        return args, kwargs


def test_ddp_moves_its_inputs_with_our_handlers(process_group):
    mover = bm.Mover(keep=["lengths", "other.lengths"])
    ddp = bm.DistributedDataParallel(Echo(1, 1).to(DEVICE), device_ids=[0], init_sync=False, mover=mover)
    with torch.no_grad():
        (first,), kwargs = ddp(awkward(), other=awkward())
        assert ddp() == ((), {}) and ddp.device_ids == [0]
    assert_whole(first)
    assert_whole(kwargs["other"])


def test_torchs_own_move_is_still_where_we_switch_it_off():
    source = inspect.getsource(getattr(nn.parallel.DistributedDataParallel, _torch_compat.PRE_FORWARD))
    assert "if self.device_ids:" in source and source.count("device_ids") == 2


def test_under_lightning_ddp_does_not_move_the_batch_again(pl, process_group):  # noqa: F811
    def training_step(self, batch):  # with no backward, which the fake process group cannot run
        self.seen.append((batch, self.trainer.strategy.model.device_ids))

    module = recorder(pl, batch_mover=bm.Mover(keep=["lengths"]), training_step=training_step)
    module.automatic_optimization = False
    trainer = lightning_support.trainer(pl, strategy=lightning_support.ddp_strategy(pl))
    trainer.fit(module, bm.IterableLoader([awkward()]), bm.IterableLoader([awkward()]))
    (trained, device_ids), validated = module.seen
    assert device_ids == [0]
    assert_whole(trained)
    assert_whole(validated)


def test_under_lightning_a_prefetched_dataloader_still_gets_its_sampler(pl, process_group):  # noqa: F811
    def training_step(self, batch):
        self.seen.append(batch.tolist())
        assert isinstance(self.trainer.fit_loop._combined_loader.flattened[0], bm.Prefetcher)

    module, strategy = recorder(pl, prefetch_depth=2, training_step=training_step), lightning_support.ddp_strategy(pl)
    module.automatic_optimization = False
    type(strategy).distributed_sampler_kwargs = {"num_replicas": 2, "rank": 1}
    lightning_support.trainer(pl, strategy=strategy, max_epochs=2).fit(
        module, torch.utils.data.DataLoader(range(40), 20)
    )
    assert [len(batch) for batch in module.seen] == [20, 20] and module.seen[0] != module.seen[1]
