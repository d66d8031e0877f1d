"""Prefetching: the device should not stand idle while a batch is copied to it.

A copy on the caller's stream waits for the step before it, and the next step waits for the copy. So the next batches
are drawn early and copied on a side stream, and the loop must not be able to tell, except by the clock.

- `prefetcher.py` decides when to draw, and keeps the loader's state and errors in step with what was handed over.
- `copy_queue.py` moves a batch that was drawn, and holds it until its turn.
"""

from batchmove._loaders.prefetch.prefetcher import (
    Prefetcher,
    ResumablePrefetcher,
    batches_ahead,
    data_ranks_from,
    innermost,
    is_resumable,
    is_unsharded,
    settings_of,
    stop,
)

__all__ = [
    "Prefetcher",
    "ResumablePrefetcher",
    "batches_ahead",
    "data_ranks_from",
    "innermost",
    "is_resumable",
    "is_unsharded",
    "settings_of",
    "stop",
]
