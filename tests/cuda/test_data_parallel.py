"""`bm.DataParallel` on four CUDA devices, with torch's own replication, threads and backward."""

import copy

import pytest
import torch
from torch import nn

import batchmove as bm
from tests import drycuda
from tests.helpers import Frozen


class Regression(nn.Linear):
    def forward(self, batch):
        pair = batch["pair"]
        errors = super().forward(pair.x).squeeze(1) * batch["scale"] + batch["offset"] - pair.y
        places = [f"{pair.x.device} {batch['rows'].device}"] * len(errors)
        return {"errors": errors, "names": batch["names"], "places": places}


def make_batch(size):
    pair, names = Frozen(torch.rand(size, 3), torch.rand(size)), [f"n{row}" for row in range(size)]
    return {
        "pair": pair,
        "scale": torch.rand(size),
        "offset": torch.rand(size),
        "rows": torch.arange(size),
        "names": names,
    }


def on_four_devices(network):
    parallel = bm.DataParallel(network.cuda(), mover=bm.Mover(keep=["rows"]))
    assert parallel.device_ids == [0, 1, 2, 3]
    return parallel


@pytest.mark.parametrize(("size", "devices"), [(8, [0, 0, 1, 1, 2, 2, 3, 3]), (5, [0, 0, 1, 2, 3]), (2, [0, 1])])
def test_rows_are_spread_over_the_devices_and_come_back_in_order(size, devices):
    batch = make_batch(size)
    output = on_four_devices(Regression(3, 1))(batch)
    assert output["places"] == [f"cuda:{index} cpu" for index in devices]
    assert output["names"] == batch["names"] and output["errors"].device == torch.device("cuda:0")


def test_it_learns_the_same_as_on_the_cpu():
    torch.manual_seed(0)
    single, batches = Regression(3, 1), [make_batch(size) for size in (8, 9, 3)]
    parallel = on_four_devices(copy.deepcopy(single))
    for network in (single, parallel):
        optimizer = torch.optim.SGD(network.parameters(), lr=0.5)
        for batch in batches:
            optimizer.zero_grad()
            network(batch)["errors"].square().mean().backward()
            optimizer.step()
    torch.testing.assert_close([weight.cpu() for weight in parallel.parameters()], list(single.parameters()))


def test_each_device_gets_one_pinned_copy_and_the_host_never_waits():
    parallel = on_four_devices(Regression(3, 1))
    parallel.mover = bm.Mover(pack=True)  # by default, so few tensors go directly
    with drycuda.counting() as calls:
        parallel.scatter((make_batch(8),), {}, parallel.device_ids)
    assert [calls[name] for name in ("h2d", "h2d_pageable", "d2h", "host_syncs")] == [4, 0, 0, 0]
