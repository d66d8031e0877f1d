"""One of four ranks, two for data by two for tensors: `tensor_parallel.py DIRECTORY`. It writes rankN.json there."""

import json
import os
import sys
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import QUIET, bucket, text_dataset

ROWS = 16


class Model(BatchMoveMixin, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def configure_model(self):
        """The strategy insists on it."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.setdefault(dataloader_idx, []).extend(getattr(batch, "row", batch).tolist())


def rows_seen(data_parallel, loaders):
    strategy = pl.strategies.ModelParallelStrategy(data_parallel, 4 // data_parallel)
    trainer = pl.Trainer(accelerator="cpu", devices=4, strategy=strategy, **QUIET)
    trainer.validate(model := Model(), loaders, verbose=False)
    return list(model.seen.values())


def shuffling_loaders():
    return [
        bm.TorchtextLoader(bucket(text_dataset(ROWS), 2, train=True, shuffle=True, sort=False)),
        bm.IterableLoader(DataLoader(range(ROWS), 2, shuffle=True), shard=True),
        bm.IterableLoader(lambda: iter(torch.arange(ROWS).split(2)), shard=True),  # the ranks talk at each step
    ]


if __name__ == "__main__":
    warnings.simplefilter("error", bm.BatchMoveWarning)
    pl.seed_everything(rank := int(os.environ["RANK"]))
    unsharded = [bucket(text_dataset(ROWS), train=False, sort=False), bm.Prefetcher(DataLoader(range(ROWS), 2))]
    report = {"two": rows_seen(2, shuffling_loaders()), "one": rows_seen(1, shuffling_loaders() + unsharded)}
    Path(sys.argv[1], f"rank{rank}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
