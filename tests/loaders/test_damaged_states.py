import copy

import numpy as np
import pytest
import torch

import batchmove as bm
from tests.helpers import bucket, text_dataset

TEXTS = text_dataset()
LOADERS = {
    "dataset": lambda: bm.DatasetLoader(range(16), 2, shuffle=True),
    "iterable": lambda: bm.IterableLoader(range(9)),
    "torchtext": lambda: bm.TorchtextLoader(bucket(TEXTS)),
}


def with_one_entry_replaced(state, value):
    for key in state if isinstance(state, dict) else range(min(len(state), 4)):
        inner = with_one_entry_replaced(state[key], value) if isinstance(state[key], dict | list) else ()
        # A tensor that is asked for a key warns of a deprecation before it raises, which fails any test.
        would_warn = isinstance(state[key], dict) and isinstance(value, torch.Tensor)
        for entry in inner if would_warn else (value, *inner):
            changed = copy.copy(state)
            changed[key] = entry
            yield changed


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(
    "value", [torch.ones(2), np.ones(2), {}, float("inf"), "\x1b[2J" * 999], ids=lambda value: type(value).__name__
)
def test_an_odd_value_anywhere_is_harmless_or_gets_a_short_error_of_ours(kind, value):
    next(iter(saver := LOADERS[kind]()))
    refused = 0
    for state in with_one_entry_replaced(saver.state_dict(), value):
        try:
            (loader := LOADERS[kind]()).load_state_dict(state)
            assert 0 < len(list(loader)) < len(loader)
        except bm.BatchMoveError as error:
            assert "\x1b" not in str(error) and len(str(error)) < 1000
            refused += 1
    assert refused > 8
