"""`forked_ranks.py N SCRIPT ARGS` runs a script on N ranks, with the environment that torchrun would give them.

Importing torch and Lightning takes longer than most scripts do. torchrun does it once for itself and once for each
rank, and this does it once in all.
"""

import os
import runpy
import sys

import pytorch_lightning  # noqa: F401
import torch.multiprocessing

import batchmove.lightning  # noqa: F401


def as_rank(rank, ranks):
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    os.environ |= {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    ranks, sys.argv = int(sys.argv[1]), sys.argv[2:]
    torch.multiprocessing.start_processes(as_rank, (ranks,), ranks, start_method="fork")
