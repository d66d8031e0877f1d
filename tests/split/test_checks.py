"""What would make a shard wrong in silence is refused."""

import pytest
import torch

import batchmove as bm
from tests.helpers import Plain, assert_same, t


class Counted:
    def __init__(self, signal):
        self.signal, self._count = signal, len(signal)

    def __len__(self):
        return self._count


class Shaped:
    def __init__(self, signal):
        self.signal, self.shape = signal, signal.shape


@pytest.mark.parametrize("kind", [Counted, Shaped])
def test_an_object_that_would_give_a_stale_length_is_refused(kind):
    assert bm.batch_size(kind(t(6, 2))) == 6
    with pytest.raises(bm.BatchMoveError, match=r"'a'.* 3 sample.*still give 6.*Handler"):
        bm.split({"a": kind(t(6, 2))}, 2)
    with pytest.raises(bm.BatchMoveError, match=r"6 sample.*still give 3"):
        bm.concat([kind(t(3, 2)), kind(t(3, 2))])


def test_a_length_that_counts_fields_or_follows_the_rows_is_fine():
    class Fields(Plain):
        def __len__(self):
            return len(vars(self))

    class Following(Plain):
        def __len__(self):
            return len(self.x)

    for kind in (Fields, Following):
        assert_same(bm.concat(bm.split(kind(x=t(2), y=t(2)), 2)), kind(x=t(2), y=t(2)))


@pytest.mark.parametrize("names", [["x", "y"], {"dense": ["x", "y"]}])
def test_a_private_list_is_never_guessed_to_be_per_sample(names):
    def batch(size):
        return Plain(x=t(size), y=t(size), _names=names)

    with pytest.raises(bm.BatchMoveError, match=r"'_names.*private"):
        bm.split(batch(2), 2)
    mover = bm.Mover()
    assert [mover.split(batch(size), 2)[1]._names for size in (4, 2)] == [names, names]
    assert_same(bm.concat([batch(2), Plain(x=t(2), y=t(2), _names=names.copy())])._names, names)


def test_a_rule_says_that_a_private_list_is_per_sample():
    assert bm.split(Plain(x=t(2), _ids=["a", "b"]), 2, dims={"_ids": 0})[1]._ids == ["b"]


@pytest.mark.parametrize("value", ["text", 3, torch.tensor(1), Plain(a=1), {1, 2}])
def test_a_rule_that_cuts_nothing_is_an_error(value):
    with pytest.raises(bm.BatchMoveError, match=r"'rows'.*no rows to cut"):
        bm.split({"x": t(4), "rows": value}, 2, dims={"rows": 0})


def test_a_rule_may_name_an_absent_part_or_sweep_over_values():
    assert bm.split({"x": t(2, 4), "mask": None, "rate": 1}, 2, dims={"mask": 1, "*": 1})[1]["x"].shape == (2, 2)


@pytest.mark.parametrize(
    "values",
    [("first", "second"), (torch.tensor(1.0), torch.tensor(2.0)), (1, None), ([1, 2, 3], [1, 2, 4])],
    ids=str,
)
def test_concat_does_not_drop_a_differing_value_in_silence(values):
    shards = [{"x": t(2), "v": value} for value in values]
    with pytest.raises(bm.BatchMoveError, match="'v': the shards differ"):
        bm.concat(shards)
    assert bm.concat(shards, dims={"v": None})["v"] is values[0]


def test_equal_values_are_no_reason_to_refuse():
    def shard():
        return {"x": t(2), "nan": float("nan"), "step": torch.tensor(3), "config": Plain(k=[1, 2, 3]), "f": lambda: 1}

    assert bm.concat([shard(), shard()])["config"].k == [1, 2, 3]


def test_a_module_that_holds_the_samples_is_not_shared_in_silence():
    def batch(size):
        pose = torch.nn.Module()
        pose.register_buffer("translation", torch.rand(size, 3))
        return {"x": t(size), "pose": pose, "layer": layer}

    layer = torch.nn.Linear(4, 3)
    with pytest.raises(bm.BatchMoveError, match="'pose': its tensors have a row for each"):
        bm.split(batch(4), 2)
    with pytest.raises(bm.BatchMoveError, match="'pose': the shards differ"):
        bm.concat([batch(2) | {"x": t(1)}, batch(2) | {"x": t(1)}])


def test_a_range_is_not_shared_in_silence():
    with pytest.raises(bm.BatchMoveError, match=r"'rows'.*make it a list"):
        bm.split({"x": t(4), "rows": range(4)}, 2)


def test_a_number_that_gives_the_batch_size_is_not_left_stale_in_silence():
    with pytest.raises(bm.BatchMoveError, match="'nsentences': it seems to be the number of samples"):
        bm.split({"x": t(4), "nsentences": 4}, 2)
    assert bm.split({"x": t(4), "batch_size": 4}, 2, dims={"batch_size": None})[1]["batch_size"] == 4


class OnlyX(bm.Handler):
    def flatten(self, obj):
        return {"x": obj.x}

    def rebuild(self, obj, children):
        return Plain(**vars(obj) | children)


@pytest.mark.parametrize("handler", [bm.Fields("x"), OnlyX()])
@pytest.mark.parametrize("join", [bm.concat, lambda shards, **options: bm.gather(shards, "cpu", **options)])
@pytest.mark.parametrize("later", [{"rest": ["b"]}, {"rest": t(1)}, {}, {"rest": ["a"], "more": 1}], ids=str)
def test_what_a_handler_does_not_name_is_not_dropped_in_silence(handler, join, later):
    registry = bm.Registry()
    registry.register(Plain, handler)
    assert join([Plain(x=t(1), rest=["a"]), Plain(x=t(1), rest=["a"])], registry=registry).rest == ["a"]
    shards = [Plain(x=t(1), rest=["a"]), Plain(x=t(1), **later)]
    with pytest.raises(bm.BatchMoveError, match=r"'(rest|more)': the shards differ.*does not name it"):
        join(shards, registry=registry)


@pytest.mark.parametrize("value", [2, range(2)])
def test_a_value_that_a_larger_batch_had_too_may_match_the_last_ones_size(value):
    mover = bm.Mover()
    assert [mover.split({"x": t(size), "num_samples": value}, 2)[1]["num_samples"] for size in (8, 2)] == [value] * 2
