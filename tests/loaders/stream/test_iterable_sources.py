"""Sources that shard, shuffle or resume by themselves."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import batchmove as bm
from batchmove._loaders.base import tracker_of
from tests.loaders.resumable import Seekable, check_resume


def dealt(make, world_size=2, **options):
    rows = []
    for rank in range(world_size):
        torch.manual_seed(rank)
        loader = bm.IterableLoader(make(rank), shard=True, rank=rank, world_size=world_size, **options)
        loader.set_epoch(1)
        rows += torch.cat(list(loader)).tolist()
    return sorted(rows)


class Shuffling(IterableDataset):
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        self.rng.shuffle(rows := list(range(12)))
        return iter(rows)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


SHUFFLED = {
    "generator": lambda seed: DataLoader(range(12), 2, shuffle=True, generator=seeded(seed)),
    "sampler": lambda seed: DataLoader(range(12), 2, sampler=RandomSampler(range(12), generator=seeded(seed))),
    "python": lambda seed: DataLoader(Shuffling(random.Random(seed)), 2),
    "numpy": lambda seed: DataLoader(Shuffling(np.random.default_rng(seed)), 2),
    "stateful": lambda seed: StatefulDataLoader(range(12), 2, shuffle=True),
}


@pytest.mark.parametrize("kind", SHUFFLED)
@pytest.mark.parametrize("uneven", ["drop", "allow"])
def test_a_source_with_its_own_generator_is_dealt_exactly(kind, uneven):
    assert dealt(SHUFFLED[kind], uneven=uneven) == list(range(12))


@pytest.mark.parametrize("kind", SHUFFLED)
@pytest.mark.parametrize("ranks", [{}, {"shard": True, "rank": 1, "world_size": 2}], ids=["alone", "rank 1 of 2"])
def test_a_source_with_its_own_generator_resumes_in_the_same_order(kind, ranks, tmp_path):
    def make():
        torch.manual_seed(0)
        return bm.IterableLoader(SHUFFLED[kind](1), **ranks)

    check_resume(make, tmp_path, sets_epoch=False)


def test_the_generators_seed_still_decides_the_order_and_each_epoch_has_another():
    def epochs(source):
        return [torch.cat(list(source)).tolist() for _ in range(2)]

    one, other = (epochs(bm.IterableLoader(SHUFFLED["generator"](seed))) for seed in (1, 2))
    assert one[0] == epochs(SHUFFLED["generator"](1))[0]
    assert len(set(map(tuple, one + other))) == 4


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_persistent_workers_shuffle_after_a_resume_as_they_did_before(kind):
    def make():
        return bm.IterableLoader(kind(range(12), 2, shuffle=True, num_workers=1, persistent_workers=True))

    stopped, resumed = make(), make()
    list(stopped)
    next(batches := iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    with tracker_of(stopped).aside():
        next(iter(stopped))
    assert torch.cat([*resumed, *resumed]).tolist() == torch.cat([*batches, *stopped]).tolist()


def sharded(rank, world_size=2):
    return DataLoader(range(12), 2, sampler=DistributedSampler(range(12), world_size, rank))


@pytest.mark.parametrize("make", [sharded, lambda rank: bm.DatasetLoader(range(12), 2, rank=rank, world_size=2)])
def test_a_source_that_gives_this_ranks_share_is_not_sharded_again(make):
    assert dealt(make) == list(range(12))
    assert len(bm.IterableLoader(make(1), shard=True, rank=1, world_size=2)) == 3


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda rank: sharded(rank, 3), "rank 0 of 3.*shard=False"),
        (lambda rank: lambda: sharded(rank), "rank 0 of 2.*shard=False"),
        (lambda rank: DataLoader(range(12), 2, num_workers=2, in_order=False), "in_order"),
    ],
)
def test_a_source_that_cannot_be_dealt_is_refused(make, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        dealt(make)


def resume_after(steps, make, **options):
    """The rest of the epoch, and the source that gave it."""
    batches = iter(stopped := bm.IterableLoader(make(), **options))
    for _ in range(steps):
        next(batches)
    resumed = bm.IterableLoader(make(), **options)
    resumed.load_state_dict(stopped.state_dict())
    rest = [str(batch) for batch in resumed]
    assert rest == [str(batch) for batch in batches]
    return rest, resumed.source


@pytest.mark.parametrize("steps", [1, 4])
def test_a_sources_own_state_spares_reading_what_is_skipped(steps):
    rest, source = resume_after(steps, Seekable)
    assert len(rest) == 6 - steps and source.made == len(rest) + 1  # the last used batch checks the state


def test_one_ranks_state_of_the_source_serves_all_ranks_of_another_world_size():
    next(iter(first := bm.IterableLoader(Seekable(), shard=True, rank=0, world_size=3)))
    ranks = [bm.IterableLoader(Seekable(), shard=True, rank=rank, world_size=2, uneven="allow") for rank in (0, 1)]
    for loader in ranks:
        loader.load_state_dict(first.state_dict())
    assert [torch.cat(list(loader)).tolist() for loader in ranks] == [[3, 5], [4]]


def test_a_rank_with_a_source_of_its_own_does_not_load_another_ranks_state():
    first, second = (bm.IterableLoader(Seekable(), rank=rank, world_size=2) for rank in (0, 1))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 5 and second.source.made == 6


class KnowsOnlyItsEpoch(Seekable):
    def state_dict(self):
        return {"next": 0}


class NotPlain(Seekable):
    def state_dict(self):
        return {"next": np.array(self.next)}


@pytest.mark.parametrize("make", [KnowsOnlyItsEpoch, NotPlain])
def test_a_state_that_is_no_position_or_no_plain_data_is_not_used(make, tmp_path):
    check_resume(lambda: bm.IterableLoader(make()), tmp_path, sets_epoch=False)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_loses_nothing_to_its_shuffle_buffer(shuffled):
    import datasets
    from datasets.distributed import split_dataset_by_node

    def make():
        stream = datasets.Dataset.from_dict({"row": range(20)}).to_iterable_dataset(2)
        return (stream.shuffle(seed=0, buffer_size=5) if shuffled else stream).map(dict)

    assert len(resume_after(7, make)[0]) == 13
    half = bm.IterableLoader(split_dataset_by_node(make(), 1, 2), shard=True, rank=1, world_size=2)
    assert len(list(half)) == 10


def test_a_resume_in_another_order_is_refused():
    def shuffled():
        return torch.from_numpy(np.random.default_rng().permutation(400)).split(20)

    next(iter(stopped := bm.IterableLoader(shuffled)))
    (resumed := bm.IterableLoader(shuffled)).load_state_dict(stopped.state_dict())
    with pytest.raises(bm.BatchMoveError, match=r"would lose and repeat samples.*set_epoch"):
        list(resumed)


def test_random_augmentation_is_not_taken_for_another_order():
    def augmented():
        return ({"x": np.random.default_rng().random(2), "y": torch.arange(2) + n} for n in range(3))

    next(iter(stopped := bm.IterableLoader(augmented)))
    (resumed := bm.IterableLoader(augmented)).load_state_dict(stopped.state_dict())
    assert [batch["y"][0] for batch in resumed] == [1, 2]


def test_a_started_loader_with_a_stateful_source_can_be_pickled():
    next(iter(loader := bm.IterableLoader(Seekable())))
    assert torch.equal(torch.cat(list(pickle.loads(pickle.dumps(loader)))), torch.cat(list(loader)))


def test_it_has_the_dataset_that_lightnings_xla_strategy_reads():
    assert bm.IterableLoader(DataLoader(range(4))).dataset == range(4) and bm.IterableLoader([1]).dataset is None
