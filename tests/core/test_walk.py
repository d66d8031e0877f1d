import collections
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import batchmove as bm
from batchmove._core.paths import MAX_DEPTH
from tests.helpers import Frozen, Plain, Rows, assert_same, members, notes, t, tensors
from tests.strategies import batches


def parts(obj):
    return [obj, *(part for member in (members(obj) or {}).values() for part in parts(member))]


@given(batches)
def test_law_every_tensor_is_what_to_gives_and_types_survive(batch):
    for old, new in zip(parts(batch), parts(bm.move(batch, "meta")), strict=True):
        assert type(new) is type(old)
        if isinstance(old, torch.Tensor):
            wanted = old.to("meta")
            assert (new.device, new.dtype, new.shape) == (wanted.device, wanted.dtype, wanted.shape)
            assert new.stride() == wanted.stride()


@given(batches)
def test_law_the_input_is_unchanged_and_only_what_holds_tensors_is_copied(batch):
    before = parts(batch)
    moved = bm.move(batch, "meta")
    assert all(a is b for a, b in zip(before, parts(batch), strict=True))
    assert all((new is old) == (not tensors(old)) for old, new in zip(before, parts(moved), strict=True))


@given(batches)
def test_law_a_failure_leaves_the_input_unchanged(batch):
    class Fails:
        def to(self, device):
            raise KeyError

    before = parts(batch)
    with pytest.raises(KeyError):
        bm.move([batch, Fails()], "meta")
    assert all(a is b for a, b in zip(before, parts(batch), strict=True))


@given(batches)
def test_law_what_appears_twice_stays_one(batch):
    moved = bm.move({"a": batch, "b": [batch], "leaves": tensors(batch)}, "meta")
    assert moved["a"] is moved["b"][0]
    assert all(a is b for a, b in zip(tensors(moved["a"]), moved["leaves"], strict=True))


@given(batches)
def test_law_only_floating_tensors_are_cast(batch):
    cast = bm.move(batch, "cpu", dtype=torch.float16)
    assert_same(tensors(cast), [leaf.half() if leaf.is_floating_point() else leaf for leaf in tensors(batch)])


@given(st.data())
def test_law_any_graph_of_containers_keeps_its_shape(data):
    nodes = [kind() for kind in data.draw(st.lists(st.sampled_from([list, Rows, dict, Plain]), min_size=1, max_size=5))]
    pool = [*nodes, t(1), "text"]
    pool += [tuple(data.draw(st.lists(st.sampled_from(pool), min_size=1, max_size=3))) for _ in range(2)]
    for node in nodes:
        for index, child in enumerate(data.draw(st.lists(st.sampled_from(pool), max_size=3))):
            if isinstance(node, list):
                node.append(child)
            else:
                (node if isinstance(node, dict) else vars(node))[f"k{index}"] = child

    def reaches_a_tensor(obj, seen):
        children = [] if id(obj) in seen else (members(obj) or {}).values()
        seen.add(id(obj))
        return isinstance(obj, torch.Tensor) or any(reaches_a_tensor(child, seen) for child in children)

    copies, pending = {}, [(pool[-1], bm.move(pool[-1], "meta"))]
    while pending:
        old, new = pending.pop()
        assert type(new) is type(old) and (new is not old) == reaches_a_tensor(old, set())
        if id(old) not in copies:
            pending += zip((members(old) or {}).values(), (members(new) or {}).values(), strict=True)
        assert copies.setdefault(id(old), new) is new


def test_gradients_flow():
    weight = t(3).requires_grad_()
    bm.move({"w": weight}, "cpu", dtype=torch.float64)["w"].sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


def nest(wrap, depth):
    batch = t(2)
    for _ in range(depth):
        batch = wrap(batch)
    return batch


WRAPS = [lambda x: [x], lambda x: {"k": x}, Frozen, lambda x: Plain(x=x), lambda x: collections.UserDict(k=x)]


@pytest.mark.parametrize("wrap", WRAPS)
def test_every_operation_works_down_to_the_limit(wrap):
    batch = {"deep": nest(wrap, MAX_DEPTH - 1), "y": t(2)}  # alone, a list of one item has two readings
    moved = bm.move(bm.concat(bm.split(batch, 2)), "meta", dtype=torch.float16)
    for _ in range(MAX_DEPTH):
        moved = next(iter(members(moved).values()))
    assert moved.is_meta and moved.shape == (2,) and "2 tensors" in bm.describe(batch)


@pytest.mark.parametrize("operation", [lambda b: bm.move(b, "meta"), lambda b: bm.split(b, 2), bm.describe])
def test_past_the_limit_is_a_short_refusal(operation):
    with pytest.raises(bm.BatchMoveError, match=f"{MAX_DEPTH} levels") as caught:
        operation(nest(WRAPS[0], 5000))
    assert len(str(caught.value)) < 400


def test_running_out_of_stack_is_the_same_refusal():
    batch, limit = nest(WRAPS[0], 200), sys.getrecursionlimit()
    depth, frame = 0, sys._getframe()
    while frame := frame.f_back:
        depth += 1
    sys.setrecursionlimit(depth + 120)
    try:
        with pytest.raises(bm.BatchMoveError, match="nested too deeply"):
            bm.move(batch, "meta")
    finally:
        sys.setrecursionlimit(limit)


def test_a_shared_part_is_walked_once():
    """Otherwise this would be 2**100 visits."""
    moved = bm.move(nest(lambda x: [x, x], 100), "meta", dtype=torch.float16)
    assert moved[0] is moved[1]


def test_an_error_from_a_tensor_names_it():
    with pytest.raises(NotImplementedError) as caught:
        bm.move({"ok": t(1), "a": [t(1), t(1).to("meta")]}, "cpu")
    assert "'a.1'" in notes(caught.value)


def test_a_chain_of_cycles_takes_two_passes(registry):
    class Counting(bm.Fields):
        def rebuild(self, obj, children):
            rebuilt.append(obj)
            return super().rebuild(obj, children)

    registry.register(Plain, Counting("x", "before", "after"))
    rebuilt, head = [], Plain(x=t(1), before=None, after=None)
    node = head
    for _ in range(100):
        node.after = node = Plain(x=None, before=node, after=None)
    moved = bm.move(head, "meta", registry=registry)
    assert moved.after.after.before.before is moved and len(rebuilt) <= 2 * 101
