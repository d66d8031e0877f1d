"""Where a loader's seed comes from, and how other people's randomness is made to follow it.

Datasets and generator functions shuffle and augment with the global generators of Python, NumPy and torch. Inside
`with OwnRandomness(...)` those follow a seed of ours, and the program's own go on afterwards as if nothing had drawn.
"""

import copy
import os
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core.errors import require_int

_numpy: Any = np.random  # its stubs lack two public functions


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


class _States(NamedTuple):
    python: tuple[Any, ...]
    numpy: Any
    """The generator itself, since NumPy takes over 100 µs to copy its state in or out."""
    torchs: torch.Tensor

    @classmethod
    def of_the_program(cls) -> "_States":
        return cls(random.getstate(), _numpy.get_bit_generator(), torch.default_generator.get_state())

    def install(self) -> None:
        random.setstate(self.python)
        _numpy.set_bit_generator(self.numpy)
        torch.default_generator.set_state(self.torchs)


class OwnRandomness:
    """A context with global generators of its own (on the host). Each time it is entered, they go on where they were.

    Args:
        seeds: For Python's, NumPy's and torch's generator.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._programs = _States.of_the_program()
        numpys: Any = np.random.MT19937(0)
        numpys.state = np.random.RandomState(seeds[1] % 2**32).get_state(legacy=False)
        self._own = _States(
            random.Random(seeds[0]).getstate(), numpys, torch.Generator().manual_seed(seeds[2]).get_state()
        )
        self._unused = self._own._replace(numpy=copy.copy(numpys))

    def __enter__(self) -> None:
        self._programs = _States.of_the_program()
        self._own.install()

    def __exit__(self, *exception: object) -> None:
        self._own = _States.of_the_program()
        self._programs.install()

    def was_drawn_from(self) -> bool:
        own, unused = self._own, self._unused
        is_numpy_unused = copy.copy(own.numpy).random_raw() == copy.copy(unused.numpy).random_raw()
        return not (own.python == unused.python and is_numpy_unused and torch.equal(own.torchs, unused.torchs))


def seeded(seed: int) -> OwnRandomness:
    return OwnRandomness([seed] * 3)
