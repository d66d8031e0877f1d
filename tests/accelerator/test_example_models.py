"""The examples' models under Lightning. They need torchtext and PyG, which test_lightning.py can do without."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from torch_geometric.loader import DataLoader as GraphLoader

import batchmove as bm
from batchmove._loaders.base import describe_step
from examples.graph_classifier import GraphClassifier, make_graphs
from examples.text_classifier import Classifier
from tests.accelerator.device import DEVICE, SIMULATED, costs
from tests.accelerator.lightning_support import trainer
from tests.helpers import QUIET, notes

ROWS = [(" ".join(f"w{i * j % 7}" for j in range(1 + i % 5)), f"l{i % 3}") for i in range(40)]


def assert_trains_as_on_the_cpu(model, on_device, loader=None):
    torch.manual_seed(0)  # for the order of each fit's loader
    pl.Trainer(accelerator="cpu", max_epochs=2, **QUIET).fit(model, loader)
    torch.manual_seed(0)
    trainer(pl, max_epochs=2).fit(on_device, loader)
    tolerance = {"atol": 1e-4, "rtol": 1e-4} if SIMULATED else {"atol": 2e-2, "rtol": 1e-2}
    torch.testing.assert_close(list(on_device.cpu().parameters()), list(model.parameters()), **tolerance)


class Counted(Classifier):
    batch_mover = bm.Mover(keep=["text.1"], pack=True)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        with costs(h2d=int(device == DEVICE and not self.prefetch_depth), h2d_pageable=0, host_syncs=0):
            moved = super().transfer_batch_to_device(batch, device, dataloader_idx)
        assert moved.text[0].device == moved.label.device == device and moved.text[1].is_cpu
        return moved


@pytest.mark.parametrize("depth", [0, 2])
def test_the_text_classifier_takes_one_copy_a_batch_and_learns_the_same(depth):
    model = Counted(ROWS, batch_size=8, width=4, dropout=0)
    model.prefetch_depth = depth
    assert_trains_as_on_the_cpu(model, copy.deepcopy(model))


@pytest.mark.parametrize("data_parallel", [False, True])
@pytest.mark.parametrize("cached_batches", [False, True])
def test_a_graph_classifier_learns_the_same_and_the_graphs_stay_on_the_cpu(data_parallel, cached_batches):
    graphs, model, on_device = make_graphs(14), GraphClassifier(False), GraphClassifier(data_parallel)
    for ours, theirs in zip(on_device.parameters(), model.parameters(), strict=True):
        ours.data.copy_(theirs)
    batches = list(GraphLoader(graphs, 6))
    assert_trains_as_on_the_cpu(
        model, on_device, bm.IterableLoader(batches) if cached_batches else GraphLoader(graphs, 6)
    )
    assert all(graph.x.is_cpu and graph.edge_index.is_cpu for graph in graphs + batches)


def test_a_failure_with_prefetch_names_the_rows_in_use_and_the_cure():
    model = Classifier(ROWS, batch_size=8, width=4)
    model.batch_mover, model.prefetch_depth = None, 2
    loader = model.train_dataloader()
    model.train_dataloader = lambda: copy.deepcopy(loader)
    with pytest.raises(RuntimeError, match="lengths") as caught:
        trainer(pl).fit(model)
    next(iter(loader))
    assert 'keep=["text.1"]' in notes(caught.value) and describe_step(loader) in notes(caught.value)
