"""One rank of Lightning runs under FSDP and FSDP2: `sharded_fit.py DIRECTORY`. It writes what it saw to rankN.json."""

import collections
import dataclasses
import json
import sys
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.distributed import fsdp
from torch.utils.data import DataLoader, default_collate

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import QUIET, Plain

RANKS, ROWS = 2, 8


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    rows: torch.Tensor
    time: torch.Tensor
    box: Plain


def collate(rows):
    rows = default_collate(rows)
    return Batch(torch.stack([rows.sin(), rows.cos()], dim=1), rows, torch.tensor([1001.0]), Plain(x=torch.ones(1)))


def facts(x, rows, time, box):
    return [f"{x.device.type} {x.dtype}", rows.device.type, time.item(), str(box.x.dtype)]


class Net(nn.Module):
    """Notes its inputs, which come as a whole batch or one by one."""

    def __init__(self, seen):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = nn.Linear(2, 1), seen

    def forward(self, x, rows_and_time=None, box=None):
        inputs = (x.x, x.rows, x.time, x.box) if hasattr(x, "rows") else (x, *rows_and_time, box)
        self.seen.append(facts(*inputs))
        return (self.layer(inputs[0]) - 1).square().mean()


class Model(BatchMoveMixin, pl.LightningModule):
    batch_mover = bm.Mover(keep=["rows"], dtype={"time": None})

    def __init__(self):
        super().__init__()
        self.report = {"step": [], "net": [], "rows": [], "losses": []}
        self.net = Net(self.report["net"])

    def training_step(self, batch):
        self.report["step"].append(facts(batch.x, batch.rows, batch.time, batch.box))
        self.report["rows"].append(batch.rows.tolist())
        self.report["losses"].append((loss := self.loss(batch)).item())
        return loss

    def validation_step(self, batch):
        self.report["step"].append(facts(batch.x, batch.rows, batch.time, batch.box))

    def loss(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Prefetching(Model):
    prefetch_depth = 2


class Rearranging(Model):
    """Its hook makes a float32 tensor, and puts the exempt one where the pattern does not fit."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch.x.float() * 1, batch.rows, batch.time, batch.box]

    def training_step(self, batch):
        return super().training_step(Batch(*batch))

    def validation_step(self, batch):
        super().validation_step(Batch(*batch))


class RearrangingAndPrefetching(Rearranging):
    prefetch_depth = 2


BF16 = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)


class ShardedNet(Model):
    def configure_model(self):
        fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"], mp_policy=BF16)


class ShardedNetGivenParts(ShardedNet):
    def loss(self, batch):
        return self.net(batch.x, (batch.rows, batch.time), box=batch.box)


class ShardedNetGivenANewBatch(ShardedNet):
    def loss(self, batch):
        return self.net(dataclasses.replace(batch, x=batch.x * 1))


class ShardedNetOfADrawingStep(ShardedNet):
    def training_step(self, dataloader_iter):
        return super().training_step(self.transfer_batch_to_device(next(dataloader_iter)[0], self.device, 0))


Inputs = collections.namedtuple("Inputs", "x rows time box")


class Outer(nn.Module):
    """Hands its net an activation, together with parts of the batch. FSDP2 must hook the one, and leave the others."""

    def __init__(self, net):
        super().__init__()
        self.net, self.scale = net, nn.Parameter(torch.ones(2))

    def forward(self, batch):
        x = batch.x * (1 + 0 * self.scale)
        return self.net(Inputs(x, batch.rows, batch.time, batch.box))


class ShardedTwice(Model):
    def configure_model(self):
        self.net.layer.register_forward_pre_hook(self.check_activation)
        self.net = Outer(self.net)
        for module in (self.net.net, self.net):
            fsdp.fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=BF16)

    def check_activation(self, layer, inputs):
        assert "PostBackward" in inputs[0].grad_fn.name()


class ShardedStep(Model):
    def configure_model(self):
        fsdp.fully_shard(self, mesh=self.device_mesh["data_parallel"], mp_policy=BF16)
        fsdp.register_fsdp_forward_method(self, "training_step")
        fsdp.register_fsdp_forward_method(self, "validation_step")


def fsdp1():
    return pl.strategies.FSDPStrategy(process_group_backend="gloo")


def fsdp2():
    return pl.strategies.ModelParallelStrategy(RANKS, 1, process_group_backend="gloo")


FITS = {
    "fsdp 32-true": (Model, fsdp1, "32-true"),
    "fsdp bf16-true": (Model, fsdp1, "bf16-true"),
    "fsdp bf16-mixed": (Model, fsdp1, "bf16-mixed"),
    "fsdp prefetching": (Prefetching, fsdp1, "bf16-mixed"),
    "fsdp rearranging": (Rearranging, fsdp1, "bf16-true"),
    "fsdp rearranging and prefetching": (RearrangingAndPrefetching, fsdp1, "bf16-true"),
    "fsdp2 net": (ShardedNet, fsdp2, "32-true"),
    "fsdp2 net given parts": (ShardedNetGivenParts, fsdp2, "32-true"),
    "fsdp2 net given a new batch": (ShardedNetGivenANewBatch, fsdp2, "32-true"),
    "fsdp2 net of a drawing step": (ShardedNetOfADrawingStep, fsdp2, "32-true"),
    "fsdp2 net in a net": (ShardedTwice, fsdp2, "32-true"),
    "fsdp2 step": (ShardedStep, fsdp2, "32-true"),
}


def fit(model_class, strategy, precision):
    trainer = pl.Trainer(
        accelerator="cuda", devices=RANKS, strategy=strategy(), precision=precision, max_epochs=2, **QUIET
    )
    loader = DataLoader(range(ROWS), 2, collate_fn=collate)
    trainer.fit(model := model_class(), loader, loader)
    return model.report


VALUES = torch.tensor([9.0, 1, 2, 4, 3, 20, 5])


class Evaluated(BatchMoveMixin, pl.LightningModule):
    """Every step gathers the layer's weights, so a rank that took fewer steps would leave the other waiting."""

    prefetch_depth = 2

    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(1, 1), torchmetrics.CatMetric()
        nn.init.ones_(self.layer.weight), nn.init.zeros_(self.layer.bias)

    def validation_step(self, batch):
        outputs = self.layer(batch[:, None])
        self.log("mean", outputs.mean(), sync_dist=True, on_step=True, on_epoch=True)
        self.log(f"rank {self.global_rank}", outputs.sum(), sync_dist=True, reduce_fx="sum")
        self.seen.update(outputs)

    def predict_step(self, batch):
        return Plain(outputs=self.layer(batch[:, None]))


class EvaluatedInParts(Evaluated):
    def configure_model(self):
        fsdp.fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])


