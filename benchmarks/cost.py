"""A model of what moving a batch to CUDA costs the host: `python -m tests.drycuda benchmarks/cost.py`.

It runs torch's CUDA backend with no card. The cost is the host time that is measured, plus an assumed price for each
copy or kernel launch. The price is stated for a machine on which Lightning takes `NOMINAL` for a small tensor, and is
scaled to this one, since the driver would run on the same CPU. It is not a measurement of a GPU.
"""

import json
import math
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import peers
import plot
import torch

import batchmove as bm
from tests import drycuda

DEVICE = torch.device("cuda", 0)
NOMINAL = 3.1  # microseconds
PRICE = 3  # microseconds for a copy or a launch, as with a fast driver. A slower one favours packing.
Make = Callable[[], Any]
rng = random.Random(0)


def ids(*shape: int) -> torch.Tensor:
    return torch.randint(1000, shape)


def small(count: int, new_shapes: bool = False) -> dict[str, torch.Tensor]:
    rows = [rng.randint(1, 32) if new_shapes else 16 for _ in range(count)]
    return {f"key{n}": torch.rand(rows[n], 16) if n % 2 else ids(rows[n], 8) for n in range(count)}


def text() -> dict[str, torch.Tensor]:
    length = rng.randint(64, 128)
    return {"tokens": ids(64, length), "mask": ids(64, length), "lengths": ids(64), "labels": ids(64)}


def graph() -> dict[str, torch.Tensor]:
    n = rng.randint(2000, 3000)
    return {"x": torch.rand(n, 9), "edges": ids(2, 2 * n), "batch": ids(n), "ptr": ids(129), "y": torch.rand(128)}


def ranks(count: int) -> dict[str, torch.Tensor]:
    return {f"key{n}": torch.rand([rng.randint(1, 8) for _ in range(1 + n % 3)]) for n in range(count)}


STATIC = "64, through StaticBatch"
CASES: dict[str, Make] = {
    "1 tensor": lambda: small(1),
    "Text, 4 tensors": text,
    "A graph, 5 tensors": graph,
    **{f"{n}, new shapes": lambda n=n: small(n, True) for n in (8, 16, 32)},
    "64 of mixed rank, new shapes": lambda: ranks(64),
    "64, new shapes": lambda: small(64, True),
    "64, same shapes": lambda: small(64),
    "512, same shapes": lambda: small(512),
    STATIC: lambda: small(64),
}


def through_static(example: Any) -> peers.Move:
    static = bm.StaticBatch(example, DEVICE)
    return lambda batch, device: static.load(batch)


def observe(move: peers.Move, batches: list[Any]) -> tuple[float, float]:
    """Host microseconds and driver calls, for one batch."""
    with drycuda.counting() as calls:
        start = time.thread_time()
        for batch in batches:
            move(batch, DEVICE)
        seconds = time.thread_time() - start
    return seconds * 1e6 / len(batches), (calls["h2d"] + calls["d2d"] + calls["kernels"]) / len(batches)


def costs(movers: dict[str, peers.Move], make: Make, rounds: int) -> dict[str, float]:
    """Each mover's cost in nominal microseconds: the best of the rounds, in which they take turns."""
    sample = make()
    right = {n: move for n, move in movers.items() if peers.is_right(lambda m=move: m(sample, DEVICE), sample, DEVICE)}
    seen: dict[str, list[tuple[float, float]]] = {name: [] for name in right}
    yardstick, slowness = [small(64)] * 4, float("inf")
    for _ in range(rounds):
        batches = [make() for _ in range(8)]
        for name, move in right.items():
            seen[name].append(observe(move, batches))
        slowness = min(slowness, observe(movers["Lightning"], yardstick)[0] / 64 / NOMINAL)
    return {name: min(host / slowness + PRICE * calls for host, calls in found) for name, found in seen.items()}


def table(movers: dict[str, peers.Move], rounds: int) -> None:
    rows, compared = [], [name for name in ("Lightning", "accelerate") if name in movers]
    for case, make in CASES.items():
        ours = {"batchmove": through_static(make())} if case == STATIC else {}
        found = costs(movers | ours, make, rounds)
        cells = [f"{found[name]:,.0f}" if name in found else "wrong" for name in movers]
        rows.append([case, *cells, *(f"{found[name] / found['batchmove']:.2f}x" for name in compared)])
    header = ["Batch", *movers, *(f"Against {name}" for name in compared)]
    common.report(f"A model of the host's cost, µs, at {PRICE} µs a call", header, rows)


def sweep(movers: dict[str, peers.Move], rounds: int, counts: list[int]) -> dict[str, Any]:
    """Each mover's speed against Lightning at each number of tensors, for the plot."""
    ratios: dict[str, list[float]] = {}
    for count in counts:
        static = {"StaticBatch": through_static(small(count))}
        found = costs(movers | static, lambda count=count: small(count), rounds)
        for name in movers | static:  # one that gave a wrong result leaves a gap in its line
            ratios.setdefault(name, []).append(found["Lightning"] / found.get(name, math.nan))
    return {"price": PRICE, "counts": counts, "against_lightning": ratios}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), help="the folder for the plot and its JSON"
    )
    args = parser.parse_args()
    if not drycuda.is_loaded():
        sys.exit("This needs the stand-in for the CUDA runtime: run `make bench-cost`.")
    movers = {"batchmove": bm.Mover()} | {name: move for name, move in peers.copiers().items() if move}
    rounds, counts = (3, [1, 64]) if args.quick else (30, [2**n for n in range(10)])
    table(movers, rounds)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "cost.json").write_text(json.dumps(sweep(movers, rounds // 2, counts), indent=2))
    print(f"The plot is {plot.draw(args.out / 'cost.json')}.")


if __name__ == "__main__":
    main()
