"""The route from a sample in a worker to a batch in the loop: `DatasetLoader` against a DataLoader and its peers.

    python benchmarks/route.py                            # on the host
    python -m tests.drycuda benchmarks/route.py --pinned  # with pin_memory=True, and on to the device

The loaders take turns, an epoch each, and a gain is the median over those turns. It needs Linux.
"""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import json
import multiprocessing
import os
import re
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import common
import torch
from route_workloads import WORKLOADS, Workload, noise
from torch.utils.data import DataLoader

import batchmove as bm

STOCK, OURS = "DataLoader", "DatasetLoader"
Make = Callable[[Workload, int], Iterable[Any]]


# The loaders, each for a workload and a number of workers


def like_torchs(cls: Any, work: Workload, workers: int, **options: Any) -> Any:
    options |= {"num_workers": workers, "persistent_workers": work.is_persistent}
    return cls(work, work.batch_size, collate_fn=work.collate, **options)


class Repeated:
    """Each epoch is what `start()` gives."""

    def __init__(self, start: Callable[[], Iterable[Any]]) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Any]:
        yield from self.start()


def with_spdl(work: Workload, workers: int) -> Iterable[Any]:
    """Threads in one subprocess, whose batches come through its pool of shared memory."""
    from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, run_pipeline_in_subprocess

    largest = max(sum(leaf.nbytes for leaf in leaves(work.batch(number))) for number in range(work.batches))
    builder = PipelineBuilder().add_source(range(work.batches))
    config = builder.pipe(work.batch, concurrency=workers, output_order="input").add_sink(workers).get_config()

    def start() -> Iterable[Any]:
        pool = SharedMemorySegmentPool(largest + (1 << 20), count=6)  # its queue of three, and those that we hold
        return run_pipeline_in_subprocess(config, num_threads=workers, arena=pool, mp_context="fork")

    return start() if work.is_persistent else Repeated(start)


def with_nodes(work: Workload, workers: int, method: str) -> Iterable[Any]:
    """It has no persistent workers."""
    from torchdata import nodes

    numbers = nodes.IterableWrapper(range(work.batches))
    return nodes.Loader(nodes.ParallelMapper(numbers, work.batch, workers, method=method))


