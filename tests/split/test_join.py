import pytest
import torch

import batchmove as bm
from tests.helpers import Frozen, Plain, assert_same, t


@pytest.mark.parametrize(
    ("outputs", "merged"),
    [
        ([torch.tensor(1.0), torch.tensor(1.0)], torch.ones(2)),
        (
            [{"n": 2, "acc": 0.5, "none": None}] * 2,
            {"n": torch.tensor([2, 2]), "acc": torch.full((2,), 0.5), "none": None},
        ),
        (["ab", "cd"], ["ab", "cd"]),
        ([Frozen(t(2), ["a", "b"]), Frozen(t(1), ["c"])], Frozen(torch.tensor([0.0, 1, 0]), ["a", "b", "c"])),
        ([(1.0, 2), (3.0, 4)], (torch.tensor([1.0, 3]), torch.tensor([2, 4]))),
        ([[1, 2], [3, 4]], [1, 2, 3, 4]),
        ([[torch.tensor(0.0)] * 2] * 2, [torch.zeros(2)] * 2),
        ([(t(1, 2), t(3, 2))] * 2, (t(1, 2).repeat(2, 1), t(3, 2).repeat(2, 1))),
        ([[{"boxes": t(1)}, {"boxes": t(2)}], [{"boxes": t(3)}]], [{"boxes": t(n)} for n in (1, 2, 3)]),
        ([[{"boxes": t(1)}, {"boxes": t(2)}]] * 2, [{"boxes": t(n)} for n in (1, 2, 1, 2)]),
        ([{"y": t(2), "boxes": [t(4), t(4)]}] * 2, {"y": t(2).repeat(2), "boxes": [t(4)] * 4}),
        ([[{"boxes": t(3)}], [{"boxes": t(1)}]], [{"boxes": t(3)}, {"boxes": t(1)}]),
        ([{"y": t(2), "aux": [t(1), t(1)]}] * 2, {"y": t(2).repeat(2), "aux": [torch.zeros(2)] * 2}),
        ([Plain(x=t(1), ready=True, dtype=torch.half)] * 2, Plain(x=torch.zeros(2), ready=True, dtype=torch.half)),
        (
            [{"levels": [{"x": t(1, 3), "stride": n} for n in (8, 16)]}] * 2,
            {"levels": [{"x": t(1, 3).repeat(2, 1), "stride": torch.tensor([n, n])} for n in (8, 16)]},
        ),
        ([{"loss": torch.tensor(1.0)}], {"loss": torch.ones(1)}),
    ],
)
def test_gather(outputs, merged):
    assert_same(bm.gather(outputs, "cpu"), merged)


def test_gradients_flow_through_scatter_and_gather():
    x = t(5).requires_grad_()
    outputs = [Frozen(shard.x * 2, shard.x.sum()) for shard in bm.scatter(Frozen(x), ["cpu"] * 2)]
    merged = bm.gather(outputs, "cpu")
    (merged.x.sum() + merged.y.sum()).backward()
    assert x.grad.tolist() == [3] * 5


@pytest.mark.parametrize("join", [bm.concat, lambda shards: bm.gather(shards, "cpu")])
@pytest.mark.parametrize(
    ("shards", "cause"),
    [
        ([{"a": t(1, 2)}, {"a": t(1, 3)}], r"'a'.*\(1, 2\), \(1, 3\)"),
        ([{"a": t(1)}, {"a": t(1), "b": t(1)}], "only some shards have 'b'"),
        ([{"a": t(1)}, {"a": None}], "'a'.*different things"),
        ([{"a": t(1)}, {"a": t(1), "ann@example.org": t(1)}], "only some shards have a certain key"),
        ([], "empty"),
    ],
)
def test_shards_that_do_not_match_are_named(join, shards, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        join(shards)


def test_concat_does_not_repeat_a_shared_tensor_in_silence():
    with pytest.raises(bm.BatchMoveError, match="'x' has 2 rows, but 'table' has 9"):
        bm.concat(bm.split({"x": t(4), "table": t(9)}, 2, dims={"table": None}))


def test_tuples_of_different_lengths_are_not_joined_in_silence():
    with pytest.raises(bm.BatchMoveError, match=r"'states'.*\[3, 4\]"):
        bm.gather([{"states": (t(2),) * 3}, {"states": (t(2),) * 4}], "cpu")


@pytest.mark.parametrize("join", [bm.concat, lambda shards, **options: bm.gather(shards, "cpu", **options)])
def test_lists_of_fields_of_different_lengths_are_not_laid_end_to_end(join):
    with pytest.raises(bm.BatchMoveError, match="'steps': only some shards have 3"):
        join([{"steps": [t(2)] * 3}, {"steps": [t(2)] * 4}], dims={"steps.*": 0})


def test_a_target_with_no_weight_is_joined_as_a_pair_of_fields():
    assert_same(bm.concat([{"x": t(2), "y": (t(2, 3), None)}] * 2)["y"], (t(2, 3).repeat(2, 1), None))
