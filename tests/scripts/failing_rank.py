"""Run by test_distributed.py on two ranks. One's source fails while both prefetch and reduce their gradients."""

import datetime

import pytest
import torch
import torch.distributed as dist

import batchmove as bm
from tests import simdev

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
simdev.install()
rank, steps = dist.get_rank(), 0


def batches():
    for row in range(10):
        if (row, rank) == (5, 1):
            raise ValueError("row five is damaged")
        yield torch.ones(2)


with pytest.raises(ValueError if rank else bm.BatchMoveError, match="row five is damaged"):
    for _ in bm.Prefetcher(bm.IterableLoader(batches), "sim:0"):
        dist.all_reduce(torch.ones(1000))
        steps += 1
assert steps == 5
dist.destroy_process_group()
print(f"rank {rank} is done")
