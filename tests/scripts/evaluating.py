"""Run by test_distributed.py on two ranks. It checks for itself."""

import datetime

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import QUIET

VALUES = torch.tensor([5.0, 0, 0, 0, 0])


class Model(BatchMoveMixin, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.ones(1)), 0
        self.metrics = torch.nn.ModuleList(torchmetrics.MeanMetric() for _ in range(3))

    def training_step(self, batch):
        self.steps += 1
        return self.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", batch.double().mean(), sync_dist=True)
        self.log("sum", batch.sum(), reduce_fx="sum", sync_dist=True)
        self.log("max", (batch - 9).max(), reduce_fx="max", sync_dist=True)
        self.metrics[dataloader_idx].update(batch)
        self.log("metric", self.metrics[dataloader_idx])

    def predict_step(self, batch):
        return [f"row {row}" for row in batch.tolist()]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**options):
    strategy = pl.strategies.DDPStrategy(timeout=datetime.timedelta(seconds=60))
    return pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, **QUIET | options)


def allow(source, shard=True):
    return bm.IterableLoader(source, shard=shard, uneven="allow")


def check_validation(*loaders):
    results = trainer().validate(Model(), list(loaders), verbose=False)
    assert [list(result.values()) for result in results] == [pytest.approx([1, 5, -4, 1])] * len(loaders), results


rank = trainer().global_rank
check_validation(bm.DatasetLoader(VALUES, 2))
check_validation(allow(DataLoader(VALUES, 8)))
check_validation(allow(lambda: [VALUES]))
check_validation(allow([VALUES] * rank, shard=False), allow(VALUES.split(2)), allow([VALUES]))

own_batches = bm.IterableLoader([VALUES] * (2 + rank), uneven="pad")
(used := trainer(max_epochs=2, num_sanity_val_steps=1)).fit(model := Model(), own_batches, allow([VALUES]))
assert (used.num_training_batches, model.steps, used.callback_metrics["mean"]) == (3, 6, 1)

loader = bm.DatasetLoader(range(7), 2, lengths=[3, 1, 4, 1, 5, 9, 2])
assert bm.collect(trainer().predict(Model(), loader), loader) == [f"row {row}" for row in range(7)]
assert len(trainer().predict(Model(), allow([VALUES]))) == 1 - rank
print(f"rank {rank} is done")
