"""With no `seed`, a loader follows torch's generator, as a DataLoader does."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import batchmove as bm
from tests.loaders.resumable import UNSEEDED, identify

SHUFFLING = {kind: make for kind, make in UNSEEDED.items() if kind not in ("bptt", "stream")}


def order(loader):
    return [row for batch in loader for row in identify(batch)]


@pytest.mark.parametrize("make", SHUFFLING.values(), ids=SHUFFLING)
def test_the_order_follows_manual_seed_whether_that_comes_before_the_loader_or_after(make):
    def before(seed):
        torch.manual_seed(seed)
        return order(make())

    def after(seed):
        torch.seed()
        loader = make()
        torch.manual_seed(seed)
        return order(loader)

    assert before(1) == before(1) != before(2) and after(1) == after(1) != after(2)


@pytest.mark.parametrize("make", SHUFFLING.values(), ids=SHUFFLING)
def test_two_loaders_differ_unless_they_have_one_seed_or_one_is_a_copy(make):
    torch.manual_seed(0)
    assert order(make()) != order(make()) and order(make(seed=4)) == order(make(seed=4))
    copy = pickle.loads(pickle.dumps(loader := make()))
    torch.manual_seed(1)
    assert order(copy) == order(loader)


@pytest.mark.parametrize("make", SHUFFLING.values(), ids=SHUFFLING)
def test_ranks_that_cannot_talk_take_a_seed_that_they_all_know(make, monkeypatch):
    assert order(make(rank=1, world_size=2)) == order(make(rank=1, world_size=2, seed=0))
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert order(make(rank=1, world_size=2)) == order(make(rank=1, world_size=2, seed=7))


def test_a_generator_decides_in_place_of_torchs():
    def run(seed):
        loader = bm.DatasetLoader(range(30), 5, shuffle=True, generator=(own := torch.Generator().manual_seed(seed)))
        assert loader.generator is own
        return order(loader)

    assert run(1) == run(1) != run(2)


def test_a_loader_inside_an_iterable_loader_resumes_without_a_seed():
    stopped, resumed = (bm.IterableLoader(bm.DatasetLoader(range(30), 5, shuffle=True)) for _ in range(2))
    next(batches := iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert order(resumed) == order(batches)


class Noise:
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return torch.tensor([random.random(), np.random.random(), torch.rand(())])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("seed", [None, 0])
def test_a_restarted_script_does_not_replay_its_first_augmentation(workers, seed):
    def start():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return bm.DatasetLoader(Noise(), 2, seed=seed, num_workers=workers)

    first = order(stopped := start())
    (resumed := start()).load_state_dict(stopped.state_dict())
    later = order(resumed) + order(resumed)
    assert order(start()) == first and set(first).isdisjoint(later) and len(set(later)) == len(later)


class Epochs:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, row):
        return self.epoch


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["alone", "persistent"])
@pytest.mark.parametrize(
    "make", [bm.DatasetLoader, lambda *args, **options: bm.IterableLoader(DataLoader(*args, **options))]
)
def test_a_datasets_set_epoch_is_called(make, options):
    loader = make(Subset(Epochs(), [0, 1]), 1, **options)
    assert [order(loader) for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]
