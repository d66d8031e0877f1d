"""Time the walk: `move` to the meta device beside other movers, and beside a bare loop of `.to`."""

import copy
import dataclasses
import functools
import tracemalloc
from collections.abc import Callable
from typing import Any

import common
import peers
import torch
from torch_geometric.data import Batch, HeteroData

import batchmove as bm

META = torch.device("meta")


def tensor() -> torch.Tensor:
    return torch.ones(8, 8)


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    y: torch.Tensor
    mask: torch.Tensor


def detection(images: int = 32) -> Any:
    targets = [{"boxes": tensor(), "labels": tensor(), "area": tensor(), "id": i, "scale": 0.5} for i in range(images)]
    return [tensor() for _ in range(images)], targets


def hetero() -> Any:
    graph = HeteroData()
    for node in ("user", "item", "tag"):
        graph[node].x = tensor()
    for edge in (("user", "buys", "item"), ("item", "has", "tag"), ("user", "follows", "user")):
        graph[edge].edge_index, graph[edge].edge_attr = torch.zeros(2, 8, dtype=torch.long), tensor()
    return Batch.from_data_list([graph] * 8)


CASES: dict[str, tuple[Callable[[], Any], float]] = {  # each with its target against Lightning
    "a pair of tensors": (lambda: (tensor(), tensor()), 1),
    "a dict of 8": (lambda: {f"key{i}": tensor() for i in range(8)}, 1),
    "detection, 32 images": (detection, 2.5),
    "16 dataclasses": (lambda: [Sample(tensor(), tensor(), tensor()) for _ in range(16)], 3),
    "2 tensors, 64 lists of 30 strings": (
        lambda: {"x": tensor(), "y": tensor(), "words": [[f"w{i}.{j}" for j in range(30)] for i in range(64)]},
        30,
    ),
    "PyG hetero batch": (hetero, 1),
}


def on_a_copy(move: peers.Move) -> peers.Move:
    """PyG's `.to` works in place, so a peer that calls it has to copy first."""
    return lambda batch, device: move(copy.copy(batch), device)


def compare(seconds: float) -> None:
    movers = {"batchmove": bm.move} | {name: move for name, move in peers.movers().items() if move}
    rows = []
    for case, (build, target) in CASES.items():
        batch = build()
        leaves = peers.tensors(batch)
        runners = {"floor": lambda leaves=leaves: [leaf.to(META) for leaf in leaves]}
        for name, move in movers.items():
            run = functools.partial(on_a_copy(move) if build is hetero and move is not bm.move else move, batch, META)
            if peers.is_right(run, batch, META):
                runners[name] = run
        times = common.race(runners, seconds)
        cells = [f"{times[name] * 1e6:.1f}" if name in times else "wrong" for name in [*movers, "floor"]]
        ours = times["batchmove"]
        rows.append([case, *cells, common.verdict(times["Lightning"] / ours, target), f"{ours / times['floor']:.2f}x"])
    common.report("move to meta, µs", ["Batch", *movers, "floor", "Against Lightning", "Of the floor"], rows)


def scale(seconds: float) -> None:
    batches = {images: detection(images) for images in (100, 1000, 10_000)}
    times = common.race({str(n): functools.partial(bm.move, batch, META) for n, batch in batches.items()}, seconds, 5)
    rows = []
    for images, batch in batches.items():
        tracemalloc.start()
        bm.move(batch, META)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append([f"{images:,}", f"{times[str(images)] * 1e6 / images:.1f}", f"{peak / images:,.0f}"])
    common.report(
        "A detection batch at ten and a hundred times the size", ["Images", "µs each", "Peak bytes each"], rows
    )


if __name__ == "__main__":
    budget = 0.01 if common.parser(__doc__).parse_args().quick else 0.6
    compare(budget)
    scale(budget)
