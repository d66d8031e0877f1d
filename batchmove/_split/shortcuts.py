"""The commonest batch, a dict of ordinary tensors with one row per sample, is counted and cut without a tree."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from batchmove._split import clues


def size_of(batch: Any, plain_tensor: type[torch.Tensor] | None) -> int | None:
    """The number of samples, or `None` if the batch is of any other kind."""
    if type(batch) is not dict:
        return None
    sizes: set[int] = set()
    for value in batch.values():
        if type(value) is not plain_tensor or value.layout is not torch.strided or value.is_nested or not value.ndim:
            return None
        sizes.add(value.shape[0])
    if len(sizes) != 1 or len(set(map(id, batch.values()))) < len(batch) or _needs_a_look(tuple(batch), 1 in sizes):
        return None
    return sizes.pop()


@functools.lru_cache(maxsize=256)
def _needs_a_look(keys: tuple[Hashable, ...], may_be_packed: bool) -> bool:
    return any(clues.may_be_a_sure_clue(clues.name_of((key,)), may_be_packed) for key in keys)


def split(batch: dict[Any, torch.Tensor], sizes: list[int]) -> list[Any]:
    columns = [tensor.split_with_sizes(sizes) for tensor in batch.values()]
    return [dict(zip(batch, row, strict=False)) for row in zip(*columns, strict=False)]
