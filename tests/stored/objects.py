"""The objects in tests/fixtures/pickles-v1, and the script that stored them.

    python -m tests.stored.objects DIRECTORY

The pickles name the classes and functions of this file, so those keep their names. They hold no lambda,
because a pickled lambda loads only on the Python version that made it.
"""

import functools
import pickle
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import default_collate
from torchtext import data

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import QUIET, Frozen, Plain, Rows, bucket, stream_dataset, t, text_dataset
from tests.loaders.resumable import Counting, identify


def text_length(example):
    return len(example.text)


def to_device(obj, device):
    return Frozen(obj.x.to(device), "moved by the function")


def dataset():
    return text_dataset(tokenize=str.split)


def text_loader(**options):
    return bm.TorchtextLoader(bucket(dataset(), sort_key=text_length), seed=3, **options)


def stream_loader():
    return bm.IterableLoader(Counting(), shard=True)


def started(loader):
    """In its second epoch, after two batches."""
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    return loader


def loaded(make):
    """With a state that it has yet to resume from."""
    loader = make()
    loader.load_state_dict(started(make()).state_dict())
    return loader


def mover():
    registry = bm.Registry()
    registry.register(Plain, bm.Fields("x", "n", keep=["n"], dims={"x": 1}))
    registry.register(Frozen, to_device)
    return bm.Mover(keep=["lengths"], dtype={"x": torch.float16}, dims={"x": 0}, pack=False, registry=registry)


class Model(BatchMoveMixin, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen.append(identify(batch))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def module():
    model = Model()
    model.batch_mover, model.loader = bm.Mover(keep=["text.1"]), text_loader()
    model.dataset, model.rows = model.loader.dataset, Rows([t(2)])
    model.running = iter(bucket(model.dataset, sort_key=text_length, shuffle=False))
    next(model.running)
    return model


def trainer(**options):
    return pl.Trainer(**QUIET | {"accelerator": "cpu", "max_epochs": 3} | options)


def trained_loader():
    trainer(max_epochs=1).fit(Model(), loader := text_loader())
    return loader


def usage_error():
    try:
        bm.Mover(pack="yes")
    except bm.BatchMoveError as error:
        return error


class Named(bm.Fields):
    def __init__(self):
        super().__init__("x", "n", keep=["n"])


def registry_with_a_fields_subclass():
    registry = bm.Registry()
    registry.register("tests.helpers.Plain", Named())
    return registry


def raised(function, *arguments):
    try:
        function(*arguments)
    except bm.BatchMoveError as error:
        error.add_note("a note")
        return error


def errors():
    careless = bm.Registry()
    careless.register(Plain, lambda obj, device: vars(obj).update(x=obj.x.to(device)) or obj)
    return [
        raised(bm.split, {"a": t(2), "b": t(3)}, 2),
        raised(bm.Fields("absent").flatten, Plain()),
        raised(functools.partial(bm.testing.check_handler, registry=careless), Plain(x=t(2))),
        bm.BatchMoveWarning("a warning"),
    ]


def exported():
    """What release 0.1 exported, by name."""
    names = """BatchMoveError BatchMoveWarning DataParallel DistributedDataParallel Fields Handler IterableLoader Mover
    PackedCollate Prefetcher Registry TorchtextLoader audit batch_size concat describe explain gather load_batch move
    pin register scatter split"""
    others = [BatchMoveMixin, bm.testing.check_handler, bm.Registry.default, bm.Mover.move]
    return [getattr(bm, name) for name in names.split()] + others


LOADERS = {
    "torchtext-loader": text_loader,
    "torchtext-loader-started": lambda: started(text_loader(rank=1, world_size=2)),
    "torchtext-loader-loaded": lambda: loaded(text_loader),
    "torchtext-loader-trained": trained_loader,
    "bptt-loader": lambda: bm.TorchtextLoader(data.BPTTIterator(stream_dataset(), 4, 5)),
    "iterable-loader": stream_loader,
    "iterable-loader-started": lambda: started(stream_loader()),
    "iterable-loader-loaded": lambda: loaded(stream_loader),
    "prefetcher": lambda: bm.Prefetcher([t(2), t(3)], "cpu", depth=3, mover=bm.Mover(dtype=torch.float64)),
    "prefetcher-resumable": lambda: bm.Prefetcher(loaded(text_loader)),
}
OTHERS = {
    "mover": mover,
    "mover-default-registry": lambda: bm.Mover(registry=bm.Registry.default()),
    "packed-collate": lambda: bm.PackedCollate(default_collate, pin=True),
    "batch": lambda: next(iter(text_loader())),
    "module": module,
    "data-parallel": lambda: bm.DataParallel(torch.nn.Identity(), mover=bm.Mover(dtype=torch.float64)),
    "audit-report": lambda: bm.audit([{"text": "fine"}, {"text": ""}], progress=False),
    "description": lambda: bm.describe({"x": t(2)}),
    "error": usage_error,
    "errors": errors,
    "registry": registry_with_a_fields_subclass,
    "exported": exported,
    "partial": lambda: functools.partial(bm.move, device="meta", keep=["n"]),
    "sampler": lambda: text_loader().sampler,
}
CHECKPOINTS = {"torchtext-loader": text_loader, "iterable-loader": stream_loader}
CHECKPOINT_STEP = 8


class SaveInMidEpoch(pl.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == CHECKPOINT_STEP:
            trainer.save_checkpoint(self.path)


def store(directory):
    directory.mkdir()
    for name, make in (LOADERS | OTHERS).items():
        (directory / f"{name}.pkl").write_bytes(pickle.dumps(make(), protocol=4))
    for name, make in CHECKPOINTS.items():
        trainer(callbacks=[SaveInMidEpoch(directory / f"{name}.ckpt")]).fit(Model(), make())


if __name__ == "__main__":
    from tests.stored import objects  # so that the pickles do not name __main__

    objects.store(Path(sys.argv[1]))
