import math
import pickle
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import WeightedRandomSampler

import batchmove as bm

SECONDS = np.random.default_rng(0).uniform(0.3, 20, 3000).round(2)


def batches_of(lengths, world_size=1, **options):
    options |= {"lengths": lengths, "seed": 0, "world_size": world_size}
    ranks = [bm.DatasetLoader(range(len(lengths)), rank=rank, **options).rows() for rank in range(world_size)]
    assert len(set(map(len, ranks))) == 1
    return [batch for rank in ranks for batch in rank]


@given(st.lists(st.floats(0, 1), min_size=20, max_size=60), st.floats(1, 9), st.integers(-9, 9), st.booleans())
def test_every_row_comes_once_within_a_budget_in_any_unit(shares, budget, exponent, shuffle):
    lengths, budget = np.array(shares) * 10.0**exponent, budget * 10.0**exponent
    batches = batches_of(lengths, max_tokens=budget, shuffle=shuffle)
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert all(len(batch) * lengths[batch].max() <= budget * (1 + 1e-9) for batch in batches)


@pytest.mark.parametrize("unit", [1, 1 / 3600, 1000.5])
@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": WeightedRandomSampler([1] * 3000, 3000)}])
def test_batches_are_full_and_little_padded_in_any_unit(unit, order):
    batches = batches_of(SECONDS * unit, 3, max_tokens=200.0 * unit, **order)
    seconds = sum(SECONDS[batch].sum() for batch in batches)
    assert seconds > 0.95 * sum(len(batch) * SECONDS[batch].max() for batch in batches)
    assert seconds > 0.8 * 200 * len(batches)


@pytest.mark.parametrize(("length", "budget", "rows"), [(3.2, 32, 10), (0.1, 0.3, 3), (0.7, 7, 10), (2, 7.5, 3)])
def test_decimals_fill_a_budget_as_on_paper(length, budget, rows):
    assert list(map(len, batches_of([length] * 30, max_tokens=budget))) == [rows] * (30 // rows)


@pytest.mark.parametrize("kind", [list, np.float16, torch.tensor, lambda values: torch.tensor(values).bfloat16()])
def test_durations_within_one_second_are_told_apart(kind):
    assert batches_of(kind([1.25, 1.75, 1.125, 1.5]), batch_size=2) == [[1, 3], [0, 2]]


def test_whole_floats_have_the_order_and_the_state_of_integers():
    counts, options = np.ceil(SECONDS).astype(int), {"shuffle": True, "seed": 0}
    integers = bm.DatasetLoader(range(3000), max_tokens=200, lengths=counts, **options)
    floats = bm.DatasetLoader(range(3000), max_tokens=200.0, lengths=counts * 1.0, **options)
    assert integers.rows() == floats.rows() and integers.state_dict() == floats.state_dict()


def test_durations_resume_and_other_ones_are_refused():
    def made(lengths):
        return bm.DatasetLoader(range(3000), max_tokens=99.5, lengths=lengths, shuffle=True, collate_fn=list)

    next(batches := iter(loader := made(SECONDS)))
    (resumed := made(SECONDS.item)).load_state_dict(state := loader.state_dict())
    assert list(resumed) == list(batches) and list(pickle.loads(pickle.dumps(loader))) == list(resumed)
    for other in (SECONDS + 0.001, SECONDS / 10):
        with pytest.raises(bm.BatchMoveError, match="the lengths"):
            made(other).load_state_dict(state)


@pytest.mark.parametrize(("length", "budget"), [(2.0, 8), (2, 8.0)])
def test_durations_are_not_taken_for_counts_of_tokens_or_of_fields(length, budget):
    clips = [(torch.arange(100), 0)] * 8  # two seconds of a codec's tokens, and a label
    assert [len(labels) for _, labels in bm.DatasetLoader(clips, max_tokens=budget, lengths=[length] * 8)] == [4, 4]


def test_a_clip_over_the_budget_is_named_in_seconds():
    with pytest.warns(bm.BatchMoveWarning, match=r"max_tokens is 2\.5, but the length is up to 2\.75 .* row 1\."):
        assert batches_of([1.25, 2.75, 1.0], max_tokens=2.5) == [[1], [0, 2]]


@pytest.mark.parametrize("budget", [0, 0.0, -1.5, math.nan, math.inf, "30", True])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(bm.BatchMoveError, match="max_tokens must be"):
        batches_of([1.5], max_tokens=budget)


@pytest.mark.parametrize(("lengths", "cause"), [([2**41], "limit of 1,099,511,627,776"), (torch.tensor(1), "sequence")])
def test_odd_lengths_are_refused(lengths, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        bm.DatasetLoader([0], 1, lengths=lengths)


@pytest.mark.parametrize("kind", [Decimal, Fraction, torch.tensor, np.array])
def test_any_kind_of_real_number_is_a_duration_or_a_budget(kind):
    assert batches_of([kind(1.5)] * 4, max_tokens=kind(3.5)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(("length", "cure"), [("1.5", r"float\(text\)"), (timedelta(seconds=1.5), "total_seconds")])
def test_durations_of_another_type_are_refused_with_the_conversion(length, cure):
    with pytest.raises(bm.BatchMoveError, match=f"row 0.*{cure}"):
        batches_of([length], max_tokens=3.0)


@pytest.mark.parametrize("length", [2, 1.5e-9])
@pytest.mark.parametrize("budget", [1e300, 10**30])
def test_a_huge_budget_is_no_limit(length, budget):
    assert list(map(len, batches_of([length] * 3, max_tokens=budget, shuffle=True))) == [3]
