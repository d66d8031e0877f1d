"""Where a loader's seed comes from, and how other people's randomness is made to follow it.

Datasets and generator functions shuffle and augment with the global generators of Python, NumPy and torch. Inside
`with OwnRandomness(...)` those follow a seed of ours, and the program's own go on afterwards as if nothing had drawn.
"""

import contextlib
import copy
import dataclasses
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.errors import require_int

_numpy: Any = np.random  # its stubs lack two public functions
_PICKLED_AS = ("_seed", "_seed_is_given", "_drawn_seed", "_drawn_under")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed from `generator`, or else from torch's own on the host."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


@dataclasses.dataclass
class LoaderSeed:
    """A loader's seed. Unless it was given, it is drawn as the loader is made, and chosen at the first use."""

    value: int | None = None
    is_given: bool = False
    drawn: int | None = None
    drawn_under: int | None = None
    """torch's own seed at the draw. If the program sets another before the first use, we draw again."""

    @classmethod
    def from_argument(cls, seed: int | None, generator: torch.Generator | None = None) -> "LoaderSeed":
        if seed is not None:
            return cls(require_int("seed", seed, -(2**63)), is_given=True)
        return cls(drawn=draw_seed(generator), drawn_under=torch.initial_seed() if generator is None else None)

    def own(self) -> int:
        """The seed that this process would take if it were alone."""
        if self.value is not None:
            return self.value
        if self.drawn_under not in (None, torch.initial_seed()):
            self.drawn = draw_seed()
        self.drawn_under = None
        return _common_seed() if self.drawn is None else self.drawn

    def choose(self, own: bool) -> int:
        self.value = self.own() if own else _common_seed()
        return self.value

    def inherit(self, seed: int) -> None:
        if not self.is_given:
            self.value = require_int("seed", seed, -(2**63))

    def pickled(self) -> dict[str, Any]:
        self.own()  # so that the copy draws no other
        return dict(zip(_PICKLED_AS, dataclasses.astuple(self), strict=True))

    @classmethod
    def unpickled(cls, entries: dict[str, Any]) -> "LoaderSeed":
        """It takes its own entries out. Older pickles have only the first."""
        return cls(*(entries.pop(name) for name in _PICKLED_AS if name in entries))


def _common_seed() -> int:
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


def seed_host(seed: int) -> None:
    """Seed the global generators on the host. All three are Mersenne Twisters, so each is seeded in another way."""
    random.seed(seed)
    np.random.seed([seed % 2**32, seed >> 32, 1])
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def host_generators_kept() -> Iterator[None]:
    """Put them back afterwards. It is slower than `OwnRandomness`, but keeps the normal value that NumPy has cached."""
    python, numpy, torchs = random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(torchs)


@contextlib.contextmanager
def host_seeded(seed: int | None) -> Iterator[None]:
    """Seed them until the end of the `with`. With `None`, the program's own are drawn from."""
    if seed is None:
        yield
        return
    with host_generators_kept():
        seed_host(seed)
        yield


# Generators that an object holds, as a sampler may.


def generators_in(owners: Iterable[Any]) -> list[Any]:
    owners = [owner for owner in owners if object_state.has_attributes(type(owner))]
    values = (value for owner in owners for value in object_state.attributes(owner).values())
    return list({id(value): value for value in values if is_own_generator(value)}.values())


def is_own_generator(value: object) -> bool:
    """Whether it is a generator that can be seeded, and not torch's global one."""
    is_excepted = value is torch.default_generator or isinstance(value, random.SystemRandom)
    return isinstance(value, _GENERATORS) and not is_excepted


def seed_of(generator: Any) -> int:
    """The seed that the user gave it, or a number that follows from that seed."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    return int(copy.deepcopy(generator).random() * 2**53)


def set_seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


@contextlib.contextmanager
def reseeded(generator: Any, seed: int) -> Iterator[None]:
    """Afterwards it goes on where it was, since the program may draw from it too."""
    with contextlib.ExitStack() as undo:
        if isinstance(generator, np.random.Generator):
            undo.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
        elif isinstance(generator, random.Random):
            undo.callback(generator.setstate, generator.getstate())
        else:
            undo.callback(generator.set_state, generator.get_state())
        set_seed(generator, seed)
        yield
