import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import batchmove as bm
from batchmove import Ragged
from batchmove.lightning._settings import Rules
from tests.helpers import Plain, assert_same, t


def rows(samples):
    return torch.cat([t(count, 4) + 100 * number for number, count in samples])


def counts(samples):
    return torch.tensor([count for _, count in samples], dtype=torch.int32)


def index(samples):
    return torch.arange(len(samples)).repeat_interleave(counts(samples))


def offsets(samples):
    return torch.tensor([0, *itertools.accumulate(count for _, count in samples)], dtype=torch.int32)


def words(samples):
    return [f"{number}-{n}" for number, count in samples for n in range(count)]


def targets(samples):
    return torch.cat([index(samples)[:, None], rows(samples)], 1)


def three_each(samples):
    return [(number, 3) for number, _ in samples]


def views(samples):
    return [rows([(number, 1) for number, _ in samples]) + view for view in (0, 0.5)]


# For each layout, the flat parts of a batch, and their rules.
LAYOUTS = {
    "a float index": (lambda s: {"boxes": rows(s), "at": index(s).float()}, {"boxes": Ragged(index="at")}),
    "an index in a list": (lambda s: {"words": words(s), "at": index(s).tolist()}, {"words": Ragged(index="at")}),
    "arrays": (lambda s: {"boxes": rows(s).numpy(), "at": index(s).numpy()}, {"boxes": Ragged(index="at")}),
    "a whole dict": (
        lambda s: {"flat": {"boxes": rows(s), "text": words(s), "at": index(s)[:, None]}},
        {"flat": Ragged(index="flat.at")},
    ),
    "lengths": (lambda s: {"boxes": rows(s), "n": counts(s)}, {"boxes": Ragged(lengths="n")}),
    "lengths in a list": (lambda s: {"boxes": rows(s), "n": counts(s).tolist()}, {"boxes": Ragged(lengths="n")}),
    "a grid": (
        lambda s: {"patches": rows(s).repeat_interleave(2, 0), "grid": torch.stack([counts(s), counts(s) * 0 + 2], 1)},
        {"patches": Ragged(lengths=lambda batch: batch["grid"].prod(-1))},
    ),
    "offsets": (lambda s: {"boxes": rows(s), "at": offsets(s)}, {"boxes": Ragged(offsets="at")}),
    "offsets with no total": (lambda s: {"ids": rows(s)[:, 0], "at": offsets(s)[:-1]}, {"ids": Ragged(offsets="at")}),
    "ends": (lambda s: {"boxes": rows(s), "at": offsets(s)[1:]}, {"boxes": Ragged(ends="at")}),
    "ends in a list": (lambda s: {"words": words(s), "at": offsets(s)[1:].tolist()}, {"words": Ragged(ends="at")}),
    "a column": (lambda s: {"targets": targets(s)}, {"targets": Ragged(index="targets", column=0)}),
    "the last column of an array, beside other rows": (
        lambda s: {"coords": targets(s).flip(1).numpy(), "words": words(s)},
        {"words": Ragged(index="coords", column=-1)},
    ),
    "each": (lambda s: {"passages": rows(three_each(s))}, {"passages": Ragged(each=3)}),
    "each in a dict": (
        lambda s: {"passages": {"ids": rows(three_each(s)).numpy(), "text": words(three_each(s))}},
        {"passages": Ragged(each=3)},
    ),
    "blocks": (lambda s: {"views": torch.cat(views(s))}, {"views": Ragged(blocks=2)}),
    "blocks of words": (lambda s: {"text": [f"{n}{v}" for v in "ab" for n, _ in s]}, {"text": Ragged(blocks=2)}),
    "sparse blocks": (lambda s: {"views": torch.cat(views(s)).to_sparse()}, {"views": Ragged(blocks=2)}),
    "time-major blocks": (
        lambda s: {"text": {"ids": torch.cat(views(s)).T}},
        {"text": 1, "text.ids": Ragged(blocks=2)},
    ),
    "packed in one row": (lambda s: {"ids": rows(s)[None, :, 0], "at": offsets(s)}, {"ids": Ragged(offsets="at")}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.integers(1, 4))
def test_law_a_shard_is_what_collating_its_samples_gives(layout, lengths, parts):
    flat, dims = LAYOUTS[layout]

    def collate(samples):
        return {"y": torch.tensor([number for number, _ in samples]), **flat(samples)}

    samples = list(enumerate(lengths))
    shards = bm.split(collate(samples), parts, dims=dims)
    wanted = [collate([samples[number] for number in shard["y"]]) for shard in shards]
    assert bm.batch_size(collate(samples), dims=dims) == len(samples)
    assert_same(shards, wanted)
    assert_same([bm.concat(wanted, dims=dims), bm.gather(wanted, "cpu", dims=dims)], [collate(samples)] * 2)
    assert_same(bm.scatter(collate(samples), ["cpu"] * parts, dims=dims), wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_flat_rows_alone_say_how_many_samples_there_are(layout):
    flat, dims = LAYOUTS[layout]
    samples = list(enumerate([2, 3, 1]))
    assert bm.batch_size(flat(samples), dims=dims) == 3
    assert_same(bm.split(flat(samples), [1, 2], dims=dims), [flat(samples[:1]), flat(samples[1:])])
    assert_same(bm.concat([flat(samples[:1]), flat(samples[1:])], dims=dims), flat(samples))


def test_an_index_need_not_be_sorted():
    batch = {"y": t(3), "x": t(4), "names": list("abcd"), "at": torch.tensor([2, 0, 2, 1])}
    shards = bm.split(batch, 2, dims=dict.fromkeys(["x", "names"], Ragged(index="at")))
    assert [(s["x"].tolist(), s["names"], s["at"].tolist()) for s in shards] == [
        ([1, 3], ["b", "d"], [0, 1]),
        ([0, 2], ["a", "c"], [0, 0]),
    ]


def test_flat_rows_are_padded():
    shards = [{"x": t(3, 1), "n": torch.tensor([1, 2])}, {"x": t(1, 2), "n": torch.tensor([1])}]
    assert bm.concat(shards, dims={"x": Ragged(lengths="n")}, pad=9)["x"].tolist() == [[0, 9], [1, 9], [2, 9], [0, 1]]


def test_an_index_that_would_overflow_is_refused():
    shard = {"y": t(200), "x": t(1), "at": torch.tensor([199], dtype=torch.uint8)}
    with pytest.raises(bm.BatchMoveError, match=r"'at'.*too large"):
        bm.concat([shard, shard], dims={"x": Ragged(index="at")})


def test_in_fields_the_path_starts_at_each_object(registry):
    registry.register(Plain, bm.Fields("x", "n", dims={"x": Ragged(lengths="n")}))
    batch = {"a": Plain(x=t(3), n=[1, 2]), "b": Plain(x=t(5), n=[4, 1])}
    shards = bm.split(batch, 2, registry=registry)
    assert_same(shards[1], {"a": Plain(x=t(3)[1:], n=[2]), "b": Plain(x=t(5)[4:], n=[1])})
    assert_same(bm.concat(shards, registry=registry), batch)


def test_counting_reads_no_values_where_another_part_tells():
    batch = bm.move({"y": t(2), "x": t(5), "at": torch.tensor([0, 2, 5])}, "meta")
    assert bm.batch_size(batch, dims={"x": Ragged(offsets="at")}) == 2


def test_a_mover_with_a_function_pickles_and_gradients_flow():
    mover = pickle.loads(pickle.dumps(bm.Mover(dims={"x": Ragged(lengths=lambda batch: batch["n"])})))
    x = t(5).requires_grad_()
    mover.split({"x": x, "n": np.array([2, 3])}, 2)[1]["x"].sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("key", "rule", "cause"),
    [
        ([0, 1, 5], Ragged(index="key"), "goes up to 5, with 2 samples"),
        ([0, 1], Ragged(index="key"), r"it has 2 rows, but its shape is \(3,\)"),
        ([0, 0.5, 1], Ragged(index="key"), "whole numbers"),
        ([-1, 4], Ragged(lengths="key"), "negative"),
        ([1, 2, 3], Ragged(offsets="key"), "must start at 0"),
        ([2, 1], Ragged(ends="key"), "never fall"),
        ([1, 2], Ragged(ends="key"), r"it has 2 rows, but its shape is \(3,\)"),
        ([0, 1, 1], Ragged(index="key", column=0), "cannot be read"),
        ([1, 2], Ragged(each=2), r"shape \(3,\) and the rule Ragged\(each=2\)"),
        ([1, 2], Ragged(blocks=3), r"shape \(3,\) and the rule Ragged\(blocks=3\)"),
        ([1, 2], Ragged(lengths="kye"), "no tensor or list at that path"),
        ([1, 2], Ragged(lengths=lambda batch: 3), "gave a int"),
    ],
)
def test_a_rule_that_does_not_fit_names_the_part(key, rule, cause):
    with pytest.raises(bm.BatchMoveError, match=f"'x'.*{cause}"):
        bm.split({"y": t(2), "x": t(3), "key": torch.tensor(key)}, 2, dims={"x": rule})


@pytest.mark.parametrize("ids", [[2_300_000_001, 2_300_000_001, 2_300_000_007], [17, 17, 23], [1e30, 1e30, 1e30]])
@pytest.mark.parametrize("beside", [{}, {"y": t(2)}])
def test_an_index_of_ids_is_refused_before_anything_is_allocated(ids, beside):
    with pytest.raises(bm.BatchMoveError, match=r"cannot split '(boxes|id)'.*(position in the batch|whole numbers)"):
        bm.split({"boxes": t(3, 4), "id": torch.tensor(ids), **beside}, 2, dims={"boxes": Ragged(index="id")})


def test_an_index_that_is_renumbered_alone_must_not_leave_rows_behind():
    dims = {"at": Ragged(index="at")}
    assert bm.split({"boxes": t(4, 4), "at": torch.arange(4)}, 2, dims=dims)[1]["at"].tolist() == [0, 1]
    with pytest.raises(bm.BatchMoveError, match="no other part has that rule"):
        bm.split({"boxes": t(4, 4), "at": torch.tensor([0, 0, 0, 3])}, 2, dims=dims)


def test_offsets_with_no_total_and_no_rows_are_not_joined():
    with pytest.raises(bm.BatchMoveError, match="leave out the total"):
        bm.concat([{"y": t(2), "at": torch.tensor([0, 3])}] * 2, dims={"at": Ragged(offsets="at")})


def test_gradients_flow_through_blocks_and_a_column():
    x, dims = t(4, 2).requires_grad_(), {"views": Ragged(blocks=2), "rows": Ragged(index="rows", column=0)}
    shards = bm.split({"views": x, "rows": torch.cat([torch.tensor([[0], [0], [0], [1]]), x], 1)}, 2, dims=dims)
    (shards[1]["views"].sum() + bm.concat(shards, dims=dims)["rows"][3].sum()).backward()
    assert x.grad[:, 0].tolist() == [0, 1, 0, 2]


def test_a_rule_that_was_pickled_with_three_fields_loads():
    old = Ragged(offsets="at")
    for name in ("ends", "each", "blocks", "column"):
        del vars(old)[name]
    loaded = pickle.loads(pickle.dumps(old))
    assert (loaded, repr(loaded)) == (Ragged(offsets="at"), "Ragged(offsets='at')")
    assert bm.batch_size({"x": t(5), "at": [0, 2, 5]}, dims={"x": loaded}) == 2


@pytest.mark.parametrize("rule", [{"each": 2}, {"blocks": 2}, {"ends": ["at", 0]}, {"index": "x", "column": 1}])
def test_each_form_can_be_given_as_data(rule):
    batch = {"x": torch.tensor([[5, 0], [6, 0], [7, 1], [8, 1]]), "at": ([2, 4],), "y": t(2)}
    assert Rules({"dims": {"x": rule}}).splitting.batch_size(batch) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        *({}, {"index": "a", "lengths": "b"}, {"index": t(2)}, {"offsets": len}),
        *({"each": 0}, {"blocks": "a"}, {"each": True}, {"column": 0}, {"ends": "a", "column": 0}),
    ],
)
def test_it_takes_exactly_one_form(arguments):
    with pytest.raises(bm.BatchMoveError, match="Ragged"):
        Ragged(**arguments)


