"""One rank of a Lightning fit on CUDA under DDP: `ddp_fit.py DIRECTORY`. It writes what it saw to rankN.json there."""

import json
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, default_collate

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import QUIET, Frozen

RANKS, ROWS, BATCH_SIZE, EPOCHS = 2, 12, 2, 2


def collate(rows):
    """`rows` is a tensor in a dict, which DDP's own move would take to the device."""
    rows = default_collate(rows)
    inputs = torch.stack([rows.sin(), rows.cos(), rows / ROWS], dim=1)
    return {"pair": Frozen(inputs, (rows % 3).float()), "rows": rows}


class Regression(BatchMoveMixin, pl.LightningModule):
    batch_mover = bm.Mover(keep=["rows"])

    def __init__(self, prefetch_depth=0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.prefetch_depth, self.steps = torch.nn.Linear(3, 1), prefetch_depth, []

    def loss(self, batch):
        return (self.layer(batch["pair"].x).squeeze(1) - batch["pair"].y).square().mean()

    def training_step(self, batch):
        devices = [str(tensor.device) for tensor in (batch["pair"].x, batch["pair"].y, batch["rows"])]
        prefetched = isinstance(self.trainer.fit_loop._combined_loader.flattened[0], bm.Prefetcher)
        self.steps.append({"rows": batch["rows"].tolist(), "devices": devices, "prefetched": prefetched})
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def weights(self):
        return torch.nn.utils.parameters_to_vector(self.parameters()).tolist()


def fit(prefetch_depth):
    model, strategy = Regression(prefetch_depth), pl.strategies.DDPStrategy(process_group_backend="gloo")
    trainer = pl.Trainer(accelerator="cuda", devices=RANKS, strategy=strategy, max_epochs=EPOCHS, **QUIET)
    trainer.fit(model, DataLoader(range(ROWS), BATCH_SIZE, shuffle=True, collate_fn=collate))
    return {"steps": model.steps, "weights": model.weights()}


if __name__ == "__main__":
    report = {"plain": fit(0), "prefetched": fit(2)}
    Path(sys.argv[1], f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()
