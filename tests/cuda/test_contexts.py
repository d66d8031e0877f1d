"""Contexts, a started driver and pinned memory all last, so each test of them is a process."""

import pytest

from tests.drycuda import processes

PRELUDE = """
import os, traceback, torch, batchmove as bm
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
bm.move(batch, "cuda:2", non_blocking=False)
list(bm.Prefetcher((batch for _ in range(5)), "cuda:2"))
next(iter(bm.Prefetcher([batch] * 5, "cuda:2")))
static = bm.StaticBatch(batch, "cuda:2")
for _ in range(4):
    static.load(batch)
del static
print("contexts", bin(drycuda.stats()["contexts"]))
"""
    assert "contexts 0b100\n" in run(source, tmp_path)


def test_the_batch_arrives_when_no_more_can_be_pinned(tmp_path):
    source = """
import warnings
drycuda.limit_pinned_memory(0)
batch = {"small": [torch.full((4,), n) for n in range(64)], "large": torch.arange(1 << 18)}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = [bm.move(batch, "cuda") for _ in range(4)]
    results += [bm.StaticBatch(batch, "cuda").load(batch)]
    results += [bm.move(bm.pin(batch), "cuda")]
    for pack in (None, False):
        results += bm.Prefetcher([batch] * 4, "cuda", mover=bm.Mover(pack=pack))
    for workers in (0, 1):
        loader = bm.DatasetLoader(range(3), 1, collate_fn=lambda _: batch, pin_memory=True, num_workers=workers)
        results += [bm.move(each, "cuda") for each in loader]
for result in results:
    assert result["large"].is_cuda
    torch.testing.assert_close(bm.move(result, "cpu"), batch)
print(*(warning.message for warning in caught))
"""
    assert run(source, tmp_path).count("no more memory can be pinned") == 1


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


def test_a_prefetcher_for_each_epoch_reserves_no_more_memory(tmp_path):
    source = """
reserved = []
for _ in range(10):
    for _ in bm.Prefetcher([batch] * 3, "cuda"):
        pass
    reserved.append(torch.cuda.memory_reserved())
print("grew by", reserved[-1] - reserved[1])
"""
    assert "grew by 0\n" in run(source, tmp_path)


@pytest.mark.parametrize("source", ["[batch] * 9", "(bm.pin(batch) for _ in range(9))"])
def test_after_a_device_side_assert_the_users_traceback_is_printed(source, tmp_path):
    script = f"""
def the_faulty_line(tensor):
    drycuda.device_assert()
    tensor.cpu()

def train():
    for step, moved in enumerate(bm.Prefetcher({source}, "cuda")):
        if step == 4:
            the_faulty_line(moved["large"])

try:
    train()
except RuntimeError:
    traceback.print_exc()
    os._exit(0)
"""
    output = run(script, tmp_path)
    assert "in the_faulty_line" in output and "Exception ignored" not in output


def test_the_examples_capture_survives_a_thread_that_pins(tmp_path):
    source = """
from concurrent.futures import ThreadPoolExecutor
from examples.cuda_graph import captured
static = bm.StaticBatch(batch, "cuda")
fixed = static.load(batch)

def step():
    if torch.cuda.is_current_stream_capturing():
        ThreadPoolExecutor().submit(torch.ones(1 << 22).pin_memory).result()
    return fixed["large"].clone()

replay = captured(step)
static.load(batch)
print("replayed", len(replay()))
"""
    assert "replayed 262144" in run(source, tmp_path)


@pytest.mark.parametrize("stream", ["(batch for _ in range(9))", "iter([batch] * 9)"])
def test_a_script_may_end_while_batches_wait(stream, tmp_path):
    source = f"""
def make():
    yield from {stream}
for stream in (make(), {stream}):
    globals()[str(id(stream))] = stream
    next(iter(bm.Prefetcher(stream, "cuda")))
bm.Mover.kept = bm.Prefetcher(stream)  # a class is among the last things to go
print("done")
"""
    assert run(source, tmp_path) == "done\n"
