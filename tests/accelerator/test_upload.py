import io
import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.data import DataLoader, default_collate

import batchmove as bm
from batchmove._move import upload
from batchmove._workers.parcel import packed
from tests import simdev
from tests.accelerator.device import DEVICE, DEVICES, costs, only_simulated, several_devices
from tests.helpers import DTYPES, Frozen, Plain, assert_same, t, tensors


def many(count=64):
    return {f"key{i}": (t(4, 4) + i).to(DTYPES[i % len(DTYPES)]) for i in range(count)}


def test_many_small_tensors_take_one_copy_and_no_sync():
    batch = many()
    with costs(h2d=1, h2d_pageable=0, host_syncs=0):
        moved = bm.move(batch, DEVICE)
    assert_same(moved, batch)


@pytest.mark.parametrize(
    ("batch", "options", "copies"),
    [
        (lambda: many(3), {}, {"h2d": 3, "pinned_blocks": 0}),
        (lambda: many(8), {}, {"h2d": 8, "pinned_blocks": 0}),
        (lambda: [t(50_000) for _ in range(48)], {}, {"h2d": 48}),
        (lambda: [t(3) for _ in range(48)], {}, {"h2d": 1}),
        (lambda: many(3), {"pack": True}, {"h2d": 1, "h2d_pageable": 0}),
        (lambda: many(8), {"pack": False}, {"h2d": 8}),
        (lambda: [many(), t(100_000)], {}, {"h2d": 2, "h2d_pageable": 1}),
        (lambda: [many(), t(2).requires_grad_(), t(0)], {}, {"h2d": 2}),
        (lambda: bm.pin([t(100_000), many(8)]), {}, {"h2d": 9, "h2d_pageable": 0}),
        (lambda: bm.pin(many()), {}, {"h2d": 1}),
    ],
)
def test_the_route_of_each_tensor(batch, options, copies):
    batch = batch()
    with costs(host_syncs=0, **copies):
        moved = bm.move(batch, DEVICE, **options)
    assert_same(moved, batch)


def test_the_source_is_free_as_soon_as_move_returns():
    batch = many()
    moved = bm.move(batch, DEVICE)
    for tensor in batch.values():
        tensor.zero_()
    bm.move(batch, DEVICE)
    assert_same(moved, many())


def test_a_blocking_move_is_complete_for_every_stream():
    moved = bm.move(many(), DEVICE, non_blocking=False)
    with torch.Stream(DEVICE):
        assert_same(moved, many())


def test_a_move_to_the_host_is_complete_on_return():
    back = bm.move(bm.move(many(), DEVICE), "cpu")
    assert all(torch.equal(back[key], value) for key, value in many().items())


def test_results_are_independent_tensors():
    a, b, c, d = bm.move([t(4) for _ in range(4)], DEVICE, pack=True)
    weight = torch.ones(4, device=DEVICE, requires_grad=True)
    loss = (a * weight).sum()
    b.add_(1)
    loss.backward()
    torch.compile(lambda x, y: x.add_(y), backend="aot_eager")(c, d)
    a.record_stream(torch.Stream(DEVICE))
    torch.save([a, bm.move(many(), DEVICE)], file := io.BytesIO())
    assert_same([weight.grad, b, c], [t(4), t(4) + 1, t(4) * 2])
    assert_same(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), [t(4), many()])


def test_gradients_flow_back_to_the_host():
    weight = t(3).requires_grad_()
    bm.move([weight, many()], DEVICE, pack=True)[0].sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


def test_users_code_sees_filled_tensors_and_there_is_still_one_copy(registry):
    class Summing(bm.Handler):
        def flatten(self, obj):
            return {"x": obj.x + 0}

        def rebuild(self, obj, children):
            return Plain(x=children["x"], doubled=children["x"] * 2)

    registry.register(Plain, Summing())
    with costs(h2d=1):
        moved = bm.move([Plain(x=t(3) + i) for i in range(48)], DEVICE, registry=registry)
    assert_same([part.doubled for part in moved], [(t(3) + i) * 2 for i in range(48)])


@only_simulated
def test_staging_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(upload, "CHUNK", 1 << 20)
    monkeypatch.setattr("batchmove._move.pinned.AHEAD", 4 << 20)
    batch = [t(50_000) + i for i in range(200)]  # 40 MB
    moved = bm.move(batch, DEVICE, pack=True)
    assert simdev.stats()["h2d"] == 40 and simdev.stats()["pinned_blocks"] <= 11
    assert_same(moved, batch)


