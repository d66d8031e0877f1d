"""A `Case` has a real library collate some samples afresh, which is the truth for every check.

Every second sample is of the longest length, so that each half of four samples is padded as the whole is.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch.utils.data import default_collate

CASES: dict[str, Callable] = {}
LENGTHS = [5, 3, 5, 2, 5, 4, 5, 1]
ONE_EACH = [2, 1, 0, 1, 1, 1, 1, 1]  # as many objects as samples, but not one in each


@dataclasses.dataclass
class Case:
    make: Callable
    view: Callable = lambda batch: batch  # what the library shows of a batch, where its storage is opaque or lazy
    host: str = r"$^"  # paths of tensors that the library's own move leaves on the host
    ignore: str = "_n_sequences|skip_tensor_conversion"  # paths that may differ; these two, any pickling drops
    soft: str = r"$^"  # differences that lose a type or a cache, and no value
    splits: bool = True  # False: the library has no shard to compare with, so a refusal is right
    size: int | None = None  # if not the number of samples collated
    worker: bool = True


def real(function):
    CASES[function.__name__] = function
    return function


def rand(i, *shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(1000 + i))


def xyxy(i, count):
    corner = rand(i, count, 2) * 4
    return torch.cat([corner, corner + 3], 1)


def each(sample, collate=default_collate):
    return lambda indices: collate([sample(i) for i in indices])


def words(i):
    return " ".join(["card", "lost", "my", "new", "pin"][(i + k) % 5] for k in range(LENGTHS[i]))
