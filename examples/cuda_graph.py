"""A training step as a CUDA graph, fed by `StaticBatch`. With no card it runs eagerly."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import batchmove as bm


@dataclass
class Batch:
    features: dict[str, torch.Tensor]
    target: torch.Tensor
    name: str


def make_batch(number: int) -> Batch:
    features = {f"sensor{n}": torch.rand(32, 1) for n in range(16)}
    return Batch(features, sum(features.values()) / 16, f"batch {number}")


def captured(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """`step` as a graph. A replay reads its inputs from the addresses that they had during the capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # torch asks for a few steps on a side stream first
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    # In the default mode, a DataLoader's pinning thread would spoil the capture as soon as it allocated.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        loss = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return loss

    return replay


def main() -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = nn.Linear(16, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    example = make_batch(0)
    static = bm.StaticBatch(example, device)
    fixed = static.load(example)  # every later load fills these same tensors

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(torch.cat(list(fixed.features.values()), 1)), fixed.target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = captured(step) if device.type == "cuda" else step
    print("replaying a CUDA graph" if device.type == "cuda" else "no card, so running eagerly")
    for number in range(201):
        batch = static.load(make_batch(number))
        loss = run()
        if number % 100 == 0:
            print(f"{batch.name}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
