"""Run by test_distributed.py: `under_lightning.py SCENARIO STRATEGY DIRECTORY [PROCESSES [NODES]]`."""

import importlib
import json
import os
import sys
import warnings
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import QUIET, bucket, text_dataset

pl = importlib.import_module(os.environ.get("PACKAGE", "pytorch_lightning"))
SCENARIO, STRATEGY, DIRECTORY = sys.argv[1], sys.argv[2], Path(sys.argv[3])
PROCESSES, NODES = [*map(int, sys.argv[4:]), *(2, 1)[len(sys.argv[4:]) :]]


class Wrapped:
    def __init__(self, value):
        self.value = value


class Model(BatchMoveMixin, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.dataset = text_dataset(33)
        self.started = bucket(self.dataset)
        next(iter(self.started))
        self.record = {"train": [], "val": [], "warnings": []}

    def setup(self, stage):
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, category, *rest: self.note(message, category)

    def note(self, message, category):
        if issubclass(category, bm.BatchMoveWarning):
            self.record["warnings"].append(str(message))

    def train_dataloader(self):
        return bm.TorchtextLoader(bucket(self.dataset))

    def val_dataloader(self):
        return bm.TorchtextLoader(bucket(self.dataset, train=False))

    def rows(self, batch):
        return batch if isinstance(batch, torch.Tensor) else batch.row

    def training_step(self, batch):
        self.record["train"].append([self.current_epoch, self.rows(batch).tolist()])
        return self.weight.sum()

    def validation_step(self, batch):
        self.record["val"] += self.rows(batch).tolist()
        self.log("mean", self.rows(batch).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_fit_end(self):
        self.record["mean"] = float(self.trainer.callback_metrics.get("mean", -1))
        (DIRECTORY / f"rank{self.global_rank}.json").write_text(json.dumps(self.record))


class Data(BatchMoveMixin, pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.dataset = text_dataset(33)

    def train_dataloader(self):
        return bm.IterableLoader(lambda: [Wrapped(torch.tensor([len(self.dataset)]))])


class Streams(Model):
    def source(self):
        return (torch.tensor([10 * self.global_rank + step]) for step in range(3 + 2 * self.global_rank))

    def train_dataloader(self):
        return bm.IterableLoader(self.source, uneven=SCENARIO)

    def val_dataloader(self):
        return bm.IterableLoader(list(self.source()), uneven="allow")


class Unsharded(Model):
    def train_dataloader(self):
        return self.started

    def val_dataloader(self):
        return bm.Prefetcher(DataLoader(range(8), 2)) if SCENARIO == "hand-wrapped" else DataLoader(range(8), 2)


class Failing(Model):
    failed_batch_dir = DIRECTORY / "failed"

    def training_step(self, batch):
        if (self.global_rank, self.current_epoch, self.global_step % 5) == (1, 1, 3):
            torch.ones(2) @ torch.ones(3)
        return super().training_step(batch)


class Differing(Model):
    def train_dataloader(self):
        self.dataset.fields["text"].build_vocab(self.dataset, [["extra"] * self.global_rank])
        return super().train_dataloader()


if __name__ == "__main__":
    options, fit = {"max_epochs": 2}, {}
    kinds = {"drop": Streams, "pad": Streams, "raw": Unsharded, "hand-wrapped": Unsharded}
    model = (kinds | {"failing": Failing, "differing": Differing}).get(SCENARIO, Model)()
    if SCENARIO == "handler":
        offset = 100
        bm.register(Wrapped, lambda wrapped, device: wrapped.value + offset)
        options, fit = {"max_epochs": 1, "limit_val_batches": 0}, {"datamodule": Data()}
    elif SCENARIO == "save":
        saver = pl.callbacks.ModelCheckpoint(DIRECTORY, "{step}", every_n_train_steps=1, save_top_k=-1)
        options |= {"callbacks": [saver], "enable_checkpointing": True}
    elif SCENARIO == "resume":
        fit = {"ckpt_path": os.environ["CHECKPOINT"]}
    trainer = pl.Trainer(accelerator="cpu", strategy=STRATEGY, devices=PROCESSES, num_nodes=NODES, **QUIET | options)
    trainer.fit(model, **fit)
