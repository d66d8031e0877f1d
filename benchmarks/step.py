"""What the mixin adds to the step of a small model under Lightning, when nothing fails."""

import logging
import statistics
import tempfile
import time
import warnings
from typing import Any

import common
import pytorch_lightning as pl
import torch

from batchmove.lightning import BatchMoveMixin


class Stock(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        self.marks: list[float] = []

    def training_step(self, batch: Any) -> torch.Tensor:
        self.marks.append(time.perf_counter())
        return torch.nn.functional.mse_loss(self.net(batch["x"]), batch["y"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class Mixed(BatchMoveMixin, Stock):
    pass


def step_time(model: Stock, steps: int) -> float:
    batches = [{"x": torch.randn(32, 32), "y": torch.randn(32, 1)}] * steps
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    pl.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(model, torch.utils.data.DataLoader(batches, None))
    return statistics.median(b - a for a, b in zip(model.marks, model.marks[1:], strict=False))


def main(quick: bool) -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    ratios = []
    with tempfile.TemporaryDirectory() as Mixed.failed_batch_dir:
        for _ in range(1 if quick else 60):
            stock, ours = (step_time(model, 10 if quick else 150) for model in (Stock(), Mixed()))
            ratios.append((ours / stock, stock, ours))
    ratio, stock, ours = sorted(ratios)[len(ratios) // 2]
    cost = f"{ratio - 1:+.1%} (target under 1%: {'met' if ratio < 1.01 else 'MISSED'})"
    row = [f"{stock * 1e6:.0f}", f"{ours * 1e6:.0f}", cost]
    common.report("A training step, µs", ["Stock", "Mixin, with failed_batch_dir", "Cost"], [row])


if __name__ == "__main__":
    main(common.parser(__doc__).parse_args().quick)
