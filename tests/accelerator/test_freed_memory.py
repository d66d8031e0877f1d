"""No allocator runs Python's collector, so a tensor in a reference cycle holds device memory for as long as it likes.

A forked worker also inherits such garbage, and aborts when it frees a pinned tensor. So each call runs here with the
collector off, and must leave no tensor for it.
"""

import contextlib
import gc
import itertools
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from batchmove.testing import check_handler
from tests.accelerator.device import DEVICE, DEVICES
from tests.helpers import Frozen, Pair, Plain, t

pytestmark = pytest.mark.filterwarnings("ignore::batchmove.BatchMoveWarning")


class InPlace(Plain):
    def to(self, device):
        self.x = self.x.to(device)
        return self


class Copying(Plain):
    def to(self, device):
        return Copying(x=self.x.to(device), parts={"a": [self.x.to(device)]})


class Unmovable(Plain):
    def to(self, device):
        raise bm.BatchMoveError("no")


def batch(rows=range(4)):
    def x():
        return torch.tensor([[row, 1.0, 2.0] for row in rows])

    records = {"record": Frozen(Pair(x(), [x()])), "plain": Plain(x=x()), "many": {str(n): x() for n in range(2)}}
    return records | {"in place": InPlace(x=x()), "copying": Copying(x=x()), "names": list(map(str, rows))}


def bad_batch():
    return batch() | {"bad": Unmovable(x=t(7))}


def batches(last=batch):
    return (make() for make in (batch, batch, last))


def dataset_loader(collate=batch, **options):
    return bm.DatasetLoader(range(12), 4, collate_fn=collate, **options)


def explain():
    with bm.explain(on_host := batch(), torch.nn.Linear(3, 1).to(DEVICE)):
        raise bm.BatchMoveError(f"Expected all tensors to be on the same device: {len(on_host)}")


def collect():
    loader = dataset_loader(shuffle=True)
    bm.collect(list(loader), loader)


def resume(loader):
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    list(loader)


class Reads(torch.nn.Module):
    def forward(self, shard):
        return {"x": shard["plain"].x}


CALLS = {
    "move": lambda: bm.move(batch(), DEVICE),
    "move, packed": lambda: bm.move(batch(), DEVICE, pack=True),
    "move with rules": lambda: bm.move(batch(), DEVICE, keep=["plain"], dtype=torch.half),
    "move, failing": lambda: bm.move(bad_batch(), DEVICE),
    "pin": lambda: bm.pin(batch()),
    "batch_size": lambda: bm.batch_size(batch()),
    "batch_size, failing": lambda: bm.batch_size(bad_batch()),
    "split and concat": lambda: bm.concat(bm.split(batch(), 2)),
    "split, ragged": lambda: bm.concat(bm.split({"x": t(6), "y": t(3)}, 2, dims=EACH), dims=EACH),
    "split, failing": lambda: bm.split(bad_batch(), 2),
    "concat, failing": lambda: bm.concat([batch(), bad_batch()]),
    "scatter and gather": lambda: bm.gather(bm.scatter(batch(), DEVICES), DEVICE),
    "infer_dims": lambda: bm.infer_dims(batch, range(20)),
    "StaticBatch": lambda: bm.StaticBatch(batch(), DEVICE).load(batch()),
    "StaticBatch, failing": lambda: bm.StaticBatch(batch(), DEVICE).load(bad_batch()),
    "Prefetcher": lambda: list(bm.Prefetcher(batches())),
    "Prefetcher, failing": lambda: list(bm.Prefetcher(batches(bad_batch))),
    "Prefetcher, left with a failed copy": lambda: next(iter(bm.Prefetcher(batches(bad_batch)))),
    "Prefetcher, left with a failed source": lambda: next(iter(bm.Prefetcher(batches(explain)))),
    "DatasetLoader": lambda: resume(bm.Prefetcher(dataset_loader())),
    "IterableLoader": lambda: resume(bm.IterableLoader(batches)),
    "IterableLoader, failing": lambda: list(bm.IterableLoader(lambda: batches(explain))),
    "DatasetLoader, failing": lambda: list(dataset_loader(lambda rows: explain())),
    "DatasetLoader, with workers": lambda: resume(dataset_loader(num_workers=1)),
    "collect": collect,
    "collect, failing": lambda: bm.collect([batch(), batch()], dataset_loader()),
    "PackedCollate": lambda: list(DataLoader(range(8), 4, collate_fn=bm.PackedCollate(batch, pin=True))),
    "DataParallel": lambda: bm.DataParallel(Reads())(batch()),
    "describe": lambda: bm.describe(batch()),
    "describe, with a broken part": lambda: bm.describe(batch(), registry=BROKEN),
    "explain": explain,
    "profile": lambda: bm.profile(dataset_loader(), DEVICE, step=len, batches=3),
    "audit": lambda: bm.audit([batch(), batch(), bad_batch()], progress=False),
    "check_handler": lambda: check_handler(InPlace(x=t(4))),
}
EACH = {"x": bm.Ragged(each=2)}
BROKEN = bm.Registry()
BROKEN.register(Frozen, bm.Fields("missing"))


@pytest.fixture(scope="module", autouse=True)
def no_collector():
    gc.collect()
    gc.freeze()  # so that each collection is quick
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


def garbage_of(call, fails):
    gc.collect()
    with pytest.raises(bm.BatchMoveError) if fails else contextlib.nullcontext():
        call()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        return gc.garbage.copy()
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("name", CALLS)
def test_a_call_leaves_no_tensor_to_the_collector(name):
    names = {type(each).__name__ for each in garbage_of(CALLS[name], fails=name.endswith(("failing", "explain")))}
    assert "Tensor" not in names, " ".join(sorted(names))


@pytest.mark.parametrize("call", [lambda each: bm.move(each, DEVICE), lambda each: bm.split(each, 2), bm.describe])
@pytest.mark.parametrize("has_own_to", [False, True])
def test_a_class_that_is_made_for_each_batch_does_not_keep_the_batches(call, has_own_to):
    def collate():
        images = alive[next(numbers)] = t(4)

        class Batch(InPlace if has_own_to else Plain):
            def first(self):
                return images[0]

        return Batch(x=images)

    alive, numbers = weakref.WeakValueDictionary(), itertools.count()
    for _ in range(40):
        call(collate())
    gc.collect()  # a class is always in a cycle
    assert len(alive) < 10
