import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import batchmove as bm
from batchmove._split import shortcuts
from tests.helpers import t

FIELDS = [
    lambda n: t(n, 3, 2, 2),
    lambda n: t(n, 3, 2),
    lambda n: t(n),
    torch.arange,
    lambda n: tuple(f"name {number}" for number in range(n)),
    lambda n: [f"text {number}" for number in range(n)],
    lambda n: {"x": t(n, 2)},
    lambda n: t(3),
    lambda n: None,
]
CONTAINERS = [list, tuple, lambda values: dict(zip("abcdef", values, strict=False))]


def test_what_default_collate_makes_of_three_fields_is_counted_without_a_tree():
    assert shortcuts.count([t(4, 3, 2, 2), torch.arange(4), tuple("abcd")], True) == 4


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(FIELDS), max_size=6), st.sampled_from(CONTAINERS), st.integers(0, 8))
def test_law_a_shortcut_counts_as_the_tree_does(fields, container, size):
    batch = container([make(size) for make in fields])
    if (count := shortcuts.count(batch, True)) is not None:
        assert bm.batch_size(batch, dims={"**": 0}) == count  # any rule turns the shortcuts off
