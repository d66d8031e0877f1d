"""Each suggested rule is followed, as a user would, and must give what collating the shard's samples gives."""

import enum
import re

import pytest
import torch
from transformers import BatchFeature, DataCollatorWithFlattening

import batchmove as bm
from tests.helpers import Plain, assert_same, t
from tests.split.test_ragged import counts, index, offsets, rows, words

SAMPLES = list(enumerate([2, 3, 1, 3]))
Kind = enum.Enum("Kind", "dense tags")
TABLE = t(9, 2)


def images(samples):
    return torch.stack([t(3, 8, 8) + number for number, _ in samples])


def grid(samples):
    return torch.stack([counts(samples), torch.ones(len(samples), dtype=torch.int32)], 1)


def flattened(**options):
    collator = DataCollatorWithFlattening(**options)

    def collate(samples):
        batch = collator([{"input_ids": [number] * (count + 1)} for number, count in samples])
        return {key: value for key, value in batch.items() if not key.startswith("max_length")}

    return collate


COLLATES = {
    "boxes with an index": lambda s: {
        "img": images(s),
        "cls": rows(s),
        "boxes": rows(s),
        "batch_idx": index(s).float(),
    },
    "flat texts": lambda s: {"x": images(s), "all": {"sequence_idx": index(s), "text": words(s), "start": rows(s)}},
    "a grid": lambda s: BatchFeature({"ids": images(s), "pixel_values": rows(s), "image_grid_thw": grid(s)}),
    "a grid in an object": lambda s: Plain(ids=images(s), image=Plain(patches=rows(s), grid=grid(s))),
    "lengths": lambda s: Plain(y=images(s), targets=rows(s), target_lengths=counts(s)),
    "ids beside lengths": lambda s: {"y": images(s), "item_ids": rows(s)[:, 0].long() // 100, "lengths": counts(s)},
    "only points": lambda s: {"pos": rows(s), "batch": index(s)},
    "offsets in a list": lambda s: {"ids": rows(s)[:, 0], "cu_seqlens": offsets(s).tolist()},
    "packed with lengths": lambda s: {"ids": rows(s)[None, :, 0], "seq_lens": counts(s).tolist()},
    "a mean and a deviation": lambda s: {"image": images(s), "mean": t(3), "std": t(3)},
    "lengths in a list": lambda s: {"y": images(s), "points": rows(s), "num_points": counts(s).tolist()},
    "bags": lambda s: {"y": images(s), "text": rows(s)[:, 0], "offsets": offsets(s)[:-1]},
    "two features with one total": lambda s: {
        "a": {"values": rows(s), "offsets": offsets(s)},
        "b": {"values": rows(t := [(n, [3, 1, 3, 2][n]) for n, _ in s]), "offsets": offsets(t)},
    },
    "packed with offsets": flattened(return_flash_attn_kwargs=True, return_seq_idx=True),
    "packed with positions": flattened(),
    "time-major": lambda s: {"text": images(s).flatten(1).t(), "label": counts(s)},
    "a table": lambda s: {"x": images(s), "lookup_table": TABLE},
    "a square matrix": lambda s: {"x": images(s), "a": t(9, 9)},
    "a mask that broadcasts": lambda s: {"x": images(s), "mask": t(1, 8, 8)},
    "enum keys": lambda s: {Kind.dense: images(s), Kind.tags: rows(s), "tag_counts": counts(s)},
    "awkward keys": lambda s: {"x": images(s), "a.b": rows(s), 'the "lengths"_len': counts(s)},
}


def complaint(batch):
    with pytest.raises((bm.BatchMoveError, bm.BatchMoveWarning)) as caught:
        bm.split(batch, 2)
    return str(caught.value)


@pytest.mark.parametrize("name", COLLATES)
def test_following_the_advice_gives_right_shards(name):
    collate = COLLATES[name]
    (rule,) = re.findall(r"dims=(\{.*?\})\.", complaint(collate(SAMPLES)))
    dims = eval(rule, {"batchmove": bm})
    shards = bm.split(collate(SAMPLES), 2, dims=dims)
    assert_same(shards, [collate(SAMPLES[:2]), collate(SAMPLES[2:])])
    assert_same(bm.concat(shards, dims=dims), collate(SAMPLES))


@pytest.mark.parametrize(
    "batch",
    [
        {"img": t(4, 3, 8, 8), "boxes": t(9, 4)},
        {"img": t(1, 3, 8, 8), "y": t(1), "objects": t(9, 5)},
        {"ids": t(4, 7), "mask": t(4, 7), "pixel_values": t(7, 3, 8, 8)},
        {"img": t(4, 3, 8, 8), "y": t(4), "gt": t(7, 4)},
        {"ids": t(4, 7), "mask": t(4, 7), "pixel_values": t(1, 3, 8, 8)},
        {"img": t(4, 3), "boxes": t(3, 4), "class_ids": torch.tensor([0, 1, 1])},
        {"y": t(4), "x": t(9, 3), "adj": t(9, 9), "batch": index(SAMPLES)},
        {"ids": t(4, 5), "pixel_values": t(7, 3, 8, 8)},
        {"y": t(4), "x": t(9, 2), "batch": index(SAMPLES), "edge_index": torch.zeros(2, 11).long()},
        {"y": t(4), object(): t(9, 9)},
    ],
)
def test_where_nothing_shows_the_way_it_suggests_a_handler_and_no_rule(batch):
    assert "Handler" in complaint(batch) and "dims={" not in complaint(batch)


def test_a_huge_key_is_shortened():
    assert len(complaint({"k" * 10**6: t(3), "a": t(4), "b": t(4)})) < 1000
