"""Run on two ranks by tests/loaders/test_collect.py."""

import pytest
import torch.distributed as dist

import batchmove as bm

dist.init_process_group("gloo")
rank = dist.get_rank()

for size in (1, 3):  # so rank 1's last step only repeats a row
    loader = bm.DatasetLoader(range(size), 1)
    outputs = [{"row": batch, "name": [f"row {int(batch)}"]} for batch in loader]
    for given in (outputs, outputs[: len(outputs) - rank]):
        result = bm.collect(given, loader)
        assert result["row"].tolist() == list(range(size)) and result["name"] == [f"row {n}" for n in range(size)]

loader = bm.DatasetLoader(range(4), 1)
with pytest.raises(bm.BatchMoveError, match=r"given 1 output.*2 step\(s\) on rank 1"):
    bm.collect(list(loader)[: 2 - rank], loader, dst=0)

dist.destroy_process_group()
print(f"rank {rank} is done")
