import copy
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import batchmove as bm
from batchmove import Ragged
from tests.helpers import Plain, assert_same, t
from tests.split.collates import BEYOND_RULES, EXACT, INEXACT, cat, jitter, lengths, masked, sample, stack

SAMPLES = [sample(number) for number in range(16)]
TIME_MAJOR = INEXACT["time-major"][0]


@pytest.mark.parametrize("name", INEXACT)
def test_it_sees_through_padding_sorting_dropping_and_chance(name):
    collate, wanted = INEXACT[name]
    assert bm.infer_dims(collate, SAMPLES) == wanted


@pytest.mark.parametrize("name", EXACT)
def test_law_by_its_rules_a_shard_is_what_collating_its_samples_gives(name):
    collate, wanted = EXACT[name]
    dims = bm.infer_dims(collate, SAMPLES)
    assert wanted is None or dims == wanted
    copies = [dims, eval(repr(dims), {"Ragged": Ragged}), pickle.loads(pickle.dumps(dims))]

    @settings(max_examples=12)
    @given(st.lists(st.integers(100, 999), min_size=1, max_size=6), st.integers(1, 4), st.sampled_from(copies))
    def check(numbers, parts, dims):
        groups = [list(map(sample, group.tolist())) for group in np.array_split(numbers, min(parts, len(numbers)))]
        batch, shards = collate([one for group in groups for one in group]), list(map(collate, groups))
        assert bm.batch_size(batch, dims=dims) == len(numbers)
        assert_same(bm.split(batch, parts, dims=dims), shards)
        assert_same(bm.concat(shards, dims=dims), batch)

    check()


@pytest.mark.parametrize("name", BEYOND_RULES)
def test_a_part_that_no_rule_describes_is_named(name):
    with pytest.raises(bm.BatchMoveError, match=r"(?s)no rule describes 'odd'\..*other parts are \{'y': 0\}"):
        bm.infer_dims(lambda samples: {"y": stack(samples, "id"), "odd": BEYOND_RULES[name](samples)}, SAMPLES)


@pytest.mark.parametrize("rows", [lambda count: torch.rand(2 * count), lambda count: torch.ones(2 * count)])
def test_rows_that_show_nothing_of_their_samples_are_not_guessed_at(rows):
    with pytest.raises(bm.BatchMoveError, match="several rules fit 'odd'"):
        bm.infer_dims(lambda samples: {"y": stack(samples, "id"), "odd": rows(len(samples))}, SAMPLES)


def test_samples_that_look_alike():
    alike = [{"text": t(8) + number, "square": t(8, 8)} for number in range(8)]

    def collate(samples):
        steps = stack(samples, "text").T
        return {"steps": steps, "flat": cat(samples, "text"), "n": lengths(samples, "text"), "adjacency": t(8, 8)}

    for samples in (alike, alike[:1] * 8, alike[:2]):
        assert bm.infer_dims(collate, samples) == {"steps": 1, "flat": Ragged(lengths="n"), "n": 0, "adjacency": None}


def test_a_type_that_cannot_be_cut_is_refused_at_once():
    class Counted(Plain):
        def __len__(self):
            return self.count()

    with pytest.raises(bm.BatchMoveError, match="would still give"):
        bm.infer_dims(lambda samples: Counted(x=stack(samples, "id"), count=samples.__len__), SAMPLES)


def draws():
    return random.random(), np.random.rand(), float(torch.rand(()))


def seed():
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(7)


@pytest.mark.parametrize("fails", [False, True])
def test_the_samples_and_the_generators_stay_as_they_were(fails):
    def collate(samples):
        draws()
        batch = INEXACT["changing its samples"][0](samples)
        return 1 / 0 if fails else batch

    samples = copy.deepcopy(SAMPLES)
    wanted, _ = (seed(), draws())[1], seed()
    if fails:
        with pytest.raises(ZeroDivisionError, match="while infer_dims collated"):
            bm.infer_dims(collate, samples)
    else:
        bm.infer_dims(collate, samples)
    assert draws() == wanted
    assert_same(samples, SAMPLES)


