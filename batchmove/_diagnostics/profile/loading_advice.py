"""Say what would shorten the loop's wait for its batches.

More workers are the usual answer, and often the wrong one. A table is quicker with none. A large batch that is cheap to
make costs more on its way out of a worker than it saves. And a short epoch may spend most of its time starting them.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from batchmove._core.integration import library_of
from batchmove._diagnostics.profile.measure import Measurement, duration
from batchmove._diagnostics.profile.waste import dense_on_host
from batchmove._loaders.dataset import tables
from batchmove._loaders.dataset.default_collate import is_default
from batchmove._loaders.dataset.loader import DatasetLoader, is_packing
from batchmove._workers.batch_memory import SMALL
from batchmove._workers.collate import PackedCollate

_WORTH_A_WORKER = 2e-3
"""Seconds to load a batch, below which sending it from a worker would cost about as much."""
_FOR_EACH_TENSOR, _FOR_EACH_BYTE = 3e-4, 1e-9
"""About the seconds of CPU time that torch's route out of a worker costs, and ours does not."""


def loading_advice(measured: Measurement) -> Iterator[str]:
    saw_only_start_up = measured.workers and len(measured.timings) == 1
    hoped_for = measured.seconds["load"] / 2  # no setting removes the whole wait
    is_slow = not saw_only_start_up and measured.is_worth(hoped_for)
    table_seconds = _time_as_table(measured) if is_slow else None
    if table_seconds is not None:
        yield from _taking_whole_batches(measured, table_seconds)
        return
    yield from _too_few_batches(measured)
    yield from _keeping_workers(measured)
    if is_slow:
        yield from _workers(measured)


def _waits(measured: Measurement) -> str:
    return f"The loop waits {duration(measured.seconds['load'])} for each batch"


def _too_few_batches(measured: Measurement) -> Iterator[str]:
    if not measured.workers or measured.steady:
        return
    # The wait for the first batch was at least the time in which a worker makes one.
    longest_wait = measured.timings[0].load / measured.workers - measured.seconds["move"] - measured.seconds["step"]
    has_more = measured.epoch_length is None or measured.epoch_length > len(measured.timings)
    if has_more and measured.is_worth(longest_wait):
        yield (
            "These batches are too few to judge loading, since the workers have a head start of "
            f"{measured.head_start}. Profile more: batches={measured.head_start + 2 * measured.workers}."
        )


def _keeping_workers(measured: Measurement) -> Iterator[str]:
    saved = measured.saved_by_persistent_workers(measured.second_wait or 0)
    if saved:
        yield (
            f"Each epoch of {measured.epoch_length} batches waits about {duration(saved)} for its workers to start. "
            "Keep them: persistent_workers=True. They then keep their own copy of the dataset."
        )


def _time_as_table(measured: Measurement) -> float | None:
    """The seconds in which a DatasetLoader takes a batch out of the dataset at once. `None` if it does not."""
    loader = measured.loader
    if not isinstance(loader, DataLoader | DatasetLoader) or not loader.batch_size:
        return None
    dataset: Any = loader.dataset
    if not is_default(loader.collate_fn) or not tables.is_table(dataset):
        return None
    times = []
    for seed in range(3):
        rows = np.random.default_rng(seed).integers(len(dataset), size=loader.batch_size).tolist()
        start = measured.clock.now()
        if tables.whole_batch(dataset, rows) is None:
            return None
        times.append(measured.clock.now() - start)
    return min(times)


def _taking_whole_batches(measured: Measurement, seconds: float) -> Iterator[str]:
    is_ours = isinstance(measured.loader, DatasetLoader)
    does_so_already = is_ours and not measured.workers
    if not does_so_already and measured.is_worth(measured.seconds["load"] - 2 * seconds):
        cure = "Use num_workers=0" if is_ours else "Use batchmove.DatasetLoader, with no workers, which does that"
        yield f"{_waits(measured)}. Taking one out of this table at once took {duration(seconds)} in a trial. {cure}."


def _workers(measured: Measurement) -> Iterator[str]:
    loader, waits = measured.loader, _waits(measured)
    workers, cores = getattr(loader, "num_workers", None), _cores_of_this_rank()
    if measured.workers and _would_packing_help(measured):
        yield f"{waits}, and sending it out of the worker is much of that. {_how_to_pack(loader)}."
    elif measured.seconds["load"] < _WORTH_A_WORKER:
        return
    elif not isinstance(workers, int):
        yield f"{waits}. Make the batches faster, or in the worker processes of a DataLoader."
    elif workers < cores and (cores > 1 or measured.device.type != "cpu"):
        settings = f"num_workers={min(cores, max(4, 2 * workers))}" + ("" if workers else ", persistent_workers=True")
        packing = f" {_how_to_pack(loader)}." if _would_packing_help(measured) else ""
        is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        caveat = " An IterableDataset must then share out its samples among them." if is_stream else ""
        yield f"{waits}. Load in more processes: {settings}.{packing}{caveat}"
    else:
        yield f"{waits}, and no core is left for another worker. Do less work for each sample."


def _cores_of_this_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")  # torchrun sets it
    return cores // max(1, int(ranks_here) if ranks_here.isdigit() else 1)


def _would_packing_help(measured: Measurement) -> bool:
    """Whether torch's route out of a worker can account for a fifth of the wait."""
    if _is_packed(measured.loader):
        return False
    sizes = [place.obj.nbytes for place in dense_on_host(measured.moved_parts(measured.last_two[-1]))]
    if sys.platform != "linux":  # only small tensors gain there
        sizes = [nbytes for nbytes in sizes if nbytes <= SMALL]
    in_transit = (len(sizes) * _FOR_EACH_TENSOR + sum(sizes) * _FOR_EACH_BYTE) / max(1, measured.workers)
    if measured.workers and len(sizes) > 1:
        in_transit = max(in_transit, 2 * measured.receiving)  # the worker spends about as long as the loop
    return in_transit >= measured.seconds["load"] / 5


def _is_packed(loader: Any) -> bool:
    is_packed_by_default = isinstance(loader, DatasetLoader) and is_packing(loader)
    return is_packed_by_default or isinstance(getattr(loader, "collate_fn", None), PackedCollate)


def _how_to_pack(loader: Any) -> str:
    if isinstance(loader, DatasetLoader):
        return "Leave out pack=False"
    if library_of(type(loader)) == "torch_geometric":
        return "PyG's loaders ignore collate_fn, so give torch's DataLoader batchmove.PackedCollate(loader.collate_fn)"
    return "Pass collate_fn=batchmove.PackedCollate(your_collate_fn), or use batchmove.DatasetLoader"
