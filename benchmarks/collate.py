"""Batches a second out of DataLoader workers, with `PackedCollate` and without."""

import time
from typing import Any

import common
import torch
from torch.utils.data import DataLoader, Dataset

import batchmove as bm


class Repeated(Dataset):
    def __init__(self, sample: Any, length: int) -> None:
        self.sample, self.length = sample, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.sample


def features(count: int, nbytes: int, batch_size: int = 4) -> tuple[Any, int]:
    return {f"key{i}": torch.ones(nbytes // 4 // batch_size) for i in range(count)}, batch_size


CASES = {  # a sample and the batch size; the batches in a round; the target
    "64 tensors of 1 KB": (features(64, 1 << 10), 100, 10),
    "8 tensors of 1 KB": (features(8, 1 << 10), 400, 3),
    "64 tensors of 64 KB": (features(64, 64 << 10), 50, None),
    "64 x 3 x 224 x 224 images, with labels": (((torch.ones(3, 224, 224), 1), 64), 30, 0.9),
}


def rate(loader: DataLoader) -> float:
    start = time.perf_counter()
    return sum(1 for _ in loader) / (time.perf_counter() - start)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    rows = []
    for case, ((sample, batch_size), batches, target) in CASES.items():
        dataset = Repeated(sample, batch_size * (2 if args.quick else batches))
        loaders = [
            DataLoader(dataset, batch_size, num_workers=args.workers, persistent_workers=True, collate_fn=collate)
            for collate in (None, bm.PackedCollate())
        ]
        rounds = [[rate(loader) for loader in loaders] for _ in range(1 if args.quick else 6)]
        stock, ours = map(max, zip(*rounds, strict=True))
        ratio = common.verdict(ours / stock, target) if target else f"{ours / stock:.2f}x"
        rows.append([case, f"{stock:,.0f}", f"{ours:,.0f}", ratio])
    common.report(f"Batches a second, {args.workers} workers", ["Batch", "Stock", "PackedCollate", "Ratio"], rows)


if __name__ == "__main__":
    main()
