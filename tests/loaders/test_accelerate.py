"""accelerate's `accumulate` must step at the end of our loaders' epochs, as at that of a prepared DataLoader."""

import itertools

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

import batchmove as bm
from tests.transformers import accelerate_recipe

ROWS = torch.ones(7, 1)
LOADERS = {
    "DatasetLoader": lambda: bm.DatasetLoader(ROWS, 1),
    "sized stream": lambda: bm.IterableLoader(DataLoader(ROWS)),
    "stream": lambda: bm.IterableLoader(lambda: iter(ROWS)),
    "Prefetcher": lambda: bm.Prefetcher(bm.IterableLoader(lambda: iter(ROWS)), "cpu"),
}


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True, gradient_accumulation_steps=4)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def steps_at(accelerator, batches, between=lambda: None):
    found = []
    for number, _ in enumerate(batches):
        between()
        with accelerator.accumulate():
            found += [number] * accelerator.sync_gradients
    return found


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_each_epoch_ends_with_a_step(accelerator, make):
    loader, prepared = accelerator.prepare(make(), DataLoader(ROWS))
    assert steps_at(accelerator, loader) == steps_at(accelerator, loader) == steps_at(accelerator, prepared) == [3, 6]
    assert steps_at(accelerator, loader, between=lambda: list(make())) == [3, 6]  # a validation changes nothing


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_looking_for_the_end_neither_shows_in_the_state_nor_outlasts_the_loop(accelerator, make):
    list(itertools.islice(stopped := make(), 3))
    assert not accelerator.gradient_state.in_dataloader
    (resumed := make()).load_state_dict(stopped.state_dict())
    assert len(list(resumed)) == 4


def test_an_iterator_that_is_kept_open_and_a_loader_inside_do_not_hide_the_end(accelerator):
    next(kept := iter(LOADERS["DatasetLoader"]()))
    nested = bm.IterableLoader(lambda: itertools.islice(bm.DatasetLoader(range(8), 1), 7))
    assert steps_at(accelerator, LOADERS["stream"]()) == steps_at(accelerator, nested) == [3, 6]
    assert len(list(kept)) == 6


def test_reading_ahead_does_not_show_in_a_batch_that_the_source_refills(accelerator):
    buffer = torch.zeros(1)
    assert [batch.item() for batch in bm.IterableLoader(lambda: map(buffer.fill_, range(3)))] == [0, 1, 2]
    ids = []
    assert [sum(batch) for batch in bm.IterableLoader(lambda: (ids.append(n) or ids for n in range(3)))] == [0, 1, 3]


def test_the_manuals_recipe_resumes_in_mid_epoch_and_collects(accelerator, tmp_path):
    accelerate_recipe.assert_resumes_and_collects(tmp_path)
