"""A context takes memory on its card, and a started driver spoils a fork. Both last, so each test is a process."""

from tests.drycuda import processes

PRELUDE = """
import os, torch, batchmove as bm
from tests import drycuda
batch = {"small": [torch.ones(4) for _ in range(64)], "large": torch.ones(1 << 18)}
"""


def run(source, directory):
    (script := directory / "script.py").write_text(PRELUDE + source)
    return processes.run(script, compute=False)[0]


def test_copying_to_one_card_takes_no_memory_on_another(tmp_path):
    source = """
for _ in range(4):
    bm.move(batch, "cuda:2")
list(bm.Prefetcher((batch for _ in range(5)), "cuda:2"))
bm.StaticBatch(batch, "cuda:2").load(batch)
print("contexts", bin(drycuda.stats()["contexts"]))
"""
    assert "contexts 0b100\n" in run(source, tmp_path)


def test_a_move_to_the_host_leaves_cuda_to_a_forked_child(tmp_path):
    source = """
bm.move(batch, "cpu"), bm.move(batch, "meta"), list(bm.Prefetcher([batch], "cpu")), bm.describe(batch)
if os.fork() == 0:
    try:
        print("the child has", torch.empty(1, device="cuda").device, flush=True)
    finally:
        os._exit(0)
os.wait()
"""
    assert "the child has cuda:0" in run(source, tmp_path)
