"""The mixin's settings from YAML: python examples/lightning_cli.py fit --config examples/lightning_cli.yaml"""

from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader

from batchmove.lightning import BatchMoveMixin


class Regression(BatchMoveMixin, pl.LightningModule):
    def __init__(self, batch_mover: dict[str, Any] | None = None, prefetch_depth: int = 0) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.batch_mover, self.prefetch_depth = batch_mover, prefetch_depth
        self.layer = torch.nn.Linear(4, 1)

    def train_dataloader(self) -> DataLoader:
        sample = {"x": torch.ones(4), "lengths": 4, "timestamps": torch.tensor(1001.0)}
        return DataLoader([sample] * 8, batch_size=4)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        if batch_idx == 0:
            for name, tensor in batch.items():
                print(f"{name} is {tensor.dtype} on {tensor.device}")
        return self.layer(batch["x"]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    LightningCLI(Regression)
