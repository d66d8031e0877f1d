import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from tests.lightning import seeded_fits
from tests.lightning.recorder import on_ranks, one_of_two_ranks, recorder, trainer


@pytest.mark.parametrize("seed", range(12))
def test_a_fit_ends_on_the_same_bits_whatever_the_stops_and_the_workers(seed, tmp_path):
    seeded_fits.check_chain(seed, tmp_path / "last.ckpt", most_workers=2 * (seed < 2))


@pytest.mark.parametrize("ranks", [2, 3])
def test_several_ranks_end_on_the_same_bits_too(ranks, tmp_path):
    assert on_ranks(ranks, seeded_fits.__file__, tmp_path).count("is done") == ranks


def draw(*arguments):
    return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()


def draws(pl, loader, seed=0, step=None, **options):
    pl.seed_everything(seed, verbose=False)
    module = recorder(pl, draw, seed_steps=True, **{"training_step": step} if step else {})
    trainer(pl, max_epochs=2, **options).fit(module, loader)
    return [number for numbers in module.seen for number in numbers]


@pytest.fixture(autouse=True)
def _seed_is_forgotten(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


def test_every_step_rank_seed_and_generator_has_numbers_of_its_own(pl):
    def on_rank(rank, seed, programs_seed=0):
        return draws(pl, bm.DatasetLoader(range(4), 1, seed=seed), programs_seed, strategy=one_of_two_ranks(pl, rank))

    assert len({*on_rank(0, 0), *on_rank(1, 0), *on_rank(0, 1)}) == 3 * 4 * 3
    assert on_rank(0, 0) == on_rank(0, 0, programs_seed=1)


def test_a_stream_keeps_the_seed_in_the_checkpoint_too(pl, tmp_path):
    def fit(seed, resume=None, **options):
        pl.seed_everything(seed, verbose=False)
        module, used = recorder(pl, draw, seed_steps=True), trainer(pl, max_epochs=2, **options)
        used.fit(module, bm.IterableLoader(lambda: iter(range(3))), ckpt_path=resume)
        used.save_checkpoint(tmp_path / "last.ckpt")
        return module.seen

    assert fit(0) == fit(0, max_steps=2) + fit(1, tmp_path / "last.ckpt")


def test_with_another_loader_the_seed_is_torchs(pl):
    shuffled, plain = DataLoader(range(4), shuffle=True), DataLoader(range(4))
    assert draws(pl, shuffled) == draws(pl, plain) != draws(pl, plain, seed=1)


def test_a_step_that_draws_its_own_batches_is_seeded_too(pl):
    def training_step(self, dataloader_iter):
        self.seen.append(draw())
        next(dataloader_iter)
        return self.weight.sum()

    loader = DataLoader(range(4))
    assert draws(pl, loader, step=training_step) == draws(pl, loader)


def test_the_programs_own_generators_are_put_back(pl):
    draws(pl, [0, 1])
    after = draw()
    pl.seed_everything(0, verbose=False)
    assert draw() == after
