"""One rank that runs the recipes of docs/frameworks.md: `recipes.py DIRECTORY`. It writes what it saw to rankN.json."""

import dataclasses
import json
import os
import re
import sys
import types
import warnings
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch.distributed import fsdp

import batchmove as bm
from tests.helpers import ROOT

RANKS = 2


def sections():
    """The code under each heading of the page. The first is what all the recipes share."""
    parts = re.split(r"^## (.*)\n", (ROOT / "docs/frameworks.md").read_text(), flags=re.MULTILINE)
    for title, text in zip(["", *parts[1::2]], parts[::2], strict=True):
        if code := re.findall(r"^```py(?:thon)?\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
            yield title, "\n".join(code)


def run(shared, recipe):
    names, steps = {"__name__": __name__}, []
    exec(shared, names)
    forward = names["Model"].forward

    def noting(model, batch):
        loss = forward(model, batch)
        step = {"tokens": str(batch.tokens.device), "lengths": str(batch.lengths.device), "loss": loss.item()}
        steps.append(step | {"samples": len(batch.lengths), "training": model.training})
        return loss

    names["Model"].forward = noting
    torch.manual_seed(0)
    exec(recipe, names)
    weight = next(names["model"].parameters()).detach()
    return {"steps": steps, "weight": (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).tolist()}


@dataclasses.dataclass
class Record:
    x: torch.Tensor


class Reader(torch.nn.Linear):
    def forward(self, batch):
        x = batch["x"] if isinstance(batch, dict) else batch.x
        return f"{x.device.type} {x.dtype}"


def what_wrappers_do(device):
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    wrappers = {
        "DDP": lambda model: torch.nn.parallel.DistributedDataParallel(model.to(device), [device]),
        "FSDP2": lambda model: fsdp.fully_shard(model, mp_policy=policy),
        "Fabric": Fabric(devices=[device.index], precision="bf16-mixed").setup_module,
    }
    with torch.no_grad():
        kinds = (dict, Record, types.SimpleNamespace)
        return {name: [wrap(Reader(1, 1))(kind(x=torch.ones(1))) for kind in kinds] for name, wrap in wrappers.items()}


if __name__ == "__main__":
    warnings.simplefilter("error", bm.BatchMoveWarning)
    os.chdir(sys.argv[1])
    torch.cuda.device_count = lambda: RANKS  # a machine with one card for each rank
    torch.distributed.init_process_group("gloo")  # before any framework asks for NCCL, which drycuda lacks
    rank = torch.distributed.get_rank()
    (_, shared), *recipes = sections()
    report = {title: run(shared, recipe) for title, recipe in recipes}
    report["wrappers"] = what_wrappers_do(torch.device("cuda", rank))
    Path(f"rank{rank}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
