"""The steps by which an epoch is cut into batches and dealt out, where a batch is an array of row numbers.

Every rank must come to the same plan, and so must a resumed run. So these are pure functions of sizes, the seed, the
epoch and the world size. A rank that took fewer steps than the others would hang them, so `deal` evens the steps out:
five rows in batches of two are `[0, 1], [2, 3], [4]`, and for two ranks they become `[0], [1], [2, 3], [4]`.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
POOL = 100
"""Batches in one of BucketIterator's pools."""


def generator(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, *stream])


def derived_seed(seed: int, *stream: int) -> int:
    """Another seed for each stream, such as an epoch. It decides orders, so it is part of the stored state's format."""
    return int(generator(seed, *stream).integers(2**63))


def generator_digest() -> list[int]:
    """NumPy does not promise the same random numbers across its releases. These show whether they have changed."""
    rng = generator(0, 0)
    return [*rng.permutation(64)[:4].tolist(), *rng.permuted(np.arange(64))[:4].tolist()]


def _chunks(rows: Rows, size: int) -> list[Rows]:
    whole = len(rows) - len(rows) % size
    full = list(rows[:whole].reshape(-1, size)) if whole else []  # faster than slicing
    return [*full, rows[whole:]] if whole < len(rows) else full


def make_batches(order: Rows, size: int, pool_keys: Rows | None, rng: np.random.Generator | None) -> list[Rows]:
    """Cut `order` into batches. With `pool_keys`, sort each pool first, and with `rng` shuffle its batches."""
    if pool_keys is None:
        return _chunks(order, size)
    batches: list[Rows] = []
    for pool in _chunks(order, size * POOL):
        made = _chunks(pool[np.argsort(pool_keys[pool], kind="stable")], size)
        batches += made if rng is None else [made[index] for index in rng.permutation(len(made))]
    return batches


def split_largest(batches: Sequence[Rows], count: int) -> list[Rows]:
    """Split the largest batches until there are `count`, or until each holds one row."""
    if count <= len(batches):
        return list(batches)
    pieces = [1] * len(batches)
    heap = [(-float(len(batch)), index) for index, batch in enumerate(batches)]
    heapq.heapify(heap)
    for _ in range(min(count, sum(map(len, batches))) - len(batches)):
        index = heapq.heappop(heap)[1]
        pieces[index] += 1
        heapq.heappush(heap, (-len(batches[index]) / pieces[index], index))
    return [part for b, n in zip(batches, pieces, strict=True) for part in ([b] if n == 1 else np.array_split(b, n))]


class Deal(NamedTuple):
    batches: list[Rows]
    """Each rank's batch for the first step, then each rank's for the second, and so on."""
    world_size: int
    repeats: int
    """How many batches at the very end repeat earlier rows, because there were too few rows to go round."""

    def share(self, rank: int) -> list[Rows]:
        return self.batches[rank :: self.world_size]

    def rest(self, done: int) -> list[Rows]:
        """The batches that are left after `done` steps."""
        return self.batches[done * self.world_size : len(self.batches) - self.repeats]


def deal(
    batches: Sequence[Rows],
    world_size: int,
    steps: int,
    lengths: Rows | None = None,
    rng: np.random.Generator | None = None,
) -> Deal:
    """Give every rank `steps` batches. There must be no more than `steps * world_size` to begin with.

    With `lengths` (per row) and `rng`, the batches of one step are of similar length, so that no rank waits.
    """
    count = steps * world_size
    batches = split_largest(batches, count)
    if not batches:
        return Deal([], world_size, 0)
    repeats = count - len(batches)
    if repeats or rng is None or lengths is None or world_size == 1:
        batches += [batches[index % len(batches)] for index in range(repeats)]
        return Deal(batches, world_size, repeats)
    starts = np.cumsum([0, *map(len, batches[:-1])])
    longest = np.maximum.reduceat(lengths[np.concatenate(batches)], starts)
    groups = np.argsort(longest, kind="stable").reshape(steps, world_size)
    groups = rng.permuted(groups[np.argsort(groups.min(axis=1))], axis=1)  # steps keep the batches' own order
    return Deal([batches[index] for index in groups.ravel().tolist()], world_size, 0)


def keep_fullest(batches: Sequence[Rows], count: int, lengths: Rows) -> list[Rows]:
    """The `count` batches with the most tokens, in their order."""
    tokens = np.array([lengths[batch].sum() for batch in batches])
    return [batches[index] for index in np.sort(np.argsort(-tokens, kind="stable")[:count])]
