import io
import pickle

import pytest
import torch
from hypothesis import given, settings

import batchmove as bm
from tests.accelerator.device import DEVICE, costs
from tests.helpers import Frozen, Plain, assert_same, t, tensors
from tests.strategies import batches


def batch(number=0):
    record = Frozen([t(2, 3).t() + number, t(2).long() + number], ["word"] * number)
    return {"a": t(3) + number, "b": t(3) - number, "record": record, "name": f"batch {number}", "extra": None}


def addresses(loaded):
    return [tensor.data_ptr() for tensor in tensors(loaded)]


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_each_batch_arrives_in_the_same_tensors(device):
    static = bm.StaticBatch(example := batch(), device)
    first = static.load(example)
    for number in range(1, 6):
        loaded = static.load(batch(number))
        assert_same(loaded, batch(number))
        assert addresses(loaded) == addresses(first) and loaded["a"] is first["a"]
    assert_same(example, batch())


def test_a_load_is_one_copy_with_no_allocation_and_no_sync():
    static = bm.StaticBatch(batch(), DEVICE)
    for number in range(5):
        torch.accelerator.synchronize()
        with costs(h2d=1, h2d_pageable=0, d2d=0, host_syncs=0, live_bytes=0, pinned_blocks=0):
            static.load(batch(number))


@pytest.mark.parametrize("streams", [1, 2])
def test_a_host_that_runs_ahead_overwrites_nothing(streams):
    static, sides, seen = bm.StaticBatch(batch(), DEVICE), [torch.Stream(DEVICE) for _ in range(streams)], []
    for number in range(12):
        with sides[number % streams]:
            seen.append(static.load(batch(number))["a"].clone())
    torch.accelerator.synchronize()
    assert_same(seen, [t(3) + number for number in range(12)])


@settings(max_examples=40)
@given(batches)
def test_law_a_load_gives_what_a_move_gives(source):
    mover = bm.Mover(dtype=torch.float16)
    loaded, moved = bm.StaticBatch(source, DEVICE, mover=mover).load(source), mover(source, DEVICE)
    assert_same(loaded, moved)
    assert [tensor.stride() for tensor in tensors(loaded)] == [tensor.stride() for tensor in tensors(moved)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": t(4)}, r"'b' has the shape \(4,\), but the example's has \(3,\)"),
        ({"b": t(1)}, "'b' has the shape"),
        ({"b": t(3).double()}, "'b' is torch.float64"),
        ({"b": None}, "'b' is a NoneType"),
        ({"b": t(3).requires_grad_()}, "'b' needs gradients"),
        ({"b": t(3).to_sparse()}, "'b' is not a plain dense"),
        ({"c": t(3)}, "'c' is not in the example"),
        ({"extra": [t(3)]}, "'extra.0'.*nothing to move there"),
        ({"record": Plain()}, "'record' is a Plain"),
        ({"record": Frozen([t(3, 2)])}, "'record.x.1' is missing"),
    ],
)
def test_another_form_is_refused_and_changes_nothing(change, message):
    static = bm.StaticBatch(batch(), DEVICE)
    loaded = static.load(batch(1))
    with pytest.raises(bm.BatchMoveError, match=message):
        static.load(batch(2) | change)
    assert_same(loaded, batch(1))


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_tensors_go_by_their_place(device):
    static = bm.StaticBatch({"a": t(2), "b": t(2)}, device)
    first = static.load({"b": t(2) + 1, "a": t(2) + 2})
    swapped = static.load({"a": first["b"], "b": first["a"]})
    assert_same([swapped["a"], swapped["b"]], [t(2) + 1, t(2) + 2])
    same = static.load(dict.fromkeys("ab", t(2) + 5))
    assert same["a"] is first["a"] and same["b"] is first["b"]
    assert_same(static.load({"a": t(2), "b": (t(2) + 7).to(device)}), {"a": t(2), "b": t(2) + 7})


def test_a_tensor_that_appears_twice_and_a_cycle():
    def linked(value):
        record = Plain(ids=value, labels=value)
        record.parts = [record]
        return record

    static = bm.StaticBatch(linked(t(2)), DEVICE)
    loaded = static.load(other := linked(t(2) + 1))
    assert loaded.ids is loaded.labels and loaded.parts[0] is loaded and loaded.ids.tolist() == [1, 2]
    other.labels = t(2)
    with pytest.raises(bm.BatchMoveError, match="'labels' and 'ids' are two tensors"):
        static.load(other)


