"""Two ranks that never call `set_device`, in a group that can talk only on the GPU, as one with NCCL does."""

import os
import sys

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import batchmove as bm

rank, sign = int(os.environ["RANK"]), sys.argv[1]
own = rank if sign == "none" else 3 - rank
dist.init_process_group("cuda:gloo")
if sign == "bound":
    dist.group.WORLD.bound_device_id = torch.device("cuda", own)
elif sign == "model":
    model = torch.ones(1, device=own)


class Devices(TorchFunctionMode):
    seen = frozenset()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cuda:
            self.seen |= {result.device.index}
        return result


with Devices() as devices:
    assert list(bm.IterableLoader(lambda: iter(range(3)), shard=False)) == [0, 1, 2]
    loader = bm.DatasetLoader(range(5), 2)
    assert bm.collect(list(loader), loader).tolist() == [0, 1, 2, 3, 4]
assert devices.seen == {own}, devices.seen
loader = bm.DatasetLoader(range(16), 4)
result = bm.collect([torch.ones(len(rows), 1 << 20) for rows in loader], loader)
assert torch.cuda.max_memory_allocated(own) < result.nbytes / 4
dist.destroy_process_group()
print("done")
