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

import batchmove as bm
from batchmove.lightning import BatchMoveMixin

STAGES = {"fit": "training", "validate": "validation, with a logged mean"}


class Stock(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        self.marks: list[float] = []

    def training_step(self, batch: Any) -> torch.Tensor:
        self.marks.append(time.perf_counter())
        return torch.nn.functional.mse_loss(self.net(batch["x"]), batch["y"])

    def validation_step(self, batch: Any) -> None:
        self.marks.append(time.perf_counter())
        self.log("loss", torch.nn.functional.mse_loss(self.net(batch["x"]), batch["y"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class Moving(Stock):
    """The same transfer as the mixin's, with none of its diagnostics or other hooks."""

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return bm.move(batch, device)


class Mixed(BatchMoveMixin, Stock):
    pass


def step_time(model: Stock, stage: str, steps: int) -> float:
    batch = {"x": torch.randn(32, 32), "y": torch.randn(32, 1)}
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    loader = torch.utils.data.DataLoader(range(32 * steps), 32, collate_fn=lambda rows: batch)
    if stage == "fit":
        trainer.fit(model, loader)
    else:
        trainer.validate(model, loader, verbose=False)
    return statistics.median(b - a for a, b in zip(model.marks, model.marks[1:], strict=False))


def rows_for(stage: str, quick: bool) -> list[list[str]]:
    rounds = [
        {model: step_time(model(), stage, 10 if quick else 100) for model in (Stock, Moving, Mixed)}
        for _ in range(1 if quick else 150)
    ]
    rows = []
    for name, peer in (("a hook that only calls move", Moving), ("stock Lightning", Stock)):
        cost = statistics.median(times[Mixed] / times[peer] for times in rounds) - 1
        step = statistics.median(times[peer] for times in rounds)
        target = f" (target under 1%: {'met' if cost < 0.01 else 'MISSED'})" if stage == "fit" else ""
        rows.append([STAGES[stage], name, f"{step * 1e6:.0f}", f"{cost:+.1%}{target}"])
    return rows


def main(quick: bool) -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as Mixed.failed_batch_dir:
        rows = [row for stage in STAGES for row in rows_for(stage, quick)]
    common.report("The mixin, with failed_batch_dir", ["Step", "Against", "Its step, µs", "Cost"], rows)


if __name__ == "__main__":
    main(common.parser(__doc__).parse_args().quick)
