"""Under a tracer a move is `Tensor.to`, Dynamo stays out of the package, and the profiler names our work."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore

import batchmove as bm
from tests.accelerator.device import DEVICE, only_simulated
from tests.helpers import Frozen, Plain, t

COUNT = 40


def inputs(start):
    return tuple(t(3) + start + n for n in range(COUNT))


def sums(*tensors):
    return torch.stack(bm.move(tensors, DEVICE)).sum(1)


class Sums(torch.nn.Module):
    def forward(self, *tensors):
        return torch.stack(bm.move(Frozen(tensors), DEVICE).x).sum(1)


TRACERS = {
    "make_fx": lambda: make_fx(sums)(*inputs(1)),
    "make_fx, before dispatch": lambda: make_fx(sums, pre_dispatch=True)(*inputs(1)),
    "make_fx, fake": lambda: make_fx(sums, tracing_mode="fake")(*inputs(1)),
    "jit": lambda: torch.jit.trace(sums, inputs(1)),
    "export": lambda: torch.export.export(Sums(), inputs(1), strict=False).module(),
    "compile": lambda: torch.compile(Sums(), backend="eager"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_a_traced_move_reads_its_new_inputs(trace):
    for _ in range(3):
        sums(*inputs(0))
    traced = trace()
    for start in (100, 200):
        assert traced(*inputs(start)).tolist() == [3 * (start + n + 1) for n in range(COUNT)]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "error::torch.jit.TracerWarning")
def test_a_trace_through_a_plain_object_holds_for_any_size():
    class Doubles(torch.nn.Module):
        def forward(self, x):
            return bm.move(Plain(x=x), DEVICE).x * 2

    exported = torch.export.export(Doubles(), (t(8),), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=False)
    for traced in (exported.module(), torch.jit.trace(Doubles(), t(8))):
        assert traced(t(1 << 20)).shape == (1 << 20,)


def test_real_tensors_under_fake_mode_spoil_no_later_move():
    batch = inputs(1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert [bm.move(batch, DEVICE)[0].device for _ in range(3)] == [DEVICE] * 3
    assert sums(*batch)[0].item() == 6


def test_a_static_batch_says_that_it_cannot_be_traced():
    batch = inputs(1)
    static = bm.StaticBatch(batch, DEVICE)
    for use in (lambda: static.load(batch), lambda: bm.StaticBatch(batch, DEVICE)):
        with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(bm.BatchMoveError, match="cannot be traced"):
            use()


def test_dynamo_compiles_none_of_our_frames():
    graphs = []

    def step(batch):
        return bm.move(batch, DEVICE, dtype=torch.float64).x[0] * 2

    torch.compiler.reset()
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    assert [compiled(Frozen(inputs(start)))[0].item() for start in (1, 2, 3)] == [2, 4, 6]
    assert len(graphs) == 1 and ".to(" not in graphs[0].code


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_compiled_loop_over_a_prefetcher(device):
    def loop(batches):
        return [batch[0] for batch in batches]

    torch.compiler.reset()
    firsts = torch.compile(loop, backend="eager")(bm.Prefetcher([inputs(start) for start in range(4)], device))
    assert [tensor[0].item() for tensor in firsts] == [0, 1, 2, 3]


def test_the_profiler_shows_our_work_under_its_own_labels():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        bm.move(bm.pin(inputs(1)), DEVICE)
        list(bm.Prefetcher([inputs(1)], DEVICE))
    ours = {event.name.removeprefix("batchmove.") for event in profile.events() if "batchmove." in event.name}
    assert ours == {"pin", "move", "packed_copy", "prefetch", "hand_over"}


@only_simulated
def test_a_compiled_ddp_takes_a_host_batch():
    class Net(torch.nn.Linear):
        def forward(self, batch):
            return torch.stack(batch).sum(1) + 0 * self.bias

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        ddp = bm.DistributedDataParallel(Net(1, 1).to(DEVICE), device_ids=[0], init_sync=False)
        model = torch.compile(ddp, backend="eager")
        with torch.no_grad():
            assert [model(inputs(start))[0].item() for start in (1, 100, 200)] == [6, 303, 603]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"keep": ["kept"]}], ids=str)
def test_a_symbolic_trace_records_the_move(options):
    mover = bm.Mover(**options)
    traced = torch.fx.symbolic_trace(lambda x: mover({"a": [x], "kept": 1}, DEVICE)["a"][0])
    moved = traced(torch.ones(3))
    assert moved.device.type == torch.device(DEVICE).type and moved.tolist() == [1, 1, 1]
