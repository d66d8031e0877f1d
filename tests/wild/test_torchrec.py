import pytest
import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

import batchmove as bm

COUNTS = {"clicks": [2, 0, 3, 1], "tags": [1, 1, 1, 1]}


def ids(samples, keys):
    return [torch.arange(COUNTS[key][n]) + 10 * n + 100 * len(key) for key in keys for n in samples]


def keyed_jagged(samples):
    values = ids(samples, COUNTS)
    lengths = torch.tensor([len(value) for value in values])
    return KeyedJaggedTensor.from_lengths_sync(list(COUNTS), torch.cat(values), lengths, torch.cat(values) / 2)


def jagged(samples):
    return JaggedTensor.from_dense(ids(samples, ["clicks"]))


def keyed(samples):
    return KeyedTensor(["a", "b"], [1, 2], torch.arange(12.0).view(4, 3)[samples])


@pytest.mark.parametrize("make", [keyed_jagged, jagged, keyed])
def test_a_shard_is_what_collating_its_samples_gives(make):
    shards = bm.split(whole := make([0, 1, 2, 3]), [1, 3])
    assert bm.batch_size(whole) == 4
    assert list(map(str, [*shards, bm.concat(shards)])) == list(map(str, [make([0]), make([1, 2, 3]), whole]))


def test_a_shard_has_its_own_lengths_on_the_host():
    assert bm.split(keyed_jagged([0, 1, 2, 3]), 2)[1].length_per_key_or_none() == [4, 2]


def test_features_with_batch_sizes_of_their_own_are_refused():
    uneven = KeyedJaggedTensor(
        ["a", "b"], torch.arange(3), lengths=torch.ones(3).long(), stride_per_key_per_rank=[[2], [1]]
    )
    with pytest.raises(bm.BatchMoveError, match="batch sizes of their own"):
        bm.split(uneven, 2)


def test_moving_keeps_the_lengths_that_are_cached_on_the_host():
    batch = keyed_jagged([0, 1, 2, 3])
    batch.to_dict()
    moved = bm.move(batch, "meta")
    assert moved.length_per_key_or_none() == [6, 4] and moved.values().is_meta and batch.values().is_cpu
    assert moved.to_dict()["tags"].values().is_meta
