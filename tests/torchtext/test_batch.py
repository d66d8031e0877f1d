import pytest
import torch
from torchtext import data

import batchmove as bm
from tests.helpers import assert_same, stream_dataset, tensors, text_batch


def every_kind(count):
    extra = [
        ("chars", data.NestedField(data.Field(tokenize=list), include_lengths=True)),
        ("first", data.Field(batch_first=True, include_lengths=True)),
        ("square", data.Field(fix_length=count)),
        ("raw", data.RawField()),
        ("unused", None),
    ]
    return text_batch(count, extra=extra)


def test_every_field_kind_moves():
    batch = every_kind(4)
    moved = bm.move(batch, "meta", keep=["text.1"])
    assert [tensor for tensor in tensors(moved) if not tensor.is_meta] == [batch.text[1]]
    assert moved.dataset is batch.dataset and moved.raw is batch.raw


@pytest.mark.parametrize("count", [2, 3, 5])
def test_each_field_is_cut_on_its_own_axis(count):
    batch = every_kind(count)
    batch.mask = batch.text[0] != 1
    last = bm.split(batch, count)[-1]
    assert bm.batch_size(batch) == count and last.batch_size == len(last) == 1 and last.raw == batch.raw[-1:]
    assert_same(last.text, (batch.text[0][:, -1:], batch.text[1][-1:]))
    assert_same((last.square, last.mask), (batch.square[:, -1:], batch.mask[:, -1:]))
    assert_same((*last.chars, *last.first), tuple(part[-1:] for part in (*batch.chars, *batch.first)))
    for parts in range(1, count + 1):
        assert_same(bm.concat(bm.split(batch, parts)), batch)


@pytest.mark.parametrize("batch_first", [False, True])
def test_bptt_batches_are_cut_by_stream(batch_first):
    batch = next(iter(data.BPTTIterator(stream_dataset(batch_first=batch_first), 4, 4)))
    assert torch.equal(bm.split(batch, 2)[1].target, batch.target[2:] if batch_first else batch.target[:, 2:])


def test_the_legacy_batch_is_matched_by_name():
    legacy = type("Batch", (), {"__module__": "torchtext.legacy.data.batch"})()
    vars(legacy).update(vars(text_batch(5)))
    assert bm.move(legacy, "meta").text[0].is_meta
    assert [shard.batch_size for shard in bm.split(legacy, 2)] == [3, 2]
