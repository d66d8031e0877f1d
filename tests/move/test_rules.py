import copy
import pickle
import tracemalloc

import pytest
import torch

import batchmove as bm
from tests.helpers import Plain, t


def batch():
    return {
        "x": t(1),
        "targets": [{"boxes": t(2), "id": t(3)}, {"boxes": t(4)}],
        "a.b": t(5),
        ("u", "v"): t(6),
        7: t(7),
    }


def sizes(moved, test):
    flat = [moved["x"], *moved["targets"][0].values(), moved["targets"][1]["boxes"], *list(moved.values())[2:]]
    return [len(tensor) for tensor in flat if test(tensor)]


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("x", [1]),
        ("targets", [2, 3, 4]),
        ("targets.1.boxes", [4]),
        ("targets.*.boxes", [2, 4]),
        ("**.boxes", [2, 4]),
        ("**.x", [1]),
        ("targets.**.id", [3]),
        (("targets", 0, "id"), [3]),
        (("a.b",), [5]),
        ((("u", "v"),), [6]),
        ("7", [7]),
        ("**", [1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_patterns(pattern, kept):
    assert sizes(bm.move(batch(), "meta", keep=[pattern]), lambda tensor: tensor.is_cpu) == kept


def test_the_first_dtype_pattern_wins_for_all_below_it():
    rules = {"targets.0.id": torch.float64, "targets": None, "**.boxes": torch.float64, "**": torch.float16}
    moved = bm.move(batch(), "cpu", dtype=rules)
    assert sizes(moved, lambda tensor: tensor.dtype is torch.float64) == [3]
    assert sizes(moved, lambda tensor: tensor.dtype is torch.float32) == [2, 4]


def test_one_tensor_under_several_rules():
    x = t(2)
    moved = bm.move(dict.fromkeys("abcd", x), "meta", keep=["a"], dtype={"b": torch.float16, "c": None})
    assert moved["a"] is x and moved["b"].dtype is torch.float16 and moved["c"] is moved["d"]


def test_a_kept_part_is_not_looked_into():
    class Trap(Plain):
        fields = property(lambda self: pytest.fail("it was opened"))

    trap = Trap()
    assert bm.move({"trap": trap, "x": t(1)}, "meta", keep=["trap"])["trap"] is trap


@pytest.mark.parametrize(
    ("options", "hint"),
    [({"keep": ["targets.0.boxs"]}, "targets.0.boxes"), ({"dtype": {"id": None}}, "targets.0.id")],
)
def test_a_pattern_that_matches_nothing_warns_once(options, hint):
    with pytest.warns(bm.BatchMoveWarning, match=f'matches nothing.*"{hint}"') as warned:
        for _ in range(3):
            bm.move(batch(), "meta", **options)
    assert len(warned) == 1 and warned[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep": 3}, "list of patterns"),
        ({"keep": [["a"]]}, "tuple of steps"),
        ({"keep": ["a..b"]}, "empty step"),
        ({"dtype": torch.int64}, "floating"),
        ({"dtype": "float16"}, "floating"),
        ({"dims": {"x": "0"}}, "axis"),
        ({"pack": 1}, "pack"),
        ({"registry": {}}, "Registry"),
        ({"kepe": []}, "no option 'kepe'"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        bm.move(t(1), "cpu", **options)


def test_a_mover_is_immutable_and_picklable():
    keep = ["x"]
    mover = bm.Mover(keep=keep, dtype=torch.float16)
    keep.clear()
    with pytest.raises(AttributeError, match="immutable"):
        mover.keep = []
    for same in (pickle.loads(pickle.dumps(mover)), copy.deepcopy(mover)):
        assert sizes(same(batch(), "meta"), lambda tensor: tensor.dtype is torch.float32) == [1]
    assert repr(mover) == "Mover(keep=['x'], dtype=torch.float16)"


def test_a_mistyped_wildcard_warns_beside_a_pattern_that_matches():
    with pytest.warns(bm.BatchMoveWarning, match="lenghts"):
        bm.move({"a": t(2), "lengths": t(2)}, "meta", keep=["a", "**.lenghts"])


def test_the_work_for_many_rules_grows_with_their_number():
    class Counted(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(1)
            return str.__eq__(self, other)

    comparisons = []
    many = {Counted(f"part{n}"): t(1, 2) for n in range(400)}
    assert bm.batch_size(many, dims={f"part{n}": 1 for n in range(400)}) == 2
    assert len(comparisons) < 40 * len(many)


def many_patterns(count, form):
    """The most memory that the first move takes, with `count` patterns that each match one tensor."""
    batch = {"top": {f"a{n}": {f"k{n}": t(1), "other": t(1)} for n in range(count)}}
    tracemalloc.start()
    try:
        moved = bm.move(batch, "meta", keep=[form.format(n) for n in range(count)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(part[f"k{n}"].is_cpu and part["other"].is_meta for n, part in enumerate(moved["top"].values()))
    return peak


@pytest.mark.parametrize("form", ["**.k{}", "top.**.k{}", "**.k{}.**", "**.a{0}.**.k{0}", "*.*.k{}"])
def test_the_memory_for_many_wildcards_grows_with_their_number(form):
    many_patterns(2, form)
    assert many_patterns(200, form) < 25 * many_patterns(20, form)


def test_many_patterns_that_match_nothing_give_a_few_warnings():
    with pytest.warns(bm.BatchMoveWarning) as warned:
        bm.move(batch(), "meta", keep=[f"absent{n}" for n in range(500)])
    assert len(warned) == 9 and '"absent8", "absent9"' in str(warned[-1].message)