def test_keep_and_dtype():
    mover = bm.Mover(keep=["lengths"], dtype=torch.bfloat16)
    static = bm.StaticBatch({"x": t(2), "lengths": t(2)}, DEVICE, mover=mover)
    loaded = static.load({"x": t(2) + 1, "lengths": (lengths := t(5))})
    assert loaded["lengths"] is lengths
    assert_same(loaded["x"], (t(2) + 1).bfloat16())


def test_a_types_own_to_still_decides():
    class Own(Plain):
        def to(self, device):
            self.x = self.x.to(device) * 2

    static = bm.StaticBatch(Own(x=t(2), lengths=t(1)), DEVICE)
    first, second = (static.load(Own(x=t(2) + n, lengths=t(n))) for n in (2, 3))
    assert first.x is second.x and second.x.tolist() == [6, 8] and second.lengths.is_cpu and len(second.lengths) == 3


def test_a_subclass_keeps_its_type_and_has_the_new_state():
    class Boxes(torch.Tensor):
        pass

    def boxes(number):
        result = (t(4) + number).as_subclass(Boxes)
        result.canvas = number
        return result

    loaded = bm.StaticBatch(boxes(0), DEVICE).load(boxes(3))
    assert type(loaded) is Boxes and loaded.canvas == 3 and loaded.tolist() == [3, 4, 5, 6]


def test_the_tensors_are_independent_and_autograd_sees_a_load():
    static = bm.StaticBatch(batch(), DEVICE)
    loaded, weight = static.load(batch()), torch.ones(3, device=DEVICE, requires_grad=True)
    loss = (loaded["a"] * weight).sum()
    loaded["b"].add_(1)
    loss.backward(retain_graph=True)
    torch.save(tensors(loaded), io.BytesIO())
    static.load(batch(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_cannot_be_pickled():
    with pytest.raises(bm.BatchMoveError, match="cannot be pickled"):
        pickle.dumps(bm.StaticBatch(t(1), DEVICE))


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.nested.as_nested_tensor])
def test_another_layout_is_refused_before_any_tensor_is_written(convert):
    static = bm.StaticBatch([t(3), t(2, 2)], DEVICE)
    loaded = static.load([t(3), t(2, 2)])
    with pytest.raises(bm.BatchMoveError, match="'1' is not a plain dense"):
        static.load([t(3) + 1, convert(t(2, 2))])
    assert_same([tensor.cpu() for tensor in loaded], [t(3), t(2, 2)])


@pytest.mark.filterwarnings("ignore:.*matches nothing")
def test_a_kept_part_may_be_missing_or_new():
    static = bm.StaticBatch({"x": t(2), "old": t(3)}, DEVICE, mover=bm.Mover(keep=["old", "new"]))
    loaded = static.load({"x": t(2) + 1, "new": (kept := t(5))})
    assert list(loaded) == ["x", "new"] and loaded["new"] is kept
    assert_same(loaded["x"], t(2) + 1)


class MovesItself(Plain):
    def to(self, device):
        return MovesItself(**{name: value if value is None else value.to(device) for name, value in vars(self).items()})


@pytest.mark.parametrize("first", [t(2), None])
@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_tensor_that_only_a_later_batchs_own_to_moves_is_refused(device, first):
    static = bm.StaticBatch({"y": t(2), "part": MovesItself(x=first, extra=None)}, device)
    with pytest.raises(bm.BatchMoveError, match=r"at 'part\.extra', but the example has none"):
        static.load({"y": t(2), "part": MovesItself(x=first, extra=t(3))})


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_step_may_ask_for_the_gradient_of_its_input(device):
    static = bm.StaticBatch([t(2)], device)
    static.load([t(2)])[0].requires_grad_()
    assert static.load([t(2) + 1])[0].tolist() == (t(2) + 1).tolist()


def test_a_tensor_with_no_values_is_refused_before_any_is_written():
    static = bm.StaticBatch([t(2), t(3)], DEVICE)
    loaded = static.load([t(2), t(3)])
    with pytest.raises(bm.BatchMoveError, match=r"'1' is on the meta device"):
        static.load([t(2) + 1, t(3).to("meta")])
    assert_same(loaded, [t(2), t(3)])


