import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchmove._epochs import plan


@given(st.integers(0, 700), st.integers(1, 40), st.integers(1, 64), st.booleans(), st.integers(0, 9))
def test_law_every_row_once_and_equal_steps(size, batch_size, world_size, shuffled, seed):
    rng = plan.generator(seed) if shuffled else None
    lengths = plan.generator(1).integers(1, 50, size)
    batches = plan.make_batches(plan.generator(seed).permutation(size), batch_size, lengths, rng)
    steps = math.ceil(len(batches) / world_size)
    deal = plan.deal(batches, world_size, steps, lengths, rng)
    dealt = deal.batches
    assert [len(deal.share(rank)) for rank in range(world_size)] == [steps] * world_size
    assert all(1 <= len(batch) <= batch_size for batch in dealt)
    assert deal.repeats == max(0, steps * world_size - size)
    assert sorted(row for batch in deal.rest(0) for row in batch) == list(range(size))
    assert sum(map(len, dealt)) == size + deal.repeats


def test_the_largest_batches_are_the_ones_split():
    batches = [np.arange(2), np.arange(9), np.arange(4)]
    assert [len(batch) for batch in plan.split_largest(batches, 5)] == [2, 3, 3, 3, 4]


def test_the_batches_of_a_step_are_of_similar_length():
    lengths = plan.generator(0).integers(1, 1000, 3200)
    rng = plan.generator(1)
    deal = plan.deal(plan.make_batches(rng.permutation(3200), 8, lengths, rng), 4, 100, lengths, rng)
    longest = np.array([lengths[batch].max() for batch in deal.batches]).reshape(-1, 4)
    assert np.ptp(longest, axis=1).mean() < 20
    assert abs(np.corrcoef(longest[:, 0], np.arange(100))[0, 1]) < 0.3  # and the steps are not sorted
