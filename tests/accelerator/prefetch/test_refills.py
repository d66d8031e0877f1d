"""A loop gets from a Prefetcher what it would get from `move`, whatever the source writes its batches into."""

import array
import itertools
from collections import deque

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from tests.accelerator.device import DEVICE, costs
from tests.helpers import Frozen, Plain, assert_same, t


def nested(value, levels):
    return value if not levels else (nested(value, levels - 1),)


def set_first(holder, number):
    holder[0] = number


# What the batch holds, and how the source refills it.
NOTES = {
    "list": (lambda: [0], set_first),
    "dict": (dict, set_first),
    "deque": (deque, deque.append),
    "set": (set, set.add),
    "bytearray": (lambda: bytearray(1), set_first),
    "array.array": (lambda: array.array("i", [0]), set_first),
    "record of an array": (lambda: np.zeros(1, [("step", "i8")])[0], set_first),
    "table": (lambda: pd.Series([0]), set_first),
    "object": (Plain, lambda note, number: setattr(note, "step", number)),
    "list in a frozen record": (lambda: Frozen([0]), lambda note, number: set_first(note.x, number)),
    "long list": (lambda: [0] * 100_000, set_first),
    "long list of arrays": (lambda: list(np.zeros((1025, 1))), lambda note, number: set_first(note[-1], number)),
}


def read(batch):
    note = batch["note"]
    shown = vars(note) if isinstance(note, Plain | Frozen) else [*note][:1] + [*note][-1:]
    return batch["x"].clone().cpu().tolist(), type(note), repr(shown)


@pytest.mark.parametrize("keep", [[], ["note"]])
@pytest.mark.filterwarnings("ignore::batchmove.BatchMoveWarning")
@pytest.mark.parametrize(("make", "refill"), NOTES.values(), ids=NOTES)
def test_a_part_that_the_source_refills(make, refill, keep):
    def source():
        note = make()
        for number in range(7):
            refill(note, number)
            yield {"x": t(2) + number, "note": note}

    mover = bm.Mover(keep=keep)
    assert list(map(read, bm.Prefetcher(source(), mover=mover))) == [read(mover(each, DEVICE)) for each in source()]


def test_a_deep_part_and_one_that_changes_only_late():
    def source():
        deep, shard, vocabulary = t(1), {"name": 0}, dict.fromkeys(range(50_000))
        for number in range(12):
            shard["name"] = number // 10
            yield {"kept": nested(deep.fill_(number), 20), "vocabulary": vocabulary, "shard": shard}

    mover = bm.Mover(keep=["kept", "vocabulary"])
    found = [(repr(each["kept"]), each["shard"]["name"]) for each in bm.Prefetcher(source(), mover=mover)]
    assert found == [(repr(nested(t(1) + number, 20)), number // 10) for number in range(12)]


def test_what_the_source_leaves_alone_stays_the_one_object_and_shows_what_the_loop_does():
    config, ids = {"steps": 0}, []
    source = ({"x": t(1), "config": config, "ids": ids.append(number) or ids} for number in range(5))
    for number, batch in enumerate(bm.Prefetcher(source)):
        assert batch["config"] is config and config["steps"] == number and batch["ids"][-1] == number
        config["steps"] += 1


def test_a_batch_that_is_itself_refilled_and_has_no_tensor():
    batch = Plain(ids=[], me=None)
    batch.me = batch
    found = list(bm.Prefetcher(batch.ids.append(number) or batch for number in range(3)))
    assert [each.ids for each in found] == [[0], [0, 1], [0, 1, 2]] and all(each.me is each for each in found)


@pytest.mark.parametrize("has_own_to", [False, True])
def test_pinned_memory_that_is_refilled_through_numpy(has_own_to):
    class Own(Plain):
        def to(self, device, non_blocking=False):
            return Own(x=self.x.to(device, non_blocking=non_blocking))

    def source():
        values = t(100_000).pin_memory().numpy()
        for number in range(5):
            values[:] = number
            yield (Own if has_own_to else Plain)(x=torch.from_numpy(values))

    assert [x.cpu()[0].item() for x in [batch.x.clone() for batch in bm.Prefetcher(source())]] == [0, 1, 2, 3, 4]


def test_a_loader_that_pins_without_workers_does_not_make_the_host_wait():
    loader = DataLoader(t(6, 100_000), 1, collate_fn=lambda rows: rows[0].pin_memory())
    with costs(host_syncs=0, h2d_pageable=0):
        found = [x.clone() for x in bm.Prefetcher(loader)]
    assert_same(found, list(t(6, 100_000)))


def test_two_iterations_over_one_refilling_source():
    class Refilling:
        buffer, ids, count = bm.pin(t(100_000)), [0], itertools.count()

        def __iter__(self):
            for number in itertools.islice(self.count, 5):
                self.ids[0] = number
                yield self.buffer.fill_(number), self.ids, number

    source = Refilling()
    for pair in zip(bm.Prefetcher(source), bm.Prefetcher(source), strict=True):
        _, ids, number = pair[1]
        assert [each[0].clone().cpu()[0].item() for each in pair] == [pair[0][2], number] and ids == [number]


def test_a_kept_tensor_has_its_attributes_and_ragged_rows_are_the_batchs_own():
    def source():
        rows = np.array([[0], [0, 0]], object)
        for number in range(4):
            rows[0][0], audio = number, t(2)
            audio.rate = number
            yield {"audio": audio, "rows": rows}

    batches = bm.Prefetcher(source(), mover=bm.Mover(keep=["audio"]))
    assert [(batch["audio"].rate, batch["rows"][0][0]) for batch in batches] == [(n, n) for n in range(4)]
