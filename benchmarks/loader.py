"""Time `TorchtextLoader` beside the `BucketIterator` that it wraps, and measure its memory."""

import csv
import time
import tracemalloc
from collections.abc import Iterable
from typing import Any

import common
import numpy as np
from torchtext import data

import batchmove as bm

BANKING77_ROWS = 10_003


def generated(count: int) -> list[list[str]]:
    """Texts of 12 words on average, as in BANKING77, with Zipf's frequencies."""
    rng = np.random.default_rng(0)
    texts = (rng.zipf(1.3, 1 + int(length)) % 20_000 for length in rng.lognormal(2.3, 0.5, count))
    return [[" ".join(f"w{word}" for word in text), f"label{rng.integers(77)}"] for text in texts]


def dataset_of(rows: list[list[str]]) -> Any:
    fields = [("text", data.Field(include_lengths=True, lower=True)), ("label", data.LabelField())]
    dataset = data.Dataset([data.Example.fromlist(row, fields) for row in rows], fields)
    for _, field in fields:
        field.build_vocab(dataset)
    return dataset


def drain(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def measure(name: str, dataset: Any, batch_size: int, rounds: int) -> list[str]:
    def iterator() -> Any:
        return data.BucketIterator(dataset, batch_size, sort_key=lambda e: len(e.text), sort_within_batch=True)

    raw = first = later = float("inf")
    for _ in range(rounds):
        marks = [time.process_time()]
        drain(iterator())
        marks.append(time.process_time())
        drain(loader := bm.TorchtextLoader(iterator()))
        marks.append(time.process_time())
        drain(loader)
        marks.append(time.process_time())
        raw, first, later = np.minimum([raw, first, later], np.diff(marks))

    tracemalloc.start()
    drain(bm.TorchtextLoader(iterator()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    tokens = sum(len(example.text) for example in dataset)
    return [
        f"{name}, {len(dataset):,} examples",
        str(batch_size),
        *(f"{seconds * 1e3:.0f}" for seconds in (raw, first, later)),
        common.verdict(raw / first, 1),
        common.verdict(raw / later, 8),
        f"16 a token + {(peak - 16 * tokens) / len(dataset):.0f} an example",
    ]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--csv", help="BANKING77's train.csv, or any file of text and label with a header")
    args = parser.parse_args()
    datasets = {"generated": dataset_of(generated(500 if args.quick else 10 * BANKING77_ROWS))}
    if args.csv:
        with open(args.csv, newline="", encoding="utf-8-sig") as file:
            datasets = {"the CSV file": dataset_of([row for row in csv.reader(file) if row][1:])} | datasets
    rounds = 1 if args.quick else 7
    rows = [measure(name, dataset, size, rounds) for name, dataset in datasets.items() for size in (32, 64)]
    header = ["Data", "Batch size", "BucketIterator", "First epoch", "Later epochs", "First", "Later", "Peak bytes"]
    common.report("An epoch, ms of CPU time", header, rows)


if __name__ == "__main__":
    main()
