"""A fit in which everything is random, and a chain of stops that must leave it on the bits of an unbroken one.

As a script, it checks that on the ranks that it is started on.
"""

import contextlib
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import QUIET

HOOKS = ["on_after_batch_transfer", "training_step", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"]
HOOKS += ["on_train_epoch_start"]


def noise():
    return torch.rand(4) + random.random() + np.random.rand()


class Augmented:
    def __len__(self):
        return 24

    def __getitem__(self, row):
        return noise() + row / 24


class Killed(Exception):
    pass


class Model(BatchMoveMixin, pl.LightningModule):
    seed_steps = True

    def __init__(self, path, stop_in=None, after=0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
        self.path, self.stop_in, self.steps_left = path, stop_in, after

    def at(self, hook):
        if hook == self.stop_in and self.steps_left <= 0 and not self.trainer.sanity_checking:
            self.trainer.save_checkpoint(self.path)
            raise Killed

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch + noise()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.at("on_after_batch_transfer")
        return batch + noise()

    def training_step(self, batch):
        loss = (self.layers(batch) - noise().mean()).square().mean()
        self.at("training_step")
        self.steps_left -= 1
        return loss

    def validation_step(self, batch):
        noise()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        by_step, by_epoch = (torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma) for gamma in (0.95, 0.5))
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]


for name in HOOKS[2:]:
    setattr(Model, name, lambda self, *arguments, name=name: self.at(name))


def check_chain(seed, path, most_workers=0, **settings):
    rng = random.Random(seed)
    settings |= {"accumulate_grad_batches": rng.choice([1, 2, 3]), "val_check_interval": rng.choice([None, 2])}
    settings |= {"num_sanity_val_steps": 1, "accelerator": "cpu", "max_epochs": 3}

    def fit(stop_in=None, after=0, resume=None):
        pl.seed_everything(rng.randrange(1, 99) if resume else 0, verbose=False)
        model, workers = Model(path, stop_in, after), rng.randint(0, most_workers)
        loader = bm.DatasetLoader(Augmented(), 2, shuffle=True, seed_batches=True, num_workers=workers)
        limits = {"max_steps": after + 1} if stop_in == "max_steps" else {}
        trainer = pl.Trainer(**QUIET | settings | limits)
        with contextlib.suppress(Killed):
            trainer.fit(model, loader, bm.DatasetLoader(Augmented(), 24), ckpt_path=resume)
            trainer.save_checkpoint(path)
        # Under DDP, only the first rank's buffers count.
        return model.state_dict() if trainer.is_global_zero else dict(model.named_parameters())

    unbroken = fit()
    stops = [(rng.choice([*HOOKS, "max_steps"]), rng.randint(1, 14)) for _ in range(3)]
    for number, stop in enumerate(stops):
        fit(*stop, resume=path if number else None)
    torch.testing.assert_close(fit(resume=path), unbroken, rtol=0, atol=0, msg=f"{settings} {stops}")


if __name__ == "__main__":
    ranks = int(os.environ["WORLD_SIZE"])
    check_chain(ranks - 2, Path(sys.argv[1], "last.ckpt"), most_workers=int(ranks == 2), strategy="ddp", devices=ranks)
    torch.distributed.destroy_process_group()
    print("is done")
