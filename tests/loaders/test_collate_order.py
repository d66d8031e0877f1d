"""`collect` with collate functions that change the order of a batch's samples, and with some that only seem to."""

import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import Subset

import batchmove as bm

# Some samples are the start of others, and some are equal.
SAMPLES = [torch.arange(1, 2 + row * 7 % 5) + row % 2 for row in range(23)]
SUMS = [int(sample.sum()) for sample in SAMPLES]


def longest_first(samples):
    return sorted(samples, key=len, reverse=True)


def padded(samples, **options):
    return pad_sequence(samples, batch_first=True, **options)


def sorted_in_place(samples):
    samples.sort(key=len)
    return {"tokens": padded(samples), "lengths": list(map(len, samples))}


def sorted_as_tensors(samples):
    lengths, order = torch.tensor([*map(len, samples)]).sort(descending=True, stable=True)
    return padded(samples)[order], lengths, int(lengths.sum())


def with_ties_reversed(samples):
    order = np.argsort([*map(len, samples)], kind="stable")[::-1]
    return padded([samples[place] for place in order]), [len(samples[place]) for place in order], "a setting"


def with_restoring_indices(samples):
    order = np.argsort([-len(sample) for sample in samples], kind="stable")
    return padded([samples[place] for place in order]), order.argsort()


def sums(collate_fn, step, dataset=SAMPLES, **options):
    loader = bm.DatasetLoader(dataset, 6, collate_fn=collate_fn, **options)
    return bm.collect([torch.as_tensor(step(batch)) for batch in loader], loader).tolist()


FOLLOWED = {
    "list": (longest_first, lambda batch: [sample.sum() for sample in batch]),
    "time-major": (lambda samples: pad_sequence(longest_first(samples)), lambda batch: batch.sum(0)),
    "padded on the left": (lambda samples: padded(longest_first(samples), padding_side="left"), lambda x: x.sum(1)),
    "array": (lambda samples: padded(longest_first(samples)).numpy(), lambda batch: batch.sum(1)),
    "in place": (sorted_in_place, lambda batch: batch["tokens"].sum(1)),
    "as tensors": (sorted_as_tensors, lambda batch: batch[0].sum(1)),
    "not stable": (with_ties_reversed, lambda batch: batch[0].sum(1)),
    "reversed": (lambda samples: padded(samples[::-1]), lambda batch: batch.sum(1)),
    "packed for the route": (bm.PackedCollate(sorted_as_tensors), lambda batch: batch[0].sum(1)),
}


@pytest.mark.parametrize("kind", FOLLOWED)
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 0}, {"lengths": len}])
def test_rows_are_followed_through_a_function_that_sorts(kind, options):
    assert sums(*FOLLOWED[kind], **options) == SUMS


KEPT = {
    "padded": (padded, lambda batch: batch.sum(1)),
    "packed": (lambda some: pack_sequence(some, enforce_sorted=False), lambda x: pad_packed_sequence(x)[0].sum(0)),
    "negatives": (lambda samples: (padded(samples), padded(samples).roll(1, 0)), lambda batch: batch[0].sum(1)),
    "noise": (lambda samples: (x := padded(samples)) + torch.rand(x.shape) / 10, lambda batch: batch.long().sum(1)),
    "flat": (lambda some: (torch.cat(some), [*map(len, some)]), lambda x: [one.sum() for one in x[0].split(x[1])]),
}


@pytest.mark.parametrize("kind", KEPT)
def test_a_function_that_keeps_the_order_costs_a_few_samples_and_no_random_number(kind):
    class Counted(list):
        reads = 0

        def __getitem__(self, row):
            self.reads += 1 + int(torch.rand(()))
            return super().__getitem__(row)

    loader = bm.DatasetLoader(dataset := Counted(SAMPLES * 10), 6, collate_fn=KEPT[kind][0])
    outputs = [torch.as_tensor(KEPT[kind][1](batch)) for batch in loader]
    dataset.reads, before = 0, torch.get_rng_state()
    assert bm.collect(outputs, loader).tolist() == SUMS * 10
    assert dataset.reads <= 32 and torch.equal(torch.get_rng_state(), before)


class Cropped:
    def __len__(self):
        return 23

    def __getitem__(self, row):
        return torch.full((random.randint(1, 50),), row + 1)


@pytest.mark.parametrize(
    ("collate_fn", "dataset"),
    [
        (lambda samples: [padded(random.sample(samples, len(samples)))], SAMPLES),
        (lambda samples: [pack_sequence(longest_first(samples))], SAMPLES),
        (with_restoring_indices, SAMPLES),
        (lambda samples: [padded(longest_first(samples))], Cropped()),
    ],
)
def test_an_order_that_cannot_be_followed_is_refused(collate_fn, dataset):
    loader = bm.DatasetLoader(dataset, 6, collate_fn=collate_fn)
    with pytest.raises(bm.BatchMoveError, match=r"changes the order.*enforce_sorted=False"):
        bm.collect([torch.tensor(rows) for rows in loader.rows()], loader)


