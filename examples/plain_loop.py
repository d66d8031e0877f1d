"""Distributed training with no Lightning: `torchrun --standalone --nproc-per-node 2 examples/plain_loop.py`."""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # if DDP imports it later, it holds the process group for ever
from torch import nn
from torchtext import data

import batchmove as bm


class Parity(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, 2)

    def forward(self, batch: data.Batch) -> torch.Tensor:
        return nn.functional.cross_entropy(self.embed(batch.digits).mean(0), batch.label)


def train(device: torch.device) -> None:
    digits, label = data.Field(tokenize=list), data.LabelField()
    fields = [("digits", digits), ("label", label)]
    dataset = data.Dataset([data.Example.fromlist([str(n), str(n % 2)], fields) for n in range(1001)], fields)
    digits.build_vocab(dataset)
    label.build_vocab(dataset)

    loader = bm.Prefetcher(bm.TorchtextLoader(data.Iterator(dataset, 32)), device)
    device_ids = [device] if device.type == "cuda" else None
    model = bm.DistributedDataParallel(Parity(len(digits.vocab)).to(device), device_ids=device_ids)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for epoch in range(2):
        loader.set_epoch(epoch)
        seen = 0
        for batch in loader:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            seen += batch.batch_size
        print(f"rank {dist.get_rank()} saw {seen} examples in epoch {epoch}\n", end="", flush=True)


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(device)
    # The group's threads stop here only if nothing else holds it, so the model must be gone by now.
    # A gloo thread that is still at work when Python exits aborts the process.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
