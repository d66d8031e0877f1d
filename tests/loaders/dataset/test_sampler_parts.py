"""The many ways in which people write samplers."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

import batchmove as bm
from tests.loaders.dataset.test_loader import flat, rows

DATA = range(24)


@dataclasses.dataclass(slots=True)
class SlottedByEpoch:
    epoch: int = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(24))


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedGenerator:
    rng: np.random.Generator = dataclasses.field(default_factory=np.random.default_rng)

    def __iter__(self):
        return iter(self.rng.permutation(24))


class GeneratorForEachClass:
    def __init__(self):
        self.rngs = {"cat": random.Random(), "dog": random.Random()}

    def __iter__(self):
        return iter(self.rngs["cat"].sample(DATA[:12], 12) + self.rngs["dog"].sample(DATA[12:], 12))


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


class Chain:
    def __init__(self, *sources):
        self.sources = sources

    def __iter__(self):
        for source in self.sources:
            yield from source


@pytest.mark.parametrize("wrap", [lambda sampler: sampler, Wrapper, lambda sampler: Chain([], sampler)])
@pytest.mark.parametrize("kind", [SlottedByEpoch, SlottedGenerator, GeneratorForEachClass])
def test_epochs_differ_and_ranks_agree_wherever_the_epoch_and_the_generators_are_kept(kind, wrap):
    loaders = [bm.DatasetLoader(DATA, 4, sampler=wrap(kind()), rank=rank, world_size=2) for rank in (0, 1)]
    first, second = (flat(flat(map(rows, loaders))) for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(DATA)


def test_a_distributed_sampler_is_found_in_a_list():
    def share(rank):
        sampler = Chain(DistributedSampler(DATA, 2, rank))
        return flat(rows(bm.DatasetLoader(DATA, 4, sampler=sampler, rank=rank, world_size=2)))

    assert sorted(share(0) + share(1)) == list(DATA)


class KeepsItsLength(Wrapper):
    def __init__(self, inner):
        self.inner, self.length = inner, len(inner)

    def __len__(self):
        return self.length


def test_a_wrapper_that_has_kept_the_length_of_a_share_is_refused():
    with pytest.raises(bm.BatchMoveError, match="num_replicas=1"):
        bm.DatasetLoader(DATA, 4, sampler=KeepsItsLength(DistributedSampler(DATA, 2, 0)))
    in_one_batch = BatchSampler(DistributedSampler(DATA, 2, 0), 64, False)
    assert len(flat(rows(bm.DatasetLoader(DATA, batch_sampler=in_one_batch)))) == 12


class CountsWhenAsked(Wrapper):
    length = None

    def __len__(self):
        self.length = self.length or len(self.inner)
        return self.length


def test_a_wrapper_that_keeps_its_length_once_asked_is_for_the_whole_dataset():
    loader = bm.DatasetLoader(DATA, 4, sampler=CountsWhenAsked(DistributedSampler(DATA, 2, 0)))
    assert len(loader) == len(rows(loader)) == 3


class OwnIterator:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        self.left = self.size
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


@pytest.mark.parametrize("size", [5, 3000])
def test_a_sampler_that_is_its_own_iterator_is_rewound_once_an_epoch(size):
    loader = bm.DatasetLoader(range(size), 500, sampler=OwnIterator(size))
    assert flat(rows(loader)) == flat(rows(loader)) == list(range(size))[::-1]


class Counts:
    """Each pass gives the next six rows."""

    start = 0

    def __iter__(self):
        self.start += 6
        return (row % 23 for row in range(self.start - 6, self.start))


class TakesFromAList:
    def __init__(self):
        self.left = list(DATA)

    def __iter__(self):
        return (self.left.pop(0) for _ in range(min(6, len(self.left))))


@pytest.mark.parametrize("kind", [Counts, TakesFromAList])
def test_trial_draws_use_up_no_rows(kind):
    loader = bm.DatasetLoader(DATA, sampler=kind(), max_tokens=6, lengths=[1 + row % 3 for row in DATA])
    assert [sorted(flat(rows(loader))) for _ in range(3)] == np.arange(18).reshape(3, 6).tolist()


class PrivateEpoch:
    _epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        return iter([self._epoch])


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_the_epoch_that_a_script_gives_its_sampler_is_kept(is_made_anew):
    loader = bm.DatasetLoader(DATA, 1, sampler=(sampler := PrivateEpoch()))
    for epoch in (5, 6, np.int64(9)):
        sampler.set_epoch(epoch)
        assert rows(bm.DatasetLoader(DATA, 1, sampler=sampler) if is_made_anew else loader) == [[epoch]]


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: RandomSampler(DATA, generator=torch.Generator().manual_seed(seed)),
        lambda seed: SlottedGenerator(np.random.default_rng(seed)),
    ],
)
def test_a_samplers_generator_makes_a_run_repeatable_although_each_epoch_has_a_new_loader(make):
    def run(sampler):
        return [rows(bm.DatasetLoader(DATA, 8, sampler=sampler)) for _ in range(2)]

    first, second = run(make(1))
    assert first != second and run(make(1)) == [first, second] != run(make(2))


def with_attributes(**attributes):
    vars(sampler := Wrapper(DATA)).update(attributes)
    return sampler


def test_a_sampler_that_only_knows_the_number_of_ranks_is_for_the_whole_dataset():
    assert flat(rows(bm.DatasetLoader(DATA, 4, sampler=with_attributes(world_size=8)))) == list(DATA)


def test_a_share_is_not_sharded_again():
    other = bm.DatasetLoader(DATA, 4, rank=0, world_size=2)
    for share in (with_attributes(_rank=0, _world_size=2), other.sampler):
        with pytest.raises(bm.BatchMoveError, match="one of 2 ranks"):
            bm.DatasetLoader(DATA, batch_sampler=BatchSampler(share, 4, False))
    with pytest.raises(bm.BatchMoveError, match="one of 2 ranks"):
        bm.DatasetLoader(DATA, batch_sampler=other.batch_sampler)
    assert flat(rows(bm.DatasetLoader(DATA, 2, sampler=bm.DatasetLoader(DATA, 4).sampler))) == list(DATA)


@pytest.mark.parametrize(("name", "given"), [("sampler", [3, 1]), ("batch_sampler", [[3], [1]])])
def test_a_subclass_may_keep_its_arguments_before_it_passes_them_on(name, given):
    class Mine(bm.DatasetLoader):
        def __init__(self):
            self.num_workers = 0
            setattr(self, name, given)
            super().__init__(DATA, 1, num_workers=self.num_workers, **{name: getattr(self, name)})

    loader = Mine()
    assert rows(loader) == list(loader.batch_sampler) == [[3], [1]]
    loader.num_workers = 1
    assert loader.num_workers == 1
