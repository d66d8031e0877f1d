"""Time `DatasetLoader` beside torch's DataLoader, time its planning, and measure its padding."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import common
import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler, random_split

import batchmove as bm


def seconds(batches: Iterable[Any], clock: Callable[[], float]) -> float:
    start = clock()
    for _ in batches:
        pass
    return clock() - start


def throughput(quick: bool) -> None:
    count = 256 if quick else 8192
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
            rounds = [{key: seconds(made[key], clock) for key in made} for _ in range(1 if quick else 60)]
            speeds = (f"{count / min(times[key] for times in rounds) / 1e3:.0f}" for key in loaders)
            ratio = float(np.median([times["torch"] / times["ours"] for times in rounds]))
            rows.append([name, batch_size, workers, *speeds, common.verdict(ratio, 0.95)])
    header = ["Samples", "Batch size", "Workers", "DataLoader", "DatasetLoader", "Ratio"]
    common.report("Shuffled epochs, thousands of samples a second (of CPU time, without workers)", header, rows)


def samplers(quick: bool) -> None:
    """A sample costs nothing here, so that any cost of drawing and planning shows in full."""
    dataset = range(2_000 if quick else 10_000_000)
    weights = torch.rand(len(dataset), dtype=torch.float64)
    cases = {
        "`WeightedRandomSampler`": {"batch_size": 64, "sampler": WeightedRandomSampler(weights, len(dataset))},
        "`RandomSampler`": {"batch_size": 64, "sampler": RandomSampler(dataset)},
        "`BatchSampler` around that": {"batch_sampler": BatchSampler(RandomSampler(dataset), 64, drop_last=False)},
    }
    rows = []
    for name, options in cases.items():
        loaders = DataLoader(dataset, **options), bm.DatasetLoader(dataset, **options)
        rounds = [[seconds(loader, time.process_time) for loader in loaders] for _ in range(1 if quick else 2)]
        theirs, ours = np.min(rounds, axis=0)
        rows.append([name, f"{theirs:.1f}", f"{ours:.1f}", common.verdict(theirs / ours, 0.95)])
    header = ["Sampler", "DataLoader", "DatasetLoader", "Ratio"]
    common.report(f"CPU seconds for an epoch of {len(dataset):,} integers, in batches of 64", header, rows)


def tables(quick: bool) -> None:
    count, batch_size = (1024, 256) if quick else (2**16, 4096)
    features, labels = torch.rand(count, 13), torch.randint(2, [count])
    columns = {f"x{number}": column for number, column in enumerate(features.numpy().T)} | {"label": labels.numpy()}
    hugging_face = Dataset.from_dict(columns).shuffle(seed=0).with_format("torch")
    datasets = {
        "`TensorDataset`": (TensorDataset(features, labels), 15),
        "Its `Subset`, from `random_split`": (random_split(TensorDataset(features, labels), [0.75, 0.25])[0], 15),
        "NumPy array": (torch.column_stack([features, labels]).numpy(), 6),
        "Hugging Face, torch format": (hugging_face.select(range(2 * batch_size)), None),
    }
    rows = []
    for name, (dataset, target) in datasets.items():
        made = [make(dataset, batch_size, shuffle=True) for make in (DataLoader, bm.DatasetLoader)]
        rounds = [[seconds(loader, time.process_time) for loader in made] for _ in range(1 if quick else 9)]
        times = (f"{1e3 * taken / len(made[0]):.2f}" for taken in np.median(rounds, axis=0))
        ratio = float(np.median([theirs / ours for theirs, ours in rounds]))
        rows.append([name, *times, f"{ratio:.0f}x" if target is None else common.verdict(ratio, target)])
    title = f"Shuffled tables of 13 floats and a label, CPU milliseconds for a batch of {batch_size:,}"
    common.report(title, ["Table", "DataLoader", "DatasetLoader", "Ratio"], rows)


def padding(batches: list[Any]) -> float:
    return float(1 - sum(batch.sum() for batch in batches) / sum(len(batch) * batch.max() for batch in batches))


def padding_beside_a_sort(quick: bool) -> None:
    rng, rows = np.random.default_rng(0), []
    cases = {
        "500, uniform": rng.integers(1, 500, 500),
        "2,000, log-normal": 1 + rng.lognormal(3.5, 1, 2000).astype(int),
        "20,000, log-normal": 1 + rng.lognormal(3.5, 1, 20_000).astype(int),
        "20,000, Pareto": (10 * (1 + rng.pareto(1.5, 20_000))).astype(int),
    }
    for name, lengths in list(cases.items())[: 1 if quick else None]:
        shares = [padding(np.split(np.sort(lengths), range(32, len(lengths), 32)))]
        for world_size in (1, 2, 8, 64):
            options = {"lengths": lengths, "shuffle": True, "world_size": world_size}
            ranks = (bm.DatasetLoader(range(len(lengths)), 32, rank=rank, **options) for rank in range(world_size))
            shares.append(padding([lengths[batch] for loader in ranks for batch in loader.rows()]))
        rows.append([name, *(f"{share:.1%}" for share in shares)])
    header = ["Rows and their lengths", "A full sort", "1 rank", "2 ranks", "8 ranks", "64 ranks"]
    common.report("Padding in a shuffled epoch with `batch_size=32, lengths`", header, rows)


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
            share = padding([lengths[batch] for batch in loader.rows()])
            rows.append([name, world_size, *(f"{taken:.1f}" for taken in np.diff(marks)), f"{share:.1%}"])
    header = ["Options", "Ranks", "First epoch", "Later epochs", "Padding"]
    common.report(f"CPU seconds to the first batch of {count:,} shuffled rows, with log-normal lengths", header, rows)


def main() -> None:
    quick = common.parser(__doc__).parse_args().quick
    throughput(quick)
    samplers(quick)
    tables(quick)
    padding_beside_a_sort(quick)
    planning(quick)


if __name__ == "__main__":
    main()