@several_devices
def test_between_devices_and_to_the_current_one():
    with torch.accelerator.device_index(1):
        moved = bm.move(many(), DEVICE.type)
    assert {tensor.device for tensor in moved.values()} == {DEVICES[1]}
    assert_same(bm.move(moved, 0), many())


def test_a_device_index_that_is_too_large():
    with pytest.raises(bm.BatchMoveError, match=f"This process has: cpu, {DEVICE}"):
        bm.move(t(1), len(DEVICES))


def test_pin_reaches_every_type():
    batch = Frozen({"a": Plain(x=t(2), wide=t(2).expand(3, 2))}, t(2))
    pinned = bm.pin(batch, keep=["y"])
    assert [leaf.is_pinned() for leaf in tensors(pinned)] == [True, True, False] and bm.pin(pinned.x) is pinned.x
    assert "pinned" in bm.describe(pinned)
    assert_same(pinned, batch)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_packed_collate_pins_every_type(workers, pin_memory):
    collate = bm.PackedCollate(lambda samples: Frozen(default_collate(samples), t(300_000)), pin=True)
    (batch,) = DataLoader([many()] * 2, 2, num_workers=workers, collate_fn=collate, pin_memory=pin_memory)
    assert all(tensor.is_pinned() for tensor in tensors(batch))
    with costs(h2d=2, h2d_pageable=0):
        moved = bm.move(batch, DEVICE)
    assert_same(moved.x, default_collate([many()] * 2))


def test_describe_never_waits_for_the_device():
    moved = bm.move({"many": many(), "scalar": torch.tensor(1.0)}, DEVICE)
    with costs(host_syncs=0, d2h=0):
        assert f"on {DEVICE}" in bm.describe(moved)


def test_a_to_that_forwards_to_one_without_non_blocking():
    class Inner(Plain):
        def to(self, device):
            self.x = self.x.to(device)

    class Outer(Inner):
        def to(self, *args, **kwargs):
            return super().to(*args, **kwargs)

    assert bm.move(Outer(x=t(2)), DEVICE).x.device == DEVICE


def test_pinning_an_expanded_tensor_that_needs_gradients():
    assert bm.pin(t(2).requires_grad_().expand(3, 2)).is_pinned()


def test_forward_mode_tangents_and_vmap_go_through():
    with forward_ad.dual_level():
        moved = bm.move([forward_ad.make_dual(t(2), t(2) + 1) for _ in range(4)], DEVICE, pack=True)
        assert forward_ad.unpack_dual(moved[0]).tangent.tolist() == [1, 2]
    assert_same(
        torch.vmap(lambda *rows: bm.move(rows, DEVICE, pack=True))(*(t(3, 2) for _ in range(4))), (t(3, 2),) * 4
    )


def test_another_default_device_changes_nothing():
    batch = many()
    parcel = pickle.dumps(packed(lambda: batch, pin=True))
    with torch.device(DEVICE):
        moved, arrived = bm.move(batch, DEVICE), pickle.loads(parcel)
    assert_same([moved, arrived], [batch, batch])
    assert arrived["key0"].is_cpu


def test_a_wrapper_that_cannot_be_pinned_is_left_as_it_is():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise AssertionError(f"NYI: {func}")

    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (2,))
    assert bm.pin([wrapper, t(2)])[0] is wrapper


def test_tensors_that_are_more_than_values_go_direct_beside_a_packet():
    nested = torch.nested.nested_tensor([t(2), t(3)])
    found, layout = upload.layout_of([nested, t(2).to_sparse(), t(2, 2).to_sparse_csr(), t(2).to_mkldnn(), t(2)], None)
    assert upload.choose(found, layout, True, None) == [[4]]


@pytest.mark.parametrize("shapes", [[(2, 3), (4, 3)], [(3,), (2, 2)]], ids=["rows", "any"])
@pytest.mark.parametrize("source", [torch.float16, torch.float8_e4m3fn])
def test_dtypes_that_torch_cannot_concatenate_are_still_packed(shapes, source):
    batch = [t(*shape).to(dtype) for shape in shapes * 10 for dtype in (source, torch.float32)]
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16), costs(h2d=1):
            moved = bm.move(batch, DEVICE, dtype=torch.float32)
        assert_same(moved, [tensor.float() for tensor in batch])
