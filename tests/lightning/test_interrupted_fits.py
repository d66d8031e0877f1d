"""Stop a fit at random, in every way that jobs stop, and resume it. It must train on what an unbroken fit does.

A batch counts as trained once the optimizer has stepped on it, since a checkpoint holds no gradients.
"""

import contextlib
import random
import signal

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.lightning.recorder import Regrouping
from tests.lightning.recorder import trainer as cpu_trainer
from tests.loaders.resumable import UNSEEDED, Seekable, identify
from tests.loaders.stream.test_streams import shuffle_buffer

EPOCHS = 3
SOURCES = UNSEEDED | {
    "varying steps": lambda: bm.DatasetLoader(range(14), batch_sampler=Regrouping(14)),
    "seekable": lambda: bm.IterableLoader(Seekable()),
    "shuffle buffer": lambda: bm.IterableLoader(shuffle_buffer),
}
COMPANIONS = [
    lambda: bm.IterableLoader(lambda: iter(torch.arange(4).split(1))),
    lambda: bm.DatasetLoader(range(8), 2, shuffle=True),
    lambda: bm.DatasetLoader(range(16), 2, shuffle=True),
]
HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
]
STOPS = [
    *((how, hook) for how in ("save and die", "raise") for hook in HOOKS),
    *[("raise", "training_step"), ("raise", "on_after_batch_transfer")] * 2,
    *[("sigterm", "training_step")] * 2,
    *[("should_stop", "on_train_batch_end"), ("max_steps", None), ("max_epochs", None)] * 3,
]


class Killed(Exception):
    pass


class Model(BatchMoveMixin, pl.LightningModule):
    def __init__(self, make_loader, habits, stop=(None, None), after=0, path=None):
        super().__init__()
        self.weight, self.seen, self.accumulated = torch.nn.Parameter(torch.ones(1)), [], []
        self.train_dataloader, self.habits = make_loader, habits
        (self.how, self.hook), self.after, self.path = stop, after, path

    def at(self, hook):
        if hook in self.habits:
            with contextlib.suppress(TypeError):  # there are several loaders
                next(iter(self.trainer.train_dataloader))
        if hook != self.hook or len(self.seen + self.accumulated) < self.after:
            return
        if self.how == "should_stop":
            self.trainer.should_stop = True
            return
        if self.how == "sigterm":
            signal.raise_signal(signal.SIGTERM)
            return
        if self.how == "save and die":
            self.trainer.save_checkpoint(self.path)
        raise Killed

    def training_step(self, batch, batch_idx):
        self.at("training_step")
        parts = batch if isinstance(batch, list) else [batch]
        rows = [part is not None and identify(part) for part in parts]
        self.accumulated.append((self.current_epoch, batch_idx, rows))
        return self.weight.sum()

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.seen, self.accumulated = self.seen + self.accumulated, []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.at("on_after_batch_transfer")
        return batch

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if "estimates" in self.habits:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)


for name in HOOKS:
    setattr(Model, name, lambda self, *arguments, name=name: self.at(name))


class SaveOnException(pl.Callback):
    def on_exception(self, trainer, module, exception):
        if module.how in ("raise", "sigterm"):
            trainer.save_checkpoint(module.path)


def random_job(kind, rng):
    """How to make the loaders, what the module's hooks do, the Trainer's settings, and the validation loader."""
    companion = rng.choice([None] * 4 + COMPANIONS)
    mode = rng.choice(["max_size_cycle", "max_size_cycle", "min_size", "max_size"])
    wrap = rng.choice([lambda loader: loader] * 3 + [bm.Prefetcher])
    order = rng.choice([1, -1])

    def make_loader():
        loader = wrap(SOURCES[kind]())
        return loader if companion is None else CombinedLoader([loader, companion()][::order], mode)

    settings = {
        "limit_train_batches": rng.choice([None, None, 4, 50]),
        "accumulate_grad_batches": rng.choice([1, 1, 2, 4]),
        "reload_dataloaders_every_n_epochs": rng.choice([0, 0, 1, 2]),
        "num_sanity_val_steps": rng.choice([0, 1]),
        "val_check_interval": rng.choice([None, None, 2]),
        "check_val_every_n_epoch": rng.choice([1, 1, 2]),
    }
    habits = rng.sample(
        ["estimates", "on_train_start", "on_train_epoch_start", "on_train_batch_end"], rng.randint(0, 1)
    )
    return make_loader, habits, settings, rng.choice([None, bm.DatasetLoader(range(2), 1)])


def check_chain(kind, seed, path, make_trainer=cpu_trainer, prefetch_depth=0):
    rng = random.Random(f"{kind} {seed}")
    make_loader, habits, settings, validation = random_job(kind, rng)

    def fit(model, resume, **limits):
        model.prefetch_depth = prefetch_depth
        other_seed = rng.getrandbits(32) if resume else 0
        torch.manual_seed(other_seed if resume and seen else 0)  # then only the checkpoint knows the order
        trainer = make_trainer(pl, callbacks=[SaveOnException()], **{"max_epochs": EPOCHS} | settings | limits)
        with contextlib.suppress(Killed, SystemExit):
            trainer.fit(model, val_dataloaders=validation, ckpt_path=resume)
            trainer.save_checkpoint(path)
        return trainer

    fit(whole := Model(make_loader, habits), None)
    seen, story, trainer = [], [], None
    for stop in [*rng.choices(STOPS, k=rng.randint(1, 4)), (None, None)]:
        after, limits = rng.choice([0, 1, 1, 2, 3, 4, 5, 6, 6, 8]), rng.choice([{}, {}, {"max_steps": 1000}])
        if stop[0] == "max_steps":
            limits = {"max_steps": (trainer.global_step if trainer else 0) + max(1, after)}
        elif stop[0] == "max_epochs":
            limits = limits | {"max_epochs": min(EPOCHS, seen[-1][0] + 2 if seen else 1)}
        model = Model(make_loader, habits, stop, after, path)
        trainer = fit(model, path if trainer else None, **limits)
        seen += model.seen
        story.append((stop, limits, len(model.seen)))
    assert seen == whole.seen, (habits, settings, validation, story)


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("seed", range(8))
def test_any_chain_of_stops_and_resumes_trains_as_an_unbroken_fit(kind, seed, tmp_path):
    check_chain(kind, seed, tmp_path / "last.ckpt")
