"""`UsersSampler`: draw an epoch from a user's `sampler` or `batch_sampler`, alike on every rank and after a resume.

A DataLoader iterates its sampler under whatever random state the process has, so each rank and each restart gets
another draw. We draw the whole epoch at once, with every generator that the sampler can reach seeded for that epoch.
A sampler that depends on something else cannot be drawn again, which its digest shows.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import struct
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, Sampler, WeightedRandomSampler

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, UsageError
from batchmove._core.integration import library_of
from batchmove._core.paths import type_name
from batchmove._epochs import plan, seeding
from batchmove._epochs.plan import Rows
from batchmove._loaders.sources import has_set_epoch, is_iterable, length_of
from batchmove._pickles import lasting

_DRAWING = 18
"""The random stream for draws. It is part of the stored state's format."""
TRIAL_SEED = 0
_MOST_ROWS = 2**31
_CHUNK = 1024
_DEPTH = 3
"""How many samplers deep one may wrap another."""
_RANK_COUNTS = ("num_replicas", "world_size", "num_processes")


@dataclasses.dataclass(eq=False)
class Draw:
    rows: Rows
    sizes: list[int] | None
    """Those of a batch sampler's batches."""

    def batches(self) -> list[Rows]:
        assert self.sizes is not None
        return [self.rows[start:stop] for start, stop in itertools.pairwise(itertools.accumulate([0, *self.sizes]))]

    @functools.cached_property
    def digest(self) -> str:
        hasher = hashlib.blake2b(self.rows.astype("<i8", copy=False).data, digest_size=8)
        hasher.update(np.array(self.sizes or [], "<i8").data)
        return hasher.hexdigest()


