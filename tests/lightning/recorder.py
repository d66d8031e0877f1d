import torch
from torch.utils.data import DataLoader

from batchmove.lightning import BatchMoveMixin
from tests.helpers import QUIET, run


def recorder(pl, look=lambda module, batch: batch, mixin=True, **attributes):
    """A module whose every step appends `look(module, batch)` to its `seen`."""

    class Base(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.seen.append(look(self, batch))

        test_step = predict_step = validation_step

        def training_step(self, batch):
            self.seen.append(look(self, batch))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return type("Model", (BatchMoveMixin, Base) if mixin else (Base,), attributes)()


def loader(*batches):
    return DataLoader(batches, None, collate_fn=lambda batch: batch)


def trainer(pl, **options):
    return pl.Trainer(**QUIET | {"accelerator": "cpu", "max_epochs": 1} | options)


def run_stage(trainer, stage, module, loader=None, **options):
    getattr(trainer, stage)(module, loader, **options)
    return module.seen


STAGES = ["fit", "validate", "test", "predict"]


def one_of_two_ranks(pl, rank=0):
    """A strategy that has a data rank and no process group, as XLA's has."""

    class Strategy(pl.strategies.ParallelStrategy):
        root_device = torch.device("cpu")
        distributed_sampler_kwargs = property(lambda self: {"rank": rank, "num_replicas": 2})
        model_to_device = barrier = lambda *args, **kwargs: None
        broadcast = reduce = lambda self, value, *args, **kwargs: value

    return Strategy(parallel_devices=[Strategy.root_device])


def on_ranks(count, script, *arguments):
    """Run a script on several ranks, and return what they printed."""
    return run("tests/scripts/forked_ranks.py", count, script, *arguments)


class Regrouping:
    """A batch sampler with another number of batches in each draw. Its length is only that of a usual one."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(batch.tolist() for batch in torch.randperm(self.rows).split(int(torch.randint(1, 5, ()))))

    def __len__(self):
        return self.rows // 2


class Damaged:
    def __init__(self, values, bad):
        self.values, self.bad = values, bad

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        if row in self.bad:
            raise OSError("truncated")
        return self.values[row]