def to_cuda(batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to("cuda", non_blocking=True)
    return {key: to_cuda(part) for key, part in batch.items()} if isinstance(batch, dict) else [*map(to_cuda, batch)]


def pinned_stock(work: Workload, workers: int) -> Iterable[Any]:
    return Repeated(functools.partial(map, to_cuda, like_torchs(DataLoader, work, workers, pin_memory=True)))


def pinned_ours(work: Workload, workers: int) -> Iterable[Any]:
    return bm.Prefetcher(like_torchs(bm.DatasetLoader, work, workers, pin_memory=True), "cuda")


ON_HOST: dict[str, Make] = {
    STOCK: functools.partial(like_torchs, DataLoader),
    OURS: functools.partial(like_torchs, bm.DatasetLoader),
    "SPDL": with_spdl,
    "torchdata, processes": functools.partial(with_nodes, method="process"),
    "torchdata, threads": functools.partial(with_nodes, method="thread"),
}
PINNED: dict[str, Make] = {STOCK: pinned_stock, OURS: pinned_ours}


# What a loop does with a batch


def leaves(batch: Any) -> list[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return [batch]
    return [leaf for part in (batch.values() if isinstance(batch, dict) else batch) for leaf in leaves(part)]


def read_pages(batch: Any) -> None:
    """Whoever uses a batch must fault its pages in. A loop that read nothing would hide that."""
    for leaf in leaves(batch):
        if leaf.nbytes >= 1 << 16 and leaf.is_cpu:
            step = 4096 // leaf.itemsize
            leaf.as_strided((leaf.numel() // step,), (step,)).numpy().max()


def check_values(name: str, loader: Iterable[Any], work: Workload) -> None:
    for number, batch in zip(range(work.batches), loader, strict=True):
        pairs = zip(leaves(batch), leaves(work.batch(number)), strict=True)
        if not all(got.dtype == wanted.dtype and torch.equal(got.cpu(), wanted) for got, wanted in pairs):
            raise SystemExit(f"{name} gave wrong values in batch {number} of: {work.title}")


def set_transfers(are_on: bool) -> None:
    """A card copies from pinned memory with no help from the CPU, so the stand-in's copies are not timed."""
    switch = getattr(ctypes.CDLL(None), "drycuda_set_dma", None)
    if switch is not None:
        switch(int(are_on))


# What it costs


def processes() -> list[int]:
    return [os.getpid(), *(child.pid for child in multiprocessing.active_children())]


def cpu_seconds() -> float:
    """Of the processes that run, from Linux's clock for each, and of the children that have ended."""
    running = sum(time.clock_gettime(~pid << 3 | 2) for pid in processes())
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return running + ended.ru_utime + ended.ru_stime


def page_faults() -> int:
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in processes()]
    return sum(int(found[7]) + int(found[8]) for found in fields)


def mebibytes() -> float:
    """Our processes' private memory, and the machine's shared memory: no process maps a batch that is in a queue."""

    def kibibytes(path: str, name: str) -> int:
        found = re.search(rf"^{name}: +(\d+)", Path(path).read_text(), re.MULTILINE)
        return int(found[1]) if found else 0

    private = 0
    for pid in processes():
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            private += kibibytes(f"/proc/{pid}/smaps_rollup", "Pss_Anon")
    return (private + kibibytes("/proc/meminfo", "Shmem")) / 1024


class Cost(NamedTuple):
    """For one batch."""

    wall: float
    cpu: float
    faults: float


def epoch(loader: Iterable[Any], batches: int) -> Cost:
    faults, cpu, wall = page_faults(), cpu_seconds(), time.perf_counter()
    for batch in loader:
        read_pages(batch)
    del batch
    wall = time.perf_counter() - wall
    time.sleep(0.02)  # the workers are still freeing the last batches
    return Cost(wall / batches, (cpu_seconds() - cpu) / batches, (page_faults() - faults) / batches)


def peak_memory(make: Callable[[], Iterable[Any]], pause: float) -> float:
    """What a new loader adds, under a loop that is slow enough for its queues to fill."""
    gc.collect()
    before, peak = mebibytes(), 0.0
    loader = make()
    for number, batch in enumerate(loader):
        read_pages(batch)
        if number < 12:
            time.sleep(pause)
            peak = max(peak, mebibytes() - before)
    del batch  # before its loader
    return peak


def race(makers: dict[str, Make], work: Workload, workers: int, turns: int) -> dict[str, list[Cost]]:
    loaders = {name: make(work, workers) for name, make in makers.items()}
    for name, loader in loaders.items():  # pools and allocators reach their size meanwhile
        check_values(name, loader, work)
    set_transfers(False)
    costs: dict[str, list[Cost]] = {name: [] for name in loaders}
    for turn in range(turns):
        for name in reversed(loaders) if turn % 2 else loaders:
            costs[name].append(epoch(loaders[name], work.batches))
    set_transfers(True)
    return costs


def measure(makers: dict[str, Make], work: Workload, workers: int, turns: int) -> dict[str, dict[str, float]]:
    costs, results = race(makers, work, workers, turns), {}
    for name, make in makers.items():
        wall, cpu, faults = map(statistics.median, zip(*costs[name], strict=True))
        gains = [stock.cpu / own.cpu for stock, own in zip(costs[STOCK], costs[name], strict=True)]
        results[name] = {
            "cpu_gain": statistics.median(gains),
            "cpu_ms": cpu * 1e3,
            "batches_a_second": 1 / wall,
            "page_faults": faults,
            "peak_mib": peak_memory(functools.partial(make, work, workers), pause=min(2 * wall, 0.3)),
        }
    return results


TABLES = {
    "cpu_gain": ("Batches for the same CPU time, against a DataLoader", "{:.1f}x"),
    "cpu_ms": ("CPU ms for a batch, over all processes", "{:,.1f}"),
    "batches_a_second": ("Batches a second", "{:,.0f}"),
    "page_faults": ("Page faults for a batch", "{:,.0f}"),
    "peak_mib": ("Peak memory in MiB", "{:,.0f}"),
}


def prepare() -> None:
    torch.set_num_threads(1)  # as torchrun does. Threads that spin would count as CPU time.
    for dtype in ("float32", "uint8", "int64"):
        noise(dtype)  # before the workers are forked


def main() -> None:
    from tqdm import tqdm  # gpu.py imports this file on machines that have only torch

    parser = common.parser(__doc__)
    parser.add_argument("--pinned", action="store_true", help="pin each batch and move it to CUDA")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a folder for route.json, which plot.py draws")
    args = parser.parse_args()
    prepare()
    makers, rows = PINNED if args.pinned else ON_HOST, []
    for name in tqdm(args.only, "route", disable=None):
        work = dataclasses.replace(WORKLOADS[name], batch_size=4, batches=2) if args.quick else WORKLOADS[name]
        results = measure(makers, work, args.workers, 1 if args.quick else args.turns)
        rows.append({"workload": work.title, "loaders": results})
    for key, (title, form) in TABLES.items():
        lines = [[row["workload"], *(form.format(each[key]) for each in row["loaders"].values())] for row in rows]
        common.report(title, ["Batch", *makers], lines)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "route.json").write_text(json.dumps({"workloads": rows}, indent=1))


if __name__ == "__main__":
    main()
