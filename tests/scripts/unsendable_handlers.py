"""Spawn a process with a module, while handlers are registered that cannot be pickled. It prints each outcome."""

import multiprocessing
import threading
from types import SimpleNamespace

import pytorch_lightning as pl
import torch

import batchmove as bm
from batchmove.lightning import BatchMoveMixin

LOCK = threading.Lock()
Imported, Guarded, Replaced, Late = (
    type(name, (SimpleNamespace,), {"__module__": __name__}) for name in ("Imported", "Guarded", "Replaced", "Late")
)


def halve(obj, device):
    with LOCK:
        return SimpleNamespace(x=obj.x.to(device) / 2)


bm.register(Imported, lambda obj, device: LOCK and halve(obj, device))
bm.register(Replaced, halve)


class Model(BatchMoveMixin, pl.LightningModule):
    pass


def rank(model):
    bm.register(Late, halve)
    for cls in (Imported, Guarded, Replaced, Late, SimpleNamespace):
        try:
            print(cls.__name__, bm.move({"part": cls(x=torch.tensor(8.0))}, "cpu")["part"].x.item())
        except bm.BatchMoveError as error:
            print(cls.__name__, str(error).replace("\n", " "))


if __name__ == "__main__":
    for cls in (Guarded, Replaced, Late):
        bm.register(cls, lambda obj, device: LOCK and obj, replace=True)
    process = multiprocessing.get_context("spawn").Process(target=rank, args=(Model(),))
    process.start()
    process.join()
