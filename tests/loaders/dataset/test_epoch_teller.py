"""Datasets with a `set_epoch` of their own, which may shuffle them or change their length."""

import itertools
import random

import pytest
import torch
from torch.utils.data import Subset

import batchmove as bm


def samples(loader):
    return [int(sample) for batch in loader for sample in batch]


class ShuffledInPlace:
    def __init__(self):
        self.items = list(range(24))

    def set_epoch(self, epoch):
        random.shuffle(self.items)

    def __len__(self):
        return 24

    def __getitem__(self, row):
        return self.items[row]


@pytest.mark.parametrize("persistent", [False, True])
def test_every_worker_has_the_same_shuffle(persistent):
    alone = bm.DatasetLoader(ShuffledInPlace(), 4, seed=0)
    loader = bm.DatasetLoader(ShuffledInPlace(), 4, seed=0, num_workers=2, persistent_workers=persistent)
    epochs = [samples(loader) for _ in range(3)]
    assert epochs == [samples(alone) for _ in range(3)]
    assert epochs[0] != epochs[1] and all(sorted(epoch) == list(range(24)) for epoch in epochs)


def test_a_worker_catches_up_on_epochs_in_which_it_had_no_batch():
    sampler = [0]
    loader = bm.DatasetLoader(ShuffledInPlace(), 4, sampler=sampler, num_workers=2, persistent_workers=True)
    assert [len(samples(loader)) for _ in range(3)] == [1, 1, 1]
    sampler[:] = range(24)
    assert sorted(samples(loader)) == list(range(24))


def test_ranks_that_are_seeded_apart_have_the_same_shuffle():
    def share(rank):
        random.seed(rank)
        return samples(bm.DatasetLoader(ShuffledInPlace(), 4, rank=rank, world_size=2))

    assert sorted(share(0) + share(1)) == list(range(24))


class Curriculum:
    def __init__(self, sizes=(8, 12, 6, 16)):
        self.sizes, self.told = sizes, []

    def set_epoch(self, epoch):
        self.told.append(epoch)

    def __len__(self):
        return self.sizes[self.told[-1] if self.told else 0]

    def __getitem__(self, row):
        return 100 * self.told[-1] + row


def test_the_length_and_the_rows_are_those_of_the_chosen_epoch():
    loader = bm.DatasetLoader(dataset := Curriculum(), 2, shuffle=True)
    for epoch, size in enumerate(dataset.sizes):
        loader.set_epoch(epoch)
        steps, rows = len(loader), loader.rows()
        assert steps == size // 2 and [(batch - 100 * epoch).tolist() for batch in loader] == rows
    assert dataset.told == [0, 1, 2, 3]


@pytest.mark.parametrize("stop", range(1, 14))
def test_a_resume_finds_the_length_that_its_epoch_had(stop):
    def batches(loader):
        return (batch.tolist() for _ in itertools.count() for batch in loader)

    unbroken, stopped, resumed = (bm.DatasetLoader(Curriculum(), 2, shuffle=True, seed=0) for _ in range(3))
    before = list(itertools.islice(batches(stopped), stop))
    resumed.load_state_dict(stopped.state_dict())
    assert before + list(itertools.islice(batches(resumed), 21 - stop)) == list(itertools.islice(batches(unbroken), 21))


def test_loaders_of_one_dataset_each_see_their_own_epoch():
    dataset = Curriculum([12] * 20)
    training, validation = bm.DatasetLoader(Subset(dataset, range(8)), 2), bm.DatasetLoader(Subset(dataset, [8]), 1)
    seen = [(int(batch[0]) // 100, int(torch.cat(list(validation))) // 100) for _ in range(2) for batch in training]
    assert seen == [(step // 4, step) for step in range(8)]


def test_a_pass_that_repeats_an_epoch_tells_it_again():
    loader = bm.DatasetLoader(dataset := Curriculum([2] * 9), 2)
    for epoch in range(1, 4):
        dataset.set_epoch(epoch)
        loader.set_epoch(0)
        assert samples(loader) == [0, 1]


def test_loaders_with_other_seeds_each_see_their_own_shuffle():
    class Shuffled(ShuffledInPlace):
        def set_epoch(self, epoch):
            self.items = random.sample(range(24), 24)

    training, scoring = bm.DatasetLoader(dataset := Shuffled(), 4, seed=0), bm.DatasetLoader(dataset, 8, seed=1)
    seen = []
    for batch in training:
        seen += batch.tolist()
        scoring.set_epoch(0)
        assert sorted(samples(scoring)) == list(range(24))
    assert sorted(seen) == list(range(24))