EVALUATIONS = {"fsdp evaluation": (Evaluated, fsdp1), "fsdp2 evaluation": (EvaluatedInParts, fsdp2)}
UNEVEN = {
    "rows": lambda: bm.DatasetLoader(VALUES, 1),
    "one row": lambda: bm.DatasetLoader(VALUES[:1], 1),
    "stream": lambda: bm.IterableLoader(lambda: iter(VALUES.split(3)), shard=True),
}


def evaluate(model_class, strategy, loader):
    def trainer():
        options = {"accelerator": "cuda", "devices": RANKS, "inference_mode": False}
        return pl.Trainer(strategy=strategy(), **options, **QUIET)

    class Computes(pl.Callback):
        def on_validation_epoch_end(self, trainer, module):
            report["metric"] = sorted(module.seen.compute().flatten().tolist())

    report = {}
    (used := trainer()).callbacks.append(Computes())
    (report["logged"],) = used.validate(model_class(), loader(), verbose=False)
    predictions = [each.outputs for each in trainer().predict(model_class(), loader())]
    assert all(outputs.is_cpu for outputs in predictions)
    return report | {"predicted": [value for outputs in predictions for value in outputs.flatten().tolist()]}


if __name__ == "__main__":
    warnings.simplefilter("error", bm.BatchMoveWarning)
    report = {name: fit(*arguments) for name, arguments in FITS.items()}
    for name, arguments in EVALUATIONS.items():
        report[name] = {kind: evaluate(*arguments, loader) for kind, loader in UNEVEN.items()}
    Path(sys.argv[1], f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
