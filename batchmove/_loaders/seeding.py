"""Where a loader's seed comes from, and how other people's randomness is made to follow it.

Datasets and generator functions shuffle and augment with the global generators of Python, NumPy and torch. Inside
`with OwnRandomness(...)` those follow a seed of ours, and the program's own go on afterwards as if nothing had drawn.
"""

import os
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchmove._core.errors import require_int


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed from `generator`, or else from torch's own on the host."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def seed_fields(seed: int | None, generator: torch.Generator | None = None) -> dict[str, Any]:
    """A loader's `seed` argument, as its engine takes it."""
    if seed is not None:
        return {"seed": require_int("seed", seed, -(2**63)), "seed_is_given": True}
    return {"drawn_seed": draw_seed(generator), "drawn_under": torch.initial_seed() if generator is None else None}


def common_seed() -> int:
    """A seed that ranks share without talking: what Lightning's `seed_everything` was given, or else 0."""
    text = os.environ.get("PL_GLOBAL_SEED", "")
    return int(text) if text.isdecimal() else 0


def draw_from_each() -> list[int]:
    """A seed from each global generator. Ranks get the same from those that the program has seeded alike."""
    return [random.getrandbits(63), int(np.random.randint(2**31)), draw_seed()]


class OwnRandomness:
    """A context with global generators of its own (on the host). Each time it is entered, they go on where they were.

    Args:
        seeds: For Python's, NumPy's and torch's generator.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._own: tuple[Any, ...] | None = None
        self._programs: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        self._programs = _get_states()
        if self._own is not None:
            _set_states(self._own)
            return
        random.seed(self._seeds[0])
        np.random.seed(self._seeds[1] % 2**32)
        torch.default_generator.manual_seed(self._seeds[2])
        self._first = _get_states()

    def __exit__(self, *exception: object) -> None:
        self._own = _get_states()
        _set_states(self._programs)

    def was_drawn_from(self) -> bool:
        if self._own is None:
            return False
        (python, numpy, torchs), (first_python, first_numpy, first_torchs) = self._own, self._first
        is_numpy_unused = numpy[2:] == first_numpy[2:] and np.array_equal(numpy[1], first_numpy[1])
        return not (python == first_python and is_numpy_unused and torch.equal(torchs, first_torchs))


def seeded(seed: int) -> OwnRandomness:
    return OwnRandomness([seed] * 3)


def _get_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
