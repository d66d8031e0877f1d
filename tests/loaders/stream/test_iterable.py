import functools
import pickle

import pytest
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler

import batchmove as bm
from batchmove._loaders.base import is_filler
from tests.helpers import bucket, text_dataset


def seven():
    yield from range(7)


@pytest.mark.parametrize("source", [seven, lambda: (n for n in range(7)), range(7), list(range(7))])
def test_it_can_be_pickled_and_iterated_again(source):
    loader = bm.IterableLoader(source)
    next(iter(loader))
    assert list(loader) == list(loader) == list(pickle.loads(pickle.dumps(loader))) == list(range(7))


@pytest.mark.parametrize("source", [seven, range(7)])
@pytest.mark.parametrize(
    ("uneven", "shares"), [("allow", [[0, 3, 6], [1, 4], [2, 5]]), ("pad", [[0, 3, 6], [1, 4, 1], [2, 5, 2]])]
)
def test_sharding(source, uneven, shares):
    ranks = [bm.IterableLoader(source, shard=True, rank=r, world_size=3, uneven=uneven) for r in range(3)]
    assert [list(loader) for loader in ranks] == shares
    assert source is seven or [len(loader) for loader in ranks] == list(map(len, shares))


@pytest.mark.parametrize("source", [seven, range(7)])
def test_dropping_warns(source):
    with pytest.warns(bm.BatchMoveWarning, match="dropped"):
        assert list(bm.IterableLoader(source, shard=True, rank=0, world_size=3, uneven="drop")) == [0, 3]


def test_padding_a_rank_that_has_no_batch_of_its_own():
    assert list(bm.IterableLoader([5], shard=True, rank=2, world_size=3, uneven="pad")) == [5]


def test_sharding_is_opt_in():
    assert list(bm.IterableLoader(seven, rank=1, world_size=2)) == list(range(7))


def test_a_one_shot_source_is_an_error():
    with pytest.raises(bm.BatchMoveError, match="Pass the function"):
        bm.IterableLoader(seven())
    generator = seven()
    loader = bm.IterableLoader(lambda: generator)
    assert len(list(loader)) == 7
    with pytest.raises(bm.BatchMoveError, match="used up"):
        list(loader)


def test_the_epoch_reaches_a_distributed_sampler():
    sampler = DistributedSampler(range(9), 1, 0)
    loader = bm.IterableLoader(DataLoader(range(9), 9, sampler=sampler))
    assert [(list(loader), sampler.epoch)[1] for _ in range(3)] == [0, 1, 2]


def test_a_raw_torchtext_iterator_shuffles_alike_on_every_rank():
    ranks = [bm.IterableLoader(bucket(text_dataset(), repeat=True), shard=True, rank=r, world_size=2) for r in (0, 1)]
    ranks[1].source.random_shuffler(range(99))
    assert sorted(row for loader in ranks for batch in loader for row in batch.row.tolist()) == list(range(23))


@pytest.mark.parametrize(("source", "cause"), [(3, "must be an iterable"), (lambda: None, "returned a NoneType")])
def test_a_source_that_is_none_is_named(source, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        list(bm.IterableLoader(source))


@pytest.mark.parametrize(
    "source",
    [
        DataLoader(range(16), batch_sampler=BatchSampler(RandomSampler(range(16)), 2, False)),
        DataLoader(range(16), 2, sampler=SubsetRandomSampler(range(16))),
        lambda: iter(DataLoader(range(16), 2, shuffle=True)),
    ],
)
@pytest.mark.parametrize("uneven", ["drop", "allow"])
def test_every_rank_sees_the_same_shuffle(source, uneven):
    ranks = [bm.IterableLoader(source, shard=True, rank=rank, world_size=2, uneven=uneven) for rank in (0, 1)]
    assert sorted(row for loader in ranks for batch in loader for row in batch.tolist()) == list(range(16))


@pytest.mark.parametrize(
    "make",
    [lambda **ranks: bm.IterableLoader(seven, shard=True, **ranks), functools.partial(bm.DatasetLoader, range(7), 1)],
)
def test_a_loader_tells_which_steps_are_fillers(make):
    loaders = [make(rank=rank, world_size=3) for rank in range(3)]
    fillers = [[is_filler(loader, step) for step, _ in enumerate(loader)] for loader in loaders]
    assert fillers == [[False, False, False], [False, False, True], [False, False, True]]


def test_the_fillers_of_a_loader_inside_are_fillers_too():
    loader = bm.IterableLoader(bm.DatasetLoader(range(3), 1, rank=1, world_size=2), rank=1, world_size=2)
    assert [is_filler(loader, step) for step, _ in enumerate(loader)] == [False, True]
