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
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, UsageError
from batchmove._core.paths import type_name
from batchmove._epochs import plan, seeding
from batchmove._epochs.plan import Rows
from batchmove._loaders.dataset import sampler_parts
from batchmove._loaders.dataset.sampler_parts import is_torchs_distributed, parts_of
from batchmove._loaders.sources import has_set_epoch, is_iterable, length_of
from batchmove._pickles import lasting

_DRAWING = 18
"""The random stream for draws. It is part of the stored state's format."""
TRIAL_SEED = 0
_MOST_ROWS = 2**31
_CHUNK = 1024


@dataclasses.dataclass(eq=False)
class Draw:
    rows: Rows
    sizes: list[int] | None
    """Those of a batch sampler's batches."""
    stated_length: int | None = None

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
        self._epochs_seen: list[int | None] = [0] * len(parts_of(sampler))
        """So that an epoch that was set before the loader was made is the user's choice too."""

    def _check(self) -> None:
        if isinstance(self.given, Iterator) and not object_state.has_attributes(type(self.given)):
            raise UsageError(
                f"the {self.argument} is a {type_name(self.given)}, which can be read only once. Pass a list, or an "
                "object with __iter__."
            )
        if not is_iterable(self.given) or isinstance(self.given, str):
            raise UsageError(f"the {self.argument} must be an iterable of rows, not a {type_name(self.given)}.")
        for part in parts_of(self.given):
            if (ranks := sampler_parts.ranks_that_share(part)) > 1 and not is_torchs_distributed(part):
                raise UsageError(
                    f"this {type_name(part)} gives the share of one of {ranks} ranks, and DatasetLoader would shard "
                    "that again. Make it for the whole dataset, as with num_replicas=1 and rank=0. Or keep your "
                    "DataLoader, and wrap it in IterableLoader."
                )
        if self.own_ranks() is not None and self._keeps_a_shares_length():
            raise UsageError(
                f"this {type_name(self.given)} keeps the length of one rank's share of its DistributedSampler, and "
                "DatasetLoader would shard that again. Make the DistributedSampler with num_replicas=1 and rank=0."
            )

    def _keeps_a_shares_length(self) -> bool:
        with sampler_parts.put_back(self.given):  # its `__len__` may keep the batches that it has counted
            of_a_share = _stated_length(self.given) or 0
        with sampler_parts.put_back(self.given), sampler_parts.unsharded(parts_of(self.given)):
            return of_a_share > 1 and _stated_length(self.given) == of_a_share  # one batch may hold all the rows

    def of_rows(self) -> Any:
        return getattr(self.given, "sampler", None) if self.gives_batches else self.given

    def of_batches(self) -> Any:
        return self.given if self.gives_batches else None

    def own_ranks(self) -> tuple[int, int] | None:
        """The rank and the world size of a `DistributedSampler`. The loader shards in its place."""
        shares = ((part.rank, part.num_replicas) for part in parts_of(self.given) if is_torchs_distributed(part))
        return next((share for share in shares if share[1] > 1), None)

    def drops_last(self) -> bool:
        """Whether it is a `BatchSampler` that gives each rank full batches only."""
        return self.own_ranks() is not None and type(self.given) is BatchSampler and self.given.drop_last

    def own_generator(self) -> torch.Generator | None:
        """For the loader's seed. Drawing that moves the sampler's on, so the next loader has another order."""
        first = next(iter(sampler_parts.generators_of(parts_of(self.given))), None)
        if first is None or isinstance(first, torch.Generator):
            return first
        return torch.Generator().manual_seed(int(first.random() * 2**53))

    def epoch_set_by_user(self) -> int | None:
        """Scripts call `sampler.set_epoch(n)` on their own reference to it."""
        before, self._epochs_seen = self._epochs_seen, list(map(sampler_parts.epoch_of, parts_of(self.given)))
        changes = (now for then, now in zip(before, self._epochs_seen, strict=False) if now != then)
        return next((epoch for epoch in changes if epoch is not None and epoch >= 0), None)

    def tell(self, seed: int, epoch: int) -> None:
        with self._prepared(seed, epoch):
            pass

    def length(self, seed: int, epoch: int) -> int | None:
        """The rows or the batches that it says this epoch has."""
        with self._prepared(seed, epoch, tell_again=False):
            return _stated_length(self.given)

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """For draws that no epoch will load. A sampler that goes on from pass to pass would lose their rows."""
        present = self._epoch
        with contextlib.ExitStack() as undo:
            undo.callback(self.epoch_set_by_user)
            for part in parts_of(self.given):
                undo.enter_context(sampler_parts.put_back(part))
            undo.callback(self.length, TRIAL_SEED, present)  # it may pass the epoch on, as to the dataset
            yield

    def draw(self, seed: int, epoch: int, dataset_size: int) -> Draw:
        with self._prepared(seed, epoch):
            stated_length = _stated_length(self.given)
            length = stated_length or 0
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
        return dataclasses.replace(draw, stated_length=stated_length)

    def _rows(self, most: int) -> Draw:
        sampler = self.given
        # These two make a tensor, and would then take every row through Python.
        if _is_one_permutation(sampler):
            return Draw(torch.randperm(len(sampler), generator=sampler.generator, device="cpu").numpy(), None)
        if type(sampler) is WeightedRandomSampler:
            arguments = sampler.weights, sampler.num_samples, sampler.replacement
            return Draw(torch.multinomial(*arguments, generator=sampler.generator).cpu().numpy(), None)
        # `islice` calls `iter` for each chunk, which would rewind a sampler that is its own iterator.
        packed, rows = bytearray(), itertools.chain(_listed(sampler))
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
        parts = parts_of(self.given)
        with contextlib.ExitStack() as scope:
            scope.enter_context(seeding.host_seeded(plan.derived_seed(seed, epoch, _DRAWING)))
            for number, generator in enumerate(sampler_parts.generators_of(parts)):
                scope.enter_context(seeding.reseeded(generator, plan.derived_seed(seed, epoch, _DRAWING, 1 + number)))
            scope.enter_context(sampler_parts.unsharded(parts))
            scope.callback(self.epoch_set_by_user)  # what we set is not the user's choice
            if tell_again or epoch != self._epoch:
                self._epoch = epoch
                for part in filter(has_set_epoch, reversed(parts)):
                    part.set_epoch(epoch)
            yield


def _is_one_permutation(sampler: Any) -> bool:
    return type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == length_of(sampler.data_source)


def _listed(rows: Any) -> Any:
    """An array gives its items slowly, and a tensor more so."""
    return rows.tolist() if isinstance(rows, torch.Tensor | np.ndarray) else rows


def _stated_length(sampler: Any) -> int | None:
    try:
        return length_of(sampler)
    except ValueError:  # as PyG's DynamicBatchSampler says that it has none
        return None