def test_a_sample_may_hold_what_cannot_be_copied_or_be_a_view_of_the_dataset():
    rows, seen = t(1000, 4), set()

    def collate(samples):
        seen.update(row.untyped_storage().nbytes() for row, _ in samples)
        return torch.stack([row for row, _ in samples])

    assert bm.infer_dims(collate, [(row, threading.Lock()) for row in rows]) == {"": 0} and seen == {16}


class Augmented(data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, row):
        return sample(row) | {"image": jitter(sample(row)["image"])}


class Stream(data.IterableDataset):
    """It goes on where it stopped."""

    position = 0

    def __iter__(self):
        while self.position < 90:
            self.position += 1
            yield sample(self.position)


def shuffled():
    return data.DataLoader(
        Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(1), collate_fn=TIME_MAJOR
    )


LOADERS = {
    "DataLoader": shuffled,
    "batches of one": lambda: data.DataLoader(Augmented(), collate_fn=TIME_MAJOR),
    "a subset": lambda: data.DataLoader(data.Subset(Augmented(), range(3, 30)), 16, collate_fn=TIME_MAJOR),
    "a stream": lambda: data.DataLoader(Stream(), 4, collate_fn=TIME_MAJOR),
    "DatasetLoader": lambda: bm.DatasetLoader(Augmented(), 4, shuffle=True, seed=3, collate_fn=TIME_MAJOR),
    "packed": lambda: bm.DatasetLoader(Augmented(), 4, seed=3, collate_fn=bm.PackedCollate(TIME_MAJOR)),
    "wrapped": lambda: bm.Prefetcher(bm.IterableLoader(shuffled()), "cpu"),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_is_asked_and_stays_where_it_was(name):
    def two_epochs(ask):
        seed()
        loader, batches = LOADERS[name](), []
        for _ in range(2):
            for step, batch in enumerate(loader):
                batches.append(batch)
                assert not (ask and step == 1) or bm.infer_dims(loader) == {"": 1}
        return batches

    assert_same(two_epochs(ask=True), two_epochs(ask=False))


def test_a_loaders_own_batches_are_used_since_others_may_not_collate():
    images = [t(3, side, side) + row for side in (4, 5) for row in range(6)]
    loader = data.DataLoader(images, batch_sampler=[range(6), range(6, 12)])
    assert bm.infer_dims(loader) == {"": 0}


def test_the_function_runs_only_when_asked():
    calls = []
    loader = bm.DatasetLoader(SAMPLES, 8, collate_fn=lambda samples: calls.append(1) or masked(samples))
    assert [len(bm.split(batch, 2)) for batch in loader] == [2, 2] and len(calls) == 2


def test_micro_batches_give_the_whole_batchs_gradient():
    collate, weight = INEXACT["chosen and rejected"][0], torch.ones(1, requires_grad=True)

    def loss(batch):
        chosen, rejected = (batch["ids"].sum(1) * weight / 1000).chunk(2)
        return torch.sigmoid(chosen - rejected).sum()

    mover = bm.Mover(dims=bm.infer_dims(collate, SAMPLES))
    whole, parts = loss(collate(SAMPLES)), sum(map(loss, mover.split(collate(SAMPLES), 3)))
    torch.testing.assert_close(*(torch.autograd.grad(total, weight) for total in (whole, parts)))


class OneShot(data.IterableDataset):
    def __init__(self):
        self.rows = (row for row in range(9))

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((list,), "cannot find a collate function and samples"),
        ((data.DataLoader(SAMPLES, None),), "that has a batch size"),
        ((data.DataLoader(OneShot(), 2),), "would move the loader on"),
        ((SAMPLES, list), "takes a collate function"),
        ((list, 5), "samples must be a list"),
        ((list, SAMPLES[:1]), "at least two samples"),
        ((bm.DatasetLoader([], 2),), "at least two samples"),
        ((lambda samples: t(3), SAMPLES), "does not grow"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        bm.infer_dims(*arguments)


def test_a_part_that_is_taken_from_other_samples_has_no_rule():
    def with_negatives(samples):
        return {"x": torch.stack(samples), "negatives": torch.stack(samples).roll(1, 0)}

    with pytest.raises(bm.BatchMoveError, match="no rule describes 'negatives'"):
        bm.infer_dims(with_negatives, list(torch.arange(16.0)[:, None]))
