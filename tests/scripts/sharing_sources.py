"""Run by test_distributed.py on two ranks: how the ranks share sources out, and resume them. It checks for itself."""

import datetime
import itertools
import queue
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

import batchmove as bm
from batchmove._loaders.base import is_filler
from tests.helpers import ROOT, bucket, text_dataset
from tests.loaders.resumable import Seekable, identify
from tests.loaders.stream.test_streams import Augmented, CountsAtTheEnd, CountsAtTheStart
from tests.stored import on_two_ranks

warnings.simplefilter("error", bm.BatchMoveWarning)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
rank = dist.get_rank()


def everyones(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def own_rows(loader, read=identify):
    """Of all ranks, without the fillers. Every rank takes as many steps."""
    steps = [(read(batch), is_filler(loader, step)) for step, batch in enumerate(loader)]
    first, second = everyones(steps)
    assert len(first) == len(second)
    return sorted(row for rows, is_filler in first + second if not is_filler for row in rows)


def file(*rows):
    return lambda: (torch.tensor([row]) for row in rows)


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def shuffled(rows=range(10)):
    return torch.tensor(random.sample(rows, len(rows))).split(2)


class Shuffling:
    def __iter__(self):
        return (rows.tolist() for rows in shuffled())


class ItsOwnIterator:
    """And it refills one buffer."""

    def __init__(self, first=0, last=23):
        self.row, self.first, self.last = torch.tensor([first - 1]), first, last

    def __iter__(self):
        return self

    def __next__(self):
        if self.row == self.last:
            self.row.fill_(self.first - 1)
            raise StopIteration
        return self.row.add_(1)


def masked():
    return ((torch.arange(2) + row, torch.randint(99, (9,))) for row in range(0, 10, 2))


def one_source_is_dealt_out():
    seed_all(rank)
    generator = torch.Generator().manual_seed(rank)
    for source in (
        DataLoader(range(10), 2),
        DataLoader(range(10), 2, shuffle=True, generator=generator),
        lambda: DataLoader(range(10), 2, shuffle=True),
        torch.arange(10).split(2),
        file(*range(10)),
        bucket(text_dataset(10), 2),
        DataLoader(range(10), batch_sampler=Shuffling()),
    ):
        loader = bm.IterableLoader(source)
        assert own_rows(loader) == own_rows(loader) == list(range(10)), source
    for source in (CountsAtTheStart(), CountsAtTheEnd()):
        loader = bm.IterableLoader(source)
        assert [own_rows(loader) for _ in range(3)] == [list(range(14))] * 3
    for sample in (lambda row, rng: (rng.random(3), row), lambda row, rng: (rng.integers(99, size=9), row)):
        for shard in (None, True):
            loader = bm.IterableLoader(DataLoader(Augmented(sample), 2, shuffle=True), shard=shard)
            assert own_rows(loader, lambda batch: batch[1].tolist()) == list(range(18))
    assert own_rows(bm.IterableLoader(masked), lambda batch: batch[0].tolist()) == list(range(10))
    assert own_rows(bm.IterableLoader(np.array([["a", "b"], ["c", "d"]])), list) == list("abcd")
    endless = (torch.tensor([row]) for row in itertools.count())
    for source in (lambda: itertools.islice(endless, 24), ItsOwnIterator()):  # neither can be begun again
        assert own_rows(bm.IterableLoader(source)) == list(range(24))
    seed_all(0)
    assert own_rows(bm.IterableLoader(shuffled)) == list(range(10))
    assert own_rows(bm.IterableLoader(file(1, 2), shard=False)) == [1, 1, 2, 2]


def own_sources_are_read_whole():
    def own_files():
        random.shuffle(files := list(range(8)))  # alike on the ranks, as the program seeded them
        return torch.tensor(files[rank::2]).split(1)

    seed_all(0)
    loader = bm.IterableLoader(own_files)
    assert own_rows(loader) == own_rows(loader) == list(range(8))
    for files in ([range(20), range(20, 22)], [(), range(3)], [(0, 1, 2), (0, 1, 3)], [(0, 1), (0, 1, 2)], [(), ()]):
        for source in (file(*files[rank]), list(file(*files[rank])())):
            assert own_rows(bm.IterableLoader(source)) == sorted([*files[0], *files[1]]), files
    assert own_rows(bm.IterableLoader(DataLoader(range(rank, 8, 2), 2, shuffle=True))) == list(range(8))
    floats = TensorDataset(torch.arange(4.0) + 4 * rank, torch.arange(4))
    assert own_rows(bm.IterableLoader(DataLoader(floats, 2)), lambda batch: batch[0].tolist()) == list(range(8))
    loader = bm.IterableLoader(ItsOwnIterator(*[(0, 2), (3, 7)][rank]))
    assert own_rows(loader) == own_rows(loader) == list(range(8))
    once = queue.SimpleQueue()
    for item in (rank, rank + 2, None):
        once.put(item)
    assert own_rows(bm.IterableLoader(lambda: iter(once.get_nowait, None)), lambda row: [row]) == list(range(4))


def doubts_are_refused():
    with pytest.raises(bm.BatchMoveError, match=r"cannot tell.*shard=True"):
        list(bm.IterableLoader(DataLoader(Augmented(lambda row, rng: rng.random(3)), 2)))
    with pytest.raises(bm.BatchMoveError, match=r"later ones differ.*shard=False"):
        list(bm.IterableLoader(file(*range(20), 20 + rank)))
    with pytest.raises(bm.BatchMoveError, match="knows nothing of the 2 ranks"):
        list(bm.IterableLoader(DataLoader(range(4)), uneven="allow"))
    with pytest.raises(bm.BatchMoveError, match="Seed the split"):
        list(bm.IterableLoader(DataLoader(random_split(range(20), [12, 8], torch.manual_seed(rank))[0], 2)))
    for dataset in (random_split(range(50), [40, 10], torch.manual_seed(rank))[0], [rank, 1 - rank]):
        with pytest.raises(bm.BatchMoveError, match="seed any random split"):
            list(bm.DatasetLoader(dataset, 4))


class OwnRows(CountsAtTheEnd):
    def __iter__(self):
        return (batch + 100 * rank for batch in super().__iter__())


def rank_0s_state_resumes_every_rank():
    for make in (
        lambda: lambda: shuffled(range(100 * rank, 100 * rank + 10 - 6 * rank)),
        lambda: DataLoader(
            range(rank, 20 - 8 * rank, 2), 2, shuffle=True, generator=torch.Generator().manual_seed(rank)
        ),
        OwnRows,
        CountsAtTheStart,
        Seekable,
    ):
        seed_all(rank)
        stopped, whole, states = bm.IterableLoader(make()), [], []
        for _ in range(3):
            for batch in stopped:
                whole.append(identify(batch))
                states.append((len(whole), everyones(stopped.state_dict())[0]))
            states.append((len(whole), everyones(stopped.state_dict())[0]))
        for done, state in states:
            seed_all(done + rank)
            (resumed := bm.IterableLoader(make())).load_state_dict(state)
            batches = itertools.chain.from_iterable(itertools.repeat(resumed))
            assert list(map(identify, itertools.islice(batches, len(whole) - done))) == whole[done:], (make(), done)


def another_ranks_source_is_checked_too():
    list(itertools.islice(stopped := bm.IterableLoader(file(*range(10 * rank, 10 * rank + 6))), 4))
    for rows in ((10, 11), (15, 14, 13, 12, 11, 10), (10, 15, 12, 13, 14, 11)):
        resumed = bm.IterableLoader(file(*(rows if rank else range(6))))
        resumed.load_state_dict(everyones(stopped.state_dict())[0])
        with pytest.raises(bm.BatchMoveError, match="cannot resume this epoch"):
            list(resumed)


def other_data_after_an_epoch_is_compared_anew():
    own, common = file(*range(rank, 4, 2)), file(*range(4))
    for before, after in ((own, common), (own, DataLoader(range(4))), (common, own)):
        list(stopped := bm.IterableLoader(before))
        (resumed := bm.IterableLoader(after)).load_state_dict(stopped.state_dict())
        assert own_rows(resumed) == list(range(4))


def ranks_at_different_places_are_noticed():
    def read_two_epochs(loader, sets_epoch):
        refusals = []
        for epoch in (1, 2):
            if sets_epoch:
                loader.set_epoch(epoch)
            try:
                list(loader)
            except bm.BatchMoveError as error:
                refusals.append(str(error))
            dist.barrier()
        return "".join(itertools.chain(*everyones(refusals)))

    for looks, sets_epoch in itertools.product((1, 3, 99), (False, True)):
        list(loader := bm.DatasetLoader(range(16), 1, shuffle=True))
        dist.barrier()
        if rank == 0:
            list(itertools.islice(loader, looks))
        refusals = read_two_epochs(loader, sets_epoch)
        if sets_epoch or looks < 99:  # nothing tells a whole extra epoch from a rank that is only faster
            assert ("reads epoch" in refusals) != sets_epoch, (looks, sets_epoch)
    for shuffle in (False, True):  # neither of these looks does any harm
        list(loader := bm.DatasetLoader(range(16), 1, shuffle=shuffle))
        if rank == 0:
            if shuffle:
                loader.set_epoch(0)
            list(itertools.islice(loader, 3))
        assert not read_two_epochs(loader, sets_epoch=shuffle)
    for make in (lambda: bm.DatasetLoader(range(16), 1), lambda: bm.IterableLoader(range(16))):
        list(itertools.islice(stopped := make(), 3))
        loader = make()
        if rank == 0:
            loader.load_state_dict(stopped.state_dict())
        assert "rank 0 reads epoch 0 from step 3, but rank 1 reads epoch 0," in read_two_epochs(loader, False)


def a_loop_can_go_on_after_one_ranks_error():
    rows = [rank, None if rank else 2, 4 + rank]
    batches, seen = iter(bm.IterableLoader(DataLoader(rows, collate_fn=lambda rows: rows[0] + 0))), []
    seen.append(next(batches))
    with pytest.raises(TypeError if rank else bm.BatchMoveError, match="NoneType"):
        next(batches)
    assert everyones(seen + list(batches)) == [[0, 2, 4], [1, 1, 5]]


def a_distributed_samplers_epoch_goes_on_from_one_rank():
    def make(*place):
        return bm.IterableLoader(
            DataLoader(range(23), 2, sampler=DistributedSampler(range(23), *place)),
            **dict(zip(("world_size", "rank"), place, strict=False)),
        )

    alone = make(1, 0)
    used = [row for batch in itertools.islice(alone, 3) for row in identify(batch)]
    (resumed := make()).load_state_dict(alone.state_dict())
    assert sorted(used + own_rows(resumed)) == list(range(23))


def what_d80be9e_saved_resumes():
    saved = [torch.load(ROOT / f"tests/fixtures/d80be9e/rank{r}.pt", weights_only=True) for r in (0, 1)]
    for name, make in on_two_ranks.ON_TWO_RANKS.items():
        for owner in (0, rank):
            (loader := make(rank)).load_state_dict(saved[owner][name]["state"])
            rest, old = list(map(identify, loader)), saved[rank][name]["rest"]
            if name == "the same DataLoader":  # both ranks got all of it
                assert rest == old[rank::2]
            else:  # batches that were dropped then now follow
                assert rest[: len(old)] == old and (rest == old or name in ("a file each", "dealt DataLoader")), name
            (loader := make(rank)).load_state_dict(saved[owner][name]["between"])
            if name != "the same DataLoader":
                assert list(map(identify, loader))[: on_two_ranks.STEPS] == saved[rank][name]["used"], name


for check in (
    one_source_is_dealt_out,
    own_sources_are_read_whole,
    doubts_are_refused,
    rank_0s_state_resumes_every_rank,
    another_ranks_source_is_checked_too,
    other_data_after_an_epoch_is_compared_anew,
    ranks_at_different_places_are_noticed,
    a_loop_can_go_on_after_one_ranks_error,
    a_distributed_samplers_epoch_goes_on_from_one_rank,
    what_d80be9e_saved_resumes,
):
    check()
dist.destroy_process_group()
print(f"rank {rank} is done")
