"""Go on with a `DistributedSampler`'s epoch on another world size.

A source that shards itself cannot in general do that. But this sampler gives each rank every `world_size`th row of one
order, which is the same on any number of ranks. So the rows that were used are a prefix, and the rest can be dealt out.
"""

import math
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from batchmove._epochs import plan
from batchmove._epochs.positions import Cursor
from batchmove._loaders import sources

_LOADING = (
    *("num_workers", "collate_fn", "pin_memory", "timeout"),
    *("worker_init_fn", "multiprocessing_context", "prefetch_factor"),
)


def settings_of(source: Any) -> list[Any] | None:
    """What decides the rows of each step, if the source is a DataLoader with this sampler."""
    is_plain = sources.has_seeded_order(source) and isinstance(source.batch_sampler, BatchSampler)
    if not is_plain or not isinstance(sampler := source.batch_sampler.sampler, DistributedSampler):
        return None
    return [len(source.dataset), int(source.batch_sampler.batch_size), bool(sampler.shuffle), int(sampler.seed)]


def rest_of_epoch(source: Any, cursor: Cursor, rank: int) -> tuple[DataLoader[Any], int]:
    """A DataLoader for this rank's share of what the earlier stretches left, and how many steps are not fillers."""
    batching, sampler = source.batch_sampler, source.batch_sampler.sampler
    whole: DistributedSampler[int] = DistributedSampler(source.dataset, 1, 0, sampler.shuffle, sampler.seed)
    whole.set_epoch(cursor.epoch)
    (size, steps), *later = cursor.earlier
    rows = np.array(list(whole), np.int64)[size * steps * batching.batch_size :]
    batches = plan.make_batches(rows, batching.batch_size, None, None)
    for size, done in [*later, (cursor.world_size, 0)]:
        if batching.drop_last:
            batches = batches[: sum(map(len, batches)) // (batching.batch_size * size) * size]
        deal = plan.deal(batches, size, math.ceil(len(batches) / size))
        batches = deal.rest(done)
    share = [rows.tolist() for rows in deal.share(rank)]
    loader = DataLoader(source.dataset, batch_sampler=share, **{name: getattr(source, name) for name in _LOADING})
    return loader, len(batches[rank::size])