def assign_data(tensor):
    tensor.data = tensor.data.flatten().clone()


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda x: x.unsqueeze_(0), lambda x: x.resize_(4), assign_data])
@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_step_may_reshape_its_input_in_place(device, change):
    static = bm.StaticBatch([t(2, 2)], device)
    (first,) = static.load([t(2, 2)])
    address = first.data_ptr()
    for number in range(3):
        change(first)
        (loaded,) = static.load([t(2, 2) + number])
        assert loaded is first and loaded.data_ptr() == address
        assert_same(loaded, t(2, 2) + number)


class Checked:
    def __init__(self, x, table=None):
        if x.cpu().min() < 0:
            raise ValueError("negative")
        self.x, self.table, self.derived = x, table, {"doubled": x * 2, "odd": x[: int(x.cpu()[0]) % 2]}


class ByConstructor(bm.Handler):
    def flatten(self, obj):
        return {"x": obj.x}

    def rebuild(self, obj, children):
        return Checked(children["x"], obj.table)


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_tensor_that_a_handler_computes_is_fixed_too(device, registry):
    registry.register(Checked, ByConstructor())
    static = bm.StaticBatch(Checked(t(2), t(1)), device, mover=bm.Mover(registry=registry))
    captured, loaded = static.load(Checked(t(2), t(1))), static.load(Checked(t(2) + 4, table := t(7)))
    assert loaded.derived["doubled"] is captured.derived["doubled"] and loaded.table is table
    assert_same(captured.derived["doubled"], (t(2) + 4) * 2)


@pytest.mark.parametrize(("first", "message"), [(-2, "negative"), (1, r"'1.derived.odd' has the shape \(1,\)")])
@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_load_that_fails_in_a_handler_changes_nothing(device, registry, first, message):
    registry.register(Checked, ByConstructor())
    static = bm.StaticBatch(example := [Checked(t(2)), Checked(t(2))], device, mover=bm.Mover(registry=registry))
    loaded, bad = static.load(example), [Checked(t(2) + 4), Checked(t(2))]
    bad[1].x += first
    with pytest.raises(Exception, match=message):
        static.load(bad)
    assert_same([loaded[0].x, loaded[0].derived["doubled"], loaded[1].x], [t(2), t(2) * 2, t(2)])


def test_linked_samples_are_each_opened_once(registry):
    class Counting(bm.Fields):
        def flatten(self, obj):
            opened.append(obj)
            return super().flatten(obj)

    def linked(offset):
        shared = Plain(x=None, neighbours=None)
        samples = [Plain(x=t(2) + offset + number) for number in range(6)]
        for sample in samples:
            sample.neighbours = [other for other in samples if other is not sample] + [shared]
        return samples

    registry.register(Plain, Counting("x", "neighbours"))
    opened = []
    static = bm.StaticBatch(linked(0), DEVICE, mover=bm.Mover(registry=registry))
    opened.clear()
    loaded = static.load(other := linked(10))
    assert len(opened) == 7 and loaded[0].neighbours[:5] == loaded[1:] and loaded[5].neighbours[0] is loaded[0]
    assert_same(loaded[3].x, t(2) + 13)
    other[5] = Plain(**vars(other[5]))
    with pytest.raises(bm.BatchMoveError, match=r"'5' and .* are two objects here"):
        static.load(other)


@pytest.mark.parametrize("reshape", [torch.flatten, torch.t])
def test_a_shape_that_was_changed_through_data_is_put_back(reshape):
    static = bm.StaticBatch(t(3, 3), DEVICE)
    loaded = static.load(t(3, 3))
    loaded.data = reshape(loaded.data)
    assert_same(static.load(t(3, 3) + 1), t(3, 3) + 1)


def test_the_gradient_of_an_input_is_that_of_its_own_batch():
    static, gradients = bm.StaticBatch(t(2), DEVICE), []
    for number in range(3):
        x = static.load(t(2) + number).requires_grad_()
        x.backward(torch.full((2,), number + 1.0).to(DEVICE))
        gradients.append(x.requires_grad_(number > 0).grad)
    assert [gradient.cpu().tolist() for gradient in gradients] == [[1, 1], [2, 2], [3, 3]]
