"""What every loader needs to know of a raw torchtext iterator."""

import copy
import random
from typing import Any

import numpy as np

from batchmove._core import object_state
from batchmove._integrations.torchtext import pickling
from batchmove._integrations.torchtext.classes import is_stock, stock_class


def is_torchtext_iterator(obj: object) -> bool:
    return stock_class(obj, "Iterator") is not None


def has_own_shuffler(iterator: Any) -> bool:
    """Whether the user has put something else in the place of torchtext's `random_shuffler`."""
    return not is_stock(iterator.random_shuffler, "__call__")


def reseeded(iterator: Any, seed: int, **changes: Any) -> Any:
    """An unstarted copy of a torchtext iterator whose own randomness follows `seed`."""
    state: dict[str, Any] = dict(pickling.state_of(iterator), _restored_from_state=False, repeat=False, **changes)
    for name, value in state.items():
        if isinstance(value, random.Random | np.random.RandomState):
            state[name] = type(value)(seed % 2**32)
        elif isinstance(value, np.random.Generator):
            state[name] = np.random.default_rng(seed)
    state["random_shuffler"] = copy.copy(iterator.random_shuffler)
    state["random_shuffler"].random_state = random.Random(seed).getstate()
    return object_state.assign(object_state.shell(iterator), state)
