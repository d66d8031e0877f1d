"""Generated batches."""

import collections
import types

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, Frozen, Pair, Plain, Rows, t

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=120, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@st.composite
def odd_tensors(draw):
    """Of any dtype, and empty, 0-d, permuted, strided, expanded or conjugated."""
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    tensor = (t(*shape) + draw(st.integers(0, 50))).to(draw(st.sampled_from(DTYPES)))
    if shape and draw(st.booleans()):
        tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    if shape and draw(st.booleans()):
        tensor = tensor[..., ::2]
    if draw(st.booleans()):
        tensor = tensor.expand(2, *tensor.shape)
    return (tensor * 1j).conj() if tensor.is_complex() and draw(st.booleans()) else tensor


def nested(leaves):
    def containers(inner):
        lists = st.lists(inner, max_size=3)
        dicts = st.dictionaries(st.sampled_from("abcd"), inner, max_size=3)
        return st.one_of(
            *(lists.map(kind) for kind in (list, tuple, Rows, collections.deque, collections.UserList)),
            *(dicts.map(kind) for kind in (dict, collections.OrderedDict, collections.UserDict)),
            dicts.map(lambda items: collections.defaultdict(list, items)),
            dicts.map(lambda items: Plain(**items)),
            dicts.map(lambda items: types.SimpleNamespace(**items)),
            st.builds(Pair, inner, inner),
            st.builds(Frozen, inner, inner),
        )

    return st.recursive(leaves, containers, max_leaves=10)


values = st.one_of(st.none(), st.integers(0, 9), st.sampled_from(["", "text"]))
batches = nested(st.one_of(odd_tensors(), values))


@st.composite
def sized_batches(draw):
    """A batch of a known size, with per-sample lists of every sort; and that size."""
    size = draw(st.integers(1, 6))
    lengths = st.lists(st.integers(0, 4), min_size=size, max_size=size)
    leaves = st.one_of(
        st.lists(st.integers(1, 3), max_size=2).map(lambda shape: t(size, *shape)),
        st.builds(lambda: np.arange(size)),
        st.builds(lambda: [f"id{i}" for i in range(size)]),
        st.builds(lambda: [(f"question{i}", f"answer{i}") for i in range(size)]),
        lengths.map(lambda ns: [["word"] * n for n in ns]),
        lengths.map(lambda ns: [t(n, 2) for n in ns]),
        lengths.map(lambda ns: [{"boxes": t(n, 4), "id": n} for n in ns]),
        st.builds(torch.tensor, st.integers(0, 9)),
        values,
    )
    return {"y": t(size), "rest": draw(nested(leaves))}, size
