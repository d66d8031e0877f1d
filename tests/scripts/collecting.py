"""Run on two ranks by tests/loaders/test_collect.py."""

import pytest
import torch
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
with pytest.raises(bm.BatchMoveError, match="failed on rank 1" if rank == 0 else "given 1 output.*2 step"):
    bm.collect(list(loader)[: 2 - rank], loader, dst=0)

for dtype in (torch.uint16, torch.uint64, torch.float8_e4m3fn):
    loader = bm.DatasetLoader(range(5), 2, shuffle=True)
    result = bm.collect([batch.to(dtype) for batch in loader], loader)
    assert result.dtype == dtype and result.tolist() == [0, 1, 2, 3, 4]

for dst in (None, 1):  # these go in several pieces, and one rank has more of them
    loader = bm.DatasetLoader(range(3), 1)
    result = bm.collect([batch[:, None] + torch.arange(400_000) for batch in loader], loader, dst=dst)
    assert (dst, rank) == (1, 0) or torch.equal(result, torch.arange(3)[:, None] + torch.arange(400_000))


class GoesOn:
    start = 0

    def __iter__(self):
        self.start += 4
        return iter(range(self.start - 4, self.start))


torch.manual_seed(rank)  # so a look before the first pass draws under a seed that only rank 0 keeps
for look in (len, bm.DatasetLoader.rows):
    look(loader := bm.DatasetLoader(range(12), 1, sampler=GoesOn()))
    assert [bm.collect(list(loader), loader, return_rows=True)[1] for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]

dist.destroy_process_group()
print(f"rank {rank} is done")
