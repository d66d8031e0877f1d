"""The examples as they run on several cards, where they ask for NCCL and get "cuda:gloo", which is as strict."""

import re

from tests.drycuda import processes

SCRIPT = """
import tests.drycuda.compute  # also in each spawned process
import torch.distributed as dist
from examples import {name}

def start(*args, real=dist.init_process_group, **kwargs):
    real(*args, **kwargs)
    print("backend", dist.get_backend_config(), flush=True)

dist.init_process_group = start
if __name__ == "__main__":
    {name}.main()
"""


def run(name, folder, *arguments, ranks=1):
    (script := folder / "script.py").write_text(SCRIPT.format(name=name))
    output = "".join(processes.run(script, *arguments, processes=ranks, compute=False))
    assert output.count("backend cuda:gloo") == 2
    return output


def test_the_demo_reaches_its_summary(tmp_path):
    (path := tmp_path / "data.csv").write_text("text,label\n" + "".join(f"word {n},l{n % 2}\n" for n in range(20)))
    output = run("text_classifier", tmp_path, "--csv", path, "--epochs", 1)
    assert sum(map(int, re.findall(r"rank \d saw (\d+)", output))) == 18


def test_the_plain_loop(tmp_path):
    output = run("plain_loop", tmp_path, ranks=2)
    assert sum(map(int, re.findall(r"saw (\d+) examples in epoch 1", output))) == 1001