@pytest.mark.parametrize(
    "batch",
    [
        {"inputs": t(4, 9), "supervisions": {"sequence_idx": torch.arange(4)}},
        {"img": t(4, 9), "boxes": t(4, 4), "batch_idx": torch.tensor([0.0, 0, 1, 3])},
        {"y": t(4), "text": t(4), "offsets": torch.tensor([0, 2, 2, 3])},
        {"img": t(4, 9), "boxes": t(4, 4), "image_idx": torch.tensor([0, 0, 0, 3])},
        {"img": t(4, 9), "boxes": t(4, 4), "batch_idx": [3, 0, 0, 1]},
        {"x": t(4), "batch_idx": torch.arange(4, device="meta")},
    ],
)
def test_an_index_with_no_rule_is_refused_where_the_sizes_agree_by_chance(batch):
    assert bm.batch_size(batch) == 4
    with pytest.raises(bm.BatchMoveError, match=r"Ragged\((index|offsets)="):
        bm.split(batch, 2)


@pytest.mark.parametrize(
    "batch",
    [
        {"x": t(4), "batch_idx": torch.tensor([70, 2, 9, 4])},
        {"x": t(4), "offsets": torch.tensor([0, 1600, 3200, 4800])},
        {"x": t(4), "sample_idx": torch.tensor([0, 1, 2, 3])},
        {"x": t(1, 4), "position_ids": torch.tensor([[0, 0, 0, 1]])},
    ],
)
def test_a_name_alone_is_no_reason_to_refuse(batch):
    assert_same(bm.concat(bm.split(batch, 2)), batch)


@pytest.mark.parametrize(
    "batch",
    [
        {"ids": t(7), "cu_seqlens": [0, 2, 7]},
        {"ids": t(7), "offset": [2, 7]},
        {"ids": t(1, 7), "seq_lens": [2, 5]},
        {"ids": t(1, 7), "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3, 4]])},
        {"pos": t(7, 3), "batch": torch.tensor([0, 0, 1, 1, 1, 1, 1])},
    ],
)
def test_flat_rows_are_not_counted_as_samples_where_the_batch_shows_their_samples(batch):
    with pytest.raises(bm.BatchMoveError, match=r"(?s)shows 2 in it.*infer_dims"):
        bm.batch_size(batch)
