"""A worker's blocks are used again while copies to the card are still running. No batch may show that."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import batchmove as bm
from tests import drycuda
from tests.helpers import Frozen, assert_same

PINNING = {
    "none": {},
    "torch's": {"pin_memory": True},
    "ours": {"pin": True},
    "both": {"pin_memory": True, "pin": True},
}


def collate(rows):
    images = default_collate([torch.full((3, 256, 256), float(row)) for row in rows])
    return {"images": images, "last": images.permute(0, 2, 3, 1), "kept": images + 1, "record": Frozen(images[:, 0])}


def loader(pin=False, **options):
    collate_fn = bm.PackedCollate(collate, pin=pin)
    return bm.DatasetLoader(range(48), 2, collate_fn=collate_fn, num_workers=1, timeout=100, **options)


@pytest.mark.parametrize("is_prefetched", [False, True])
@pytest.mark.parametrize("pinning", PINNING.values(), ids=PINNING)
def test_batches_are_right_however_late_their_copies_end(pinning, is_prefetched):
    mover, source = bm.Mover(keep=["kept"]), loader(**pinning)
    with drycuda.late_copies():
        moved = bm.Prefetcher(source, mover=mover) if is_prefetched else (mover(batch, "cuda") for batch in source)
        # Only every fifth keeps its host tensor, so the others' blocks go back to the worker at once.
        found = [batch if number % 5 == 0 else batch | {"kept": None} for number, batch in enumerate(moved)]
        for batch, wanted in zip(found, DataLoader(range(48), 2, collate_fn=collate), strict=True):
            assert_same(batch, wanted | ({"kept": None} if batch["kept"] is None else {}))
            assert batch["last"].is_cuda and batch["last"].stride() == wanted["last"].stride()


@pytest.mark.parametrize("pinning", PINNING.values(), ids=PINNING)
def test_leaving_each_epoch_early_holds_no_more_memory(pinning):
    batches, held = bm.Prefetcher(loader(persistent_workers=True, **pinning)), []
    for _ in range(4):
        next(iter(batches))
        held.append(torch.cuda.memory_allocated())
    assert len(set(held)) == 1


def test_a_prefetcher_does_not_copy_what_a_workers_batch_holds_on_the_host():
    source, before = loader(pin_memory=True), torch.cuda.memory_allocated()
    batches = iter(bm.Prefetcher(source, mover=bm.Mover(keep=["kept"])))
    assert next(batches)["kept"].is_pinned() and torch.cuda.memory_allocated() > before  # a copy would not be pinned
