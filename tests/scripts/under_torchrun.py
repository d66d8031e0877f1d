"""Run by test_distributed.py on two ranks. It checks for itself."""

import collections
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import batchmove as bm
from tests.helpers import Frozen, bucket, text_dataset

early = bm.TorchtextLoader(bucket(text_dataset()))  # before there is a rank to find
dist.init_process_group("gloo")
rank = dist.get_rank()


def everyones(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def rows(loader):
    return [row for batch in loader for row in batch.row.tolist()]


def all_rows(loader):
    return sorted(torch.cat(everyones(torch.cat(list(loader)))).tolist())


with pytest.MonkeyPatch.context() as patch:
    patch.setenv("PL_GLOBAL_SEED", str(rank))
    assert sorted(row for part in everyones(rows(early)) for row in part) == list(range(23))
assert everyones(early.state_dict()) == [early.state_dict()] * 2

alone = [dist.new_group([0]), dist.new_group([1])][rank]
assert len(rows(pickle.loads(pickle.dumps(bm.TorchtextLoader(bucket(text_dataset()), process_group=alone))))) == 23
if rank == 0:
    assert len(rows(bm.TorchtextLoader(bucket(text_dataset()), shard=False))) == 23

dataset = text_dataset()
dataset.examples[0].label = f"l{rank}"
with pytest.raises(bm.BatchMoveError, match="the data of 'label'"):
    rows(bm.TorchtextLoader(bucket(dataset)))
with pytest.raises(bm.BatchMoveError, match="'text' is empty"):
    rows(bm.TorchtextLoader(bucket(text_dataset(texts=["a", "b" * rank])), on_empty="raise"))

with pytest.warns(bm.BatchMoveWarning, match="dropped"):
    assert list(bm.IterableLoader(range(3 + 2 * rank), uneven="drop")) == [0, 1, 2]
with pytest.warns(bm.BatchMoveWarning, match="dropped"):
    assert list(bm.IterableLoader(lambda: iter(range(5)), shard=True, uneven="drop")) == [rank, rank + 2]
assert len(list(bm.IterableLoader(range(1 + 4 * rank)))) == 5
assert list(bm.IterableLoader(range(rank))) == [0]
with pytest.raises(bm.BatchMoveError, match="same on every rank, but the lengths"):
    list(bm.IterableLoader(range(2 + rank), shard=True))
with pytest.raises(bm.BatchMoveError, match="first batch differs"):
    list(bm.IterableLoader(lambda: torch.arange(rank, 16, 2).split(2), shard=True))
with pytest.raises(bm.BatchMoveError, match="first batch differs"):
    list(bm.IterableLoader([(torch.arange(2) + rank, torch.arange(2))] * 2, shard=True))
augmented = [(torch.from_numpy(np.random.default_rng().random(2)), torch.arange(2) + n) for n in range(4)]
assert [labels[0] for _, labels in bm.IterableLoader(augmented, shard=True)] == [rank, rank + 2]
own_generator = DataLoader(range(20), 2, shuffle=True, generator=torch.Generator().manual_seed(rank))
assert all_rows(bm.IterableLoader(own_generator, shard=True)) == list(range(20))
for shard in (False, True):
    sharded = bm.IterableLoader(DataLoader(range(16), 2, sampler=DistributedSampler(range(16))), shard=shard)
    assert len(sharded) == 4 and all_rows(sharded) == list(range(16))


def damaged():
    for row in range(5):
        if (row, rank) == (3, 1):
            raise ValueError("row three is damaged")
        yield row


seen = []
with pytest.raises(ValueError if rank else bm.BatchMoveError, match="row three is damaged"):
    seen.extend(bm.IterableLoader(damaged, shard=False))
assert seen == [0, 1, 2]

with pytest.raises(bm.BatchMoveError, match="number of samples"):
    list(bm.DatasetLoader(range(9 + rank), 2))
with pytest.raises(bm.BatchMoveError, match="row 0"):
    list(bm.DatasetLoader(range(9), 2, lengths=lambda row: -rank))
words = ["w" * (1 + row * 7 % 5) + str(row) for row in range(11)]
for count in (11, 1):
    loader = bm.DatasetLoader(words[:count], 2, lengths=len, shuffle=True)
    outputs = [Frozen(torch.tensor(list(map(len, batch))), list(batch)) for batch in loader]
    for dst in (None, 1):
        result = bm.collect(outputs, loader, dst=dst)
        assert result is None if (dst, rank) == (1, 0) else result.y == words[:count]
        assert result is None or result.x.tolist() == list(map(len, result.y))
with pytest.raises(bm.BatchMoveError, match="given 0 output"):
    bm.collect([], loader)
loader = bm.DatasetLoader(range(20), 2, shuffle=True, seed=0)
loader.set_epoch(rank)
with pytest.raises(bm.BatchMoveError, match="different epochs"):
    bm.collect(loader.rows(), loader)
with pytest.warns(bm.BatchMoveWarning, match="all the data"):
    list(bm.Prefetcher(DataLoader(range(4))))

torch.manual_seed(rank)
for options in ({"batch_size": 4}, {"max_tokens": 12, "lengths": lambda row: 1 + row % 5}):
    for sampler in (RandomSampler(range(23)), DistributedSampler(range(23))):
        loader = bm.DatasetLoader(range(23), sampler=sampler, **options)
        length = len(loader)  # before the ranks have agreed on a seed
        assert all_rows(loader) == list(range(23)) and everyones(len(loader.rows())) == [length] * 2
with pytest.raises(bm.BatchMoveError, match="different data or seeds"):
    try:
        list(bm.DatasetLoader(range(24), 4, sampler=range(rank, 24, 2)))  # a share, with nothing that shows it
        error = None
    except bm.BatchMoveError as caught:
        error = caught
    raise next(filter(None, everyones(error)))


class Net(torch.nn.Linear):
    def forward(self, batch, *, extra):
        assert type(extra) is collections.defaultdict
        return super().forward(batch.x)


net = bm.DistributedDataParallel(Net(1, 1), mover=bm.Mover(dtype={"x": torch.float32}))
net(Frozen(torch.full((1,), rank, dtype=torch.float64)), extra=collections.defaultdict(list)).backward()
assert net.module.weight.grad.item() == 0.5
dist.destroy_process_group()
print(f"rank {rank} is done")
