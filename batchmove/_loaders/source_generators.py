"""Seed a source's own random generators, so that it shuffles alike on every rank and after a resume."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from batchmove._core import object_state
from batchmove._loaders import plan
from batchmove._loaders.sources import samplers_of

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def generators_of(source: Any) -> list[Any]:
    """Those that may decide the order. A map-style dataset's can only change the samples, and are left alone."""
    owners = [source, *samplers_of(source)]
    if isinstance(source, DataLoader) and isinstance(source.dataset, IterableDataset):
        owners.append(source.dataset)
    values = (value for owner in owners if object_state.has_attributes(type(owner)) for value in _attributes(owner))
    found = {id(value): value for value in values if isinstance(value, _KINDS)}
    return [g for g in found.values() if g is not torch.default_generator and not isinstance(g, random.SystemRandom)]


def _attributes(owner: Any) -> list[Any]:
    return list(object_state.attributes(owner).values())


def seed_of(generator: Any) -> int:
    """The seed that the user gave it, or a number that follows from that seed."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    return int(copy.deepcopy(generator).random() * 2**53)


def reseed(generators: Sequence[Any], seeds: Sequence[int], epoch: int) -> None:
    """Generators that had the same seed on two ranks still have, and those that had different seeds too."""
    for generator, first in zip(generators, seeds, strict=True):
        seed = int(plan.generator(first, epoch).integers(2**63)) if epoch else first
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed % 2**32)
