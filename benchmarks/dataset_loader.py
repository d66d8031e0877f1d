"""Time `DatasetLoader` beside torch's DataLoader, time its planning, and measure its padding."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import common
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import batchmove as bm


def seconds(batches: Iterable[Any], clock: Callable[[], float]) -> float:
    start = clock()
    for _ in batches:
        pass
    return clock() - start


def throughput(quick: bool) -> None:
    count = 256 if quick else 20_000
    datasets = {
        "integers": range(count),
        "128 floats and a label": TensorDataset(torch.rand(count, 128), torch.arange(count)),
    }
    rows = []
    for name, dataset in datasets.items():
        for batch_size, workers in [(4, 0), (64, 0), (64, 2)]:
            options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
            loaders = {"torch": DataLoader, "ours": bm.DatasetLoader}
            clock = time.perf_counter if workers else time.process_time
            made = {key: make(dataset, batch_size, **options) for key, make in loaders.items()}
            rounds = [{key: seconds(made[key], clock) for key in made} for _ in range(1 if quick else 15)]
            best = {key: min(times[key] for times in rounds) for key in made}
            speeds = (f"{count / best[key] / 1e3:.0f}" for key in loaders)
            rows.append([name, batch_size, workers, *speeds, common.verdict(best["torch"] / best["ours"], 0.95)])
    header = ["Samples", "Batch size", "Workers", "DataLoader", "DatasetLoader", "Ratio"]
    common.report("Shuffled epochs, thousands of samples a second (of CPU time, without workers)", header, rows)


def planning(quick: bool) -> None:
    count = 20_000 if quick else 10_000_000
    lengths = np.minimum(1 + np.random.default_rng(0).lognormal(4, 1, count).astype(int), 4096)
    cases = {
        "`batch_size=64`": {"batch_size": 64},
        "`batch_size=64, lengths`": {"batch_size": 64, "lengths": lengths},
        "`max_tokens=8192, lengths`": {"max_tokens": 8192, "lengths": lengths},
    }
    rows = []
    for name, options in cases.items():
        for world_size in (1, 64):
            marks = [time.process_time()]
            loader = bm.DatasetLoader(range(count), shuffle=True, rank=0, world_size=world_size, **options)
            for _ in range(2):
                next(iter(loader))
                marks.append(time.process_time())
            batches = [lengths[batch] for batch in loader.rows()]
            padding = 1 - sum(batch.sum() for batch in batches) / sum(len(batch) * batch.max() for batch in batches)
            rows.append([name, world_size, *(f"{taken:.1f}" for taken in np.diff(marks)), f"{padding:.1%}"])
    header = ["Options", "Ranks", "First epoch", "Later epochs", "Padding"]
    common.report(f"CPU seconds to the first batch of {count:,} shuffled rows, with log-normal lengths", header, rows)


def main() -> None:
    quick = common.parser(__doc__).parse_args().quick
    throughput(quick)
    planning(quick)


if __name__ == "__main__":
    main()
