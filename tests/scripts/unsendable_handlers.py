"""Spawn a process as the mixin does, while handlers are registered that cannot be pickled. It prints each outcome."""

import multiprocessing
import threading
from types import SimpleNamespace

import torch

import batchmove as bm
from batchmove._registry import SpawnRegistrations

LOCK = threading.Lock()
Imported, Guarded, Replaced, Late = (
    type(name, (SimpleNamespace,), {"__module__": __name__}) for name in ("Imported", "Guarded", "Replaced", "Late")
)


def halve(obj, device):
    with LOCK:
        return SimpleNamespace(x=obj.x.to(device) / 2)


bm.register(Imported, lambda obj, device: LOCK and halve(obj, device))
bm.register(Replaced, halve)


def rank(registrations):
    bm.register(Late, halve)
    for cls in (Imported, Guarded, Replaced, Late, SimpleNamespace):
        try:
            print(cls.__name__, bm.move({"part": cls(x=torch.tensor(8.0))}, "cpu")["part"].x.item())
        except bm.BatchMoveError as error:
            print(cls.__name__, str(error).replace("\n", " "))


if __name__ == "__main__":
    for cls in (Guarded, Replaced, Late):
        bm.register(cls, lambda obj, device: LOCK and obj, replace=True)
    process = multiprocessing.get_context("spawn").Process(target=rank, args=(SpawnRegistrations(),))
    process.start()
    process.join()
