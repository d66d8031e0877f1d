"""Run by tests/stored/test_d80be9e.py on two ranks. It checks for itself."""

import torch
import torch.distributed as dist

from tests.helpers import ROOT
from tests.stored import objects, on_two_ranks

STORED = ROOT / "tests/fixtures/d80be9e"
dist.init_process_group("gloo")
rank = dist.get_rank()
saved = torch.load(STORED / f"rank{rank}.pt", weights_only=True)

for name in on_two_ranks.CHECKPOINTS:
    trainer, model = objects.trainer(strategy="ddp", devices=2), objects.Model()
    trainer.fit(model, on_two_ranks.ON_TWO_RANKS[name](rank), ckpt_path=STORED / f"{name.replace(' ', '-')}.ckpt")
    old = saved[name]["fit"][on_two_ranks.CHECKPOINT_STEP :]
    if name == "dataset":
        assert model.seen == old
    elif name == "a file each":  # the last epoch now has the two batches that rank 1 dropped
        assert model.seen == old + [[[0], [1]], [[13], [14]]][rank]
    else:  # each epoch now has a seventh step
        assert model.seen[:4] + model.seen[5:11] == old and len(model.seen) == 12
del trainer, model
dist.destroy_process_group()
print(f"rank {rank} is done")
