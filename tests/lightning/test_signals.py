"""A signal handler can save a checkpoint between any two lines. Each must resume to the unbroken fit's weights."""

import io
import sys

import pytest
import pytorch_lightning as pl
import torch

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.lightning.recorder import trainer as cpu_trainer

EPOCHS, ROWS = 3, 5


class Model(BatchMoveMixin, pl.LightningModule):
    """Each weight counts how often the optimizer has stepped on one row in one epoch."""

    def __init__(self, make_loader):
        super().__init__()
        self.counts, self.make_loader = torch.nn.Parameter(torch.zeros(EPOCHS, ROWS + EPOCHS)), make_loader

    def train_dataloader(self):
        return self.make_loader(self.current_epoch)

    def training_step(self, batch, batch_idx):
        return -self.counts[self.current_epoch, batch].sum() * (1 + batch_idx)  # and its place in the order

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def checkpoints_at_every_line(trainer, fit):
    """The distinct ones, from the lines of Lightning's loops and of batchmove."""
    found = {}

    def at_line(frame, event, argument):
        if event == "line" and trainer.optimizers and trainer.state.fn == "fit":
            loop, counts = trainer.fit_loop.state_dict(), trainer.lightning_module.counts.tolist()
            batches, states = loop["epoch_loop.batch_progress"], loop["state_dict"].get("combined_loader", ())
            key = str([loop["epoch_progress"], batches, [state["position"] for state in states], trainer.global_step])
            if found.setdefault(trainer.global_step, counts) == counts and key not in found:  # not within the optimizer
                torch.save(trainer._checkpoint_connector.dump_checkpoint(), file := io.BytesIO())
                found[key] = file.getvalue()
        return at_line

    def at_call(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        is_traced = module.endswith(("fit_loop", "epoch_loop", "_resume", "trainer_epochs", "_loaders.base", "tracker"))
        return at_line if is_traced else None

    sys.settrace(at_call)
    try:
        fit()
    finally:
        sys.settrace(None)
    return {key: saved for key, saved in found.items() if isinstance(key, str)}


def dataset(epoch):
    return bm.DatasetLoader(range(ROWS), 2, shuffle=True)


JOBS = {
    "a dataset": (dataset, {}),
    "accumulating a stream": (
        lambda epoch: bm.IterableLoader(lambda: iter(torch.randperm(ROWS).split(2))),
        {"accumulate_grad_batches": 2},
    ),
    "a dataset that grows": (
        lambda epoch: bm.DatasetLoader(range(ROWS + epoch), 3, shuffle=True),
        {"reload_dataloaders_every_n_epochs": 1},
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_checkpoint_from_between_any_two_lines_resumes_exactly(job, tmp_path):
    make_loader, options = JOBS[job]

    def make():
        torch.manual_seed(0)
        return cpu_trainer(pl, max_epochs=EPOCHS, **options), Model(make_loader)

    trainer, whole = make()
    saved = checkpoints_at_every_line(trainer, lambda: trainer.fit(whole, val_dataloaders=[[0]]))
    assert len(saved) > 40
    for key, checkpoint in saved.items():
        (path := tmp_path / "signal.ckpt").write_bytes(checkpoint)
        trainer, resumed = make()
        trainer.fit(resumed, val_dataloaders=[[0]], ckpt_path=path)
        assert resumed.counts.tolist() == whole.counts.tolist(), key