def test_samples_that_look_like_padding_are_not_taken_for_a_sort():
    silence = [torch.zeros(2 + row % 7) for row in range(20)]
    loader = bm.DatasetLoader(silence, 6, collate_fn=padded)
    assert bm.collect(loader.rows(), loader) == list(range(20))


def tokens_of(row):
    """Nearly all are cut to eight tokens, and none of the short ones is among those that are tried."""
    return list(range(row + 1, row + 1 + (3 if row in (61, 200) else 8)))


def by_field(name):
    return lambda samples: padded([torch.tensor(one["ids"]) for one in sorted(samples, key=lambda one: -name(one))])


@pytest.mark.parametrize(
    ("sample_of", "collate_fn"),
    [
        (torch.tensor, lambda samples: padded(longest_first(samples))),
        (lambda ids: np.array([ids]), lambda some: padded(longest_first([torch.tensor(one[0]) for one in some]))),
        (lambda ids: {"ids": ids}, by_field(lambda sample: len(sample["ids"]))),
        (lambda ids: {"ids": ids, "n": len(ids)}, by_field(lambda sample: sample["n"])),
        (lambda ids: {"ids": ids, "text": "word " * len(ids)}, by_field(lambda sample: len(sample["text"].split()))),
    ],
    ids=["tensor", "last axis", "list", "stated length", "words"],
)
def test_a_sort_is_followed_although_few_samples_differ_in_length(sample_of, collate_fn):
    dataset = [sample_of(tokens_of(row)) for row in range(300)]
    assert sums(collate_fn, lambda batch: batch.sum(1), dataset) == [sum(tokens_of(row)) for row in range(300)]


def test_a_sort_that_cannot_be_followed_matters_only_where_lengths_differ():
    def collect(rows):
        dataset = [torch.tensor(tokens_of(row)) for row in range(rows)]
        return sums(
            lambda some: pack_sequence(longest_first(some)), lambda x: pad_packed_sequence(x)[0].sum(0), dataset
        )

    assert collect(60) == [sum(tokens_of(row)) for row in range(60)]
    with pytest.raises(bm.BatchMoveError, match="changes the order"):
        collect(300)


@pytest.mark.parametrize("value_of", [lambda row: row, lambda row: 1])
def test_constant_samples_that_are_laid_end_to_end_are_not_taken_for_a_sort(value_of):
    loader = bm.DatasetLoader([torch.full((4,), value_of(row)) for row in range(20)], 6, collate_fn=torch.cat)
    assert bm.collect(loader.rows(), loader) == list(range(20))


class ReadInOrder:
    """As a dataset on HDF5 is."""

    def __init__(self, join):
        self.join = join

    def __len__(self):
        return 23

    def __getitem__(self, row):
        return torch.tensor([10 * row])

    def __getitems__(self, rows):
        return self.join([self[row] for row in sorted(rows)])


@pytest.mark.parametrize(("join", "collate_fn"), [(list, None), (list, padded), (torch.stack, lambda batch: batch)])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(23))])
def test_rows_are_followed_through_a_getitems_that_sorts(join, collate_fn, wrap):
    found = sums(collate_fn, lambda batch: batch.sum(1), wrap(ReadInOrder(join)), shuffle=True, seed=0)
    assert found == list(range(0, 230, 10))


@pytest.mark.parametrize("rows", [60, 256])
def test_ties_that_torchs_sort_swaps_only_in_a_large_batch_are_followed(rows):
    def by_torch(samples):
        return padded(samples)[torch.tensor([*map(len, samples)]).sort(descending=True).indices]

    loader = bm.DatasetLoader([torch.tensor(tokens_of(row)) for row in range(rows)], 32, collate_fn=by_torch)
    assert bm.collect([batch[:, 0] - 1 for batch in loader], loader).tolist() == list(range(rows))


def test_a_getitems_that_sorts_changes_nothing_where_the_rows_ascend():
    noisy = ReadInOrder(lambda samples: [(sample, random.random()) for sample in samples])
    assert sums(None, lambda batch: batch[0].sum(1), noisy) == list(range(0, 230, 10))


def test_reads_that_fail_now_and_then_do_not_fail_the_trials():
    class Flaky(list):
        reads = 0

        def __getitem__(self, row):
            self.reads += 1
            if self.reads > len(self) and self.reads % 5 == 0:
                raise OSError("try again")
            return super().__getitem__(row)

    assert sums(padded, lambda batch: batch.sum(1), Flaky(SAMPLES), on_error="skip") == SUMS


def test_the_same_steps_are_not_tried_again():
    calls = []
    loader = bm.DatasetLoader(SAMPLES, 6, collate_fn=lambda samples: calls.append(1) or padded(samples))
    bm.collect(loader.rows(), loader)
    calls.clear()
    assert bm.collect(loader.rows(), loader) == list(range(23)) and not calls