@lasting("UsersSampler")
class UsersSampler:
    def __init__(self, sampler: Any, argument: str) -> None:
        """`argument` is the name by which it was given."""
        self.given, self.argument, self.gives_batches = sampler, argument, argument == "batch_sampler"
        self._check()
        self._epoch = 0
        """The last one that it was told."""
        self._epochs_seen = self._epochs()

    def _check(self) -> None:
        if isinstance(self.given, Iterator) and not object_state.has_attributes(type(self.given)):
            raise UsageError(
                f"the {self.argument} is a {type_name(self.given)}, which can be read only once. Pass a list, or an "
                "object with __iter__."
            )
        if not is_iterable(self.given) or isinstance(self.given, str):
            raise UsageError(f"the {self.argument} must be an iterable of rows, not a {type_name(self.given)}.")
        for part in self._parts():
            ranks = max((count for name in _RANK_COUNTS if type(count := vars(part).get(name)) is int), default=1)
            if ranks > 1 and not _is_torchs_distributed(part):
                raise UsageError(
                    f"this {type_name(part)} gives the share of one of {ranks} ranks, and DatasetLoader would shard "
                    "that again. Make it for the whole dataset, as with num_replicas=1 and rank=0. Or keep your "
                    "DataLoader, and wrap it in IterableLoader."
                )

    def _parts(self) -> list[Any]:
        """The sampler, and those that it wraps."""
        found = level = [self.given] if hasattr(self.given, "__dict__") else []
        for _ in range(_DEPTH):
            level = [
                part for owner in level for name, value in vars(owner).items() for part in _samplers_in(name, value)
            ]
            found = [*found, *level]
        return list({id(part): part for part in found}.values())

    def of_rows(self) -> Any:
        return getattr(self.given, "sampler", None) if self.gives_batches else self.given

    def of_batches(self) -> Any:
        return self.given if self.gives_batches else None

    def own_ranks(self) -> tuple[int, int] | None:
        """The rank and the world size of a `DistributedSampler`. The loader shards in its place."""
        shares = ((part.rank, part.num_replicas) for part in self._parts() if _is_torchs_distributed(part))
        return next((share for share in shares if share[1] > 1), None)

    def drops_last(self) -> bool:
        """Whether it is a `BatchSampler` that gives each rank full batches only."""
        return self.own_ranks() is not None and type(self.given) is BatchSampler and self.given.drop_last

    def own_generator(self) -> torch.Generator | None:
        """One that follows from the generator with which the user has made it repeatable."""
        seeds = map(seeding.seed_of, seeding.generators_in(self._parts()))
        return next((torch.Generator().manual_seed(seed) for seed in seeds), None)

    def epoch_set_by_user(self) -> int | None:
        """Scripts call `sampler.set_epoch(n)` on their own reference to it. Nearly all keep that in `epoch`."""
        before, self._epochs_seen = self._epochs_seen, self._epochs()
        changes = (now for then, now in zip(before, self._epochs_seen, strict=False) if now != then)
        return next((epoch for epoch in changes if epoch is not None and epoch >= 0), None)

    def _epochs(self) -> list[Any]:
        epochs = (vars(part).get("epoch") for part in self._parts() if has_set_epoch(part))
        return [epoch if type(epoch) is int else None for epoch in epochs]

    def length(self, seed: int, epoch: int) -> int | None:
        """The rows or the batches that it says this epoch has."""
        with self._prepared(seed, epoch, tell_again=False):
            return _stated_length(self.given)

    def trials(self, dataset_size: int) -> Generator[Draw, None, None]:
        """Draws of the first epochs. They are the same on every rank, whatever seed the ranks will agree on."""
        present = self._epoch
        try:
            for epoch in itertools.count():
                yield self.draw(TRIAL_SEED, epoch, dataset_size)
        finally:
            self.length(TRIAL_SEED, present)

    def draw(self, seed: int, epoch: int, dataset_size: int) -> Draw:
        with self._prepared(seed, epoch):
            length = _stated_length(self.given) or 0
            most = max(2**20, 16 * dataset_size)  # a sampler may understate its length, or have none
            if length > _MOST_ROWS:
                raise self._endless(_MOST_ROWS)
            draw = self._batches(length, most) if self.gives_batches else self._rows(max(2 * length, most))
        if len(draw.rows) and not 0 <= draw.rows.min() <= draw.rows.max() < dataset_size:
            row = draw.rows.min() if draw.rows.min() < 0 else draw.rows.max()
            raise BatchMoveError(
                f"the {self.argument} gave row {row}, but the dataset has {dataset_size:,} rows. Make the sampler for "
                "this dataset, after any split or filter."
            )
        return draw

    def _rows(self, most: int) -> Draw:
        sampler = self.given
        if type(sampler) is WeightedRandomSampler:  # its own way takes every row through Python
            arguments = sampler.weights, sampler.num_samples, sampler.replacement
            return Draw(torch.multinomial(*arguments, generator=sampler.generator).cpu().numpy(), None)
        packed, rows = bytearray(), iter(_listed(sampler))
        while chunk := tuple(itertools.islice(rows, _CHUNK)):
            packed += self._packed(chunk)
            if len(packed) > 8 * most:
                raise self._endless(most)
        return Draw(np.frombuffer(packed, np.int64), None)

    def _batches(self, length: int, most: int) -> Draw:
        packed, sizes = bytearray(), []
        for number, batch in enumerate(self.given):
            if type(batch) is not list:
                batch = self._as_batch(batch)
            if batch:  # there is nothing to collate in an empty one
                packed += self._packed(batch)
                sizes.append(len(batch))
            if number >= 2 * length and max(number, len(packed) // 8) > most:
                raise self._endless(most)
        return Draw(np.frombuffer(packed, np.int64), sizes)

    def _as_batch(self, batch: Any) -> list[Any]:
        if not isinstance(batch, Iterable) or getattr(batch, "ndim", 1) == 0:
            raise UsageError(
                f"a batch_sampler gives lists of rows, but this one gave a {type_name(batch)}. Pass it as sampler."
            )
        return list(_listed(batch))

    def _packed(self, rows: Sequence[Any]) -> bytes:
        """As 64-bit integers. This is three times as fast as NumPy, which would also round a float in silence."""
        try:
            return struct.pack(f"{len(rows)}q", *rows)
        except (struct.error, TypeError):
            kind = next((type_name(row) for row in rows if type(row) is not int), "huge number")
            raise UsageError(
                f"DatasetLoader plans by the numbers of rows, but the {self.argument} gave a {kind} for one. If it "
                "gives whole batches, pass it as batch_sampler. For other keys, keep your DataLoader and wrap it in "
                "IterableLoader."
            ) from None

    def _endless(self, most: int) -> BatchMoveError:
        return BatchMoveError(
            f"the {self.argument} has more than {most:,} rows in an epoch, and DatasetLoader draws them all at once. "
            "Give it an end, and a __len__ that says where. Each iteration over the loader is a new draw."
        )

    @contextlib.contextmanager
    def _prepared(self, seed: int, epoch: int, tell_again: bool = True) -> Iterator[None]:
        """Inside, the sampler is that of the whole dataset in this epoch. Its generators are put back afterwards."""
        parts = self._parts()
        with contextlib.ExitStack() as scope:
            scope.enter_context(seeding.host_seeded(plan.derived_seed(seed, epoch, _DRAWING)))
            for number, generator in enumerate(seeding.generators_in(parts)):
                scope.enter_context(seeding.reseeded(generator, plan.derived_seed(seed, epoch, _DRAWING, 1 + number)))
            for part in filter(_is_torchs_distributed, parts):
                scope.enter_context(_unsharded(part))
            scope.callback(self.epoch_set_by_user)  # what we set is not the user's choice
            if tell_again or epoch != self._epoch:
                self._epoch = epoch
                for part in filter(has_set_epoch, reversed(parts)):
                    part.set_epoch(epoch)
            yield


def _listed(rows: Any) -> Any:
    """An array gives its items slowly, and a tensor more so."""
    return rows.tolist() if isinstance(rows, torch.Tensor | np.ndarray) else rows


def _stated_length(sampler: Any) -> int | None:
    try:
        return length_of(sampler)
    except ValueError:  # as PyG's DynamicBatchSampler says that it has none
        return None


def _samplers_in(name: str, value: Any) -> list[Any]:
    """Those that a sampler holds in this attribute. Many are of no class of torch's, so the name counts too."""
    if name.endswith("samplers") and isinstance(value, list | tuple | dict):
        found = list(value.values() if isinstance(value, dict) else value)
    else:
        found = [value] if isinstance(value, Sampler) or name.endswith("sampler") else []
    return [part for part in found if isinstance(part, Iterable) and hasattr(part, "__dict__")]


def _is_torchs_distributed(sampler: Any) -> bool:
    """torchdata's subclass only adds a state. Any other `__iter__` may make the share in a way of its own."""
    if not isinstance(sampler, DistributedSampler):
        return False
    return library_of(object_state.definer(type(sampler), "__iter__") or object) in ("torch", "torchdata")


@contextlib.contextmanager
def _unsharded(sampler: DistributedSampler[Any]) -> Iterator[None]:
    """It then gives the same order, with every row once."""
    size = length_of(sampler.dataset)
    whole = {"num_replicas": 1, "rank": 0, "num_samples": size, "total_size": size}
    before = {name: vars(sampler)[name] for name in whole}
    vars(sampler).update(whole)
    try:
        yield
    finally:
        vars(sampler).update(before)
