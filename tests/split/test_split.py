import numpy as np
import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch.nn.utils import rnn
from torch.utils.data import default_collate

import batchmove as bm
from tests.helpers import Frozen, Plain, Rows, assert_same, t
from tests.strategies import sized_batches


def split_unless_in_doubt(batch, parts):
    try:
        return bm.split(batch, parts)
    except bm.BatchMoveError as error:
        assume("two ways" not in str(error))
        raise


@given(sized_batches(), st.integers(1, 7))
@example(({"y": t(2), "rest": [[["a", "b"]]]}, 2), 2)
def test_law_concat_undoes_split_and_no_shard_is_empty(sized, parts):
    batch, size = sized
    shards = split_unless_in_doubt(batch, parts)
    sizes = [len(shard["y"]) for shard in shards]
    assert bm.batch_size(batch) == sum(sizes) == size and len(shards) == min(parts, size)
    assert max(sizes) - min(sizes) <= 1 <= min(sizes)
    assert_same(bm.concat(shards), batch)


SAMPLES = {
    "a pair": lambda i: (t(3) + i, i),
    "two alike": lambda i: (t(2) + i, t(2) - i),
    "with a string": lambda i: (t(2) + i, f"id{i}"),
    "strings only": lambda i: (f"text{i}", f"label{i}"),
    "views": lambda i: {"views": [t(3) + i, t(3) - i], "id": f"id{i}", "y": i},
    "two dicts": lambda i: ({"ids": t(2) + i}, {"ids": t(2) - i}),
    "lists of strings": lambda i: {"x": t(3) + i, "tags": [f"a{i}", f"b{i}"]},
    "lists of dicts": lambda i: {"x": t(3) + i, "views": [{"image": t(5) + i}, {"image": t(5) - i}]},
    "nested": lambda i: ((t(3) + i, t(4) + i), ({"id": i}, {"id": -i})),
}


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_shard_is_what_default_collate_gives_for_its_samples(sample, size):
    samples = [SAMPLES[sample](i) for i in range(size)]
    mover = bm.Mover()
    mover.split(default_collate([SAMPLES[sample](i) for i in range(8)]), 2)  # two views of two samples are in doubt
    shards = mover.split(default_collate(samples), size)
    assert_same(shards, [default_collate([one]) for one in samples])
    assert_same(bm.concat(shards), default_collate(samples))


COLLATES = {
    "zipped": lambda samples: tuple(zip(*samples, strict=True)),
    "lists": lambda samples: tuple(map(list, zip(*samples, strict=True))),
    "dict": lambda samples: {"images": [s[0] for s in samples], "targets": [s[1] for s in samples]},
    "stacked": lambda samples: (torch.stack([s[0][:, :4] for s in samples]), [s[1] for s in samples]),
    "as they come": list,
}


@pytest.mark.parametrize("collate", COLLATES)
@pytest.mark.parametrize("boxes", [[5], [1, 4], [2, 2], [3, 3], [1, 1], [3, 0, 2], [3, 3, 3, 3], [2, 1, 2, 5]])
def test_detection_batches_are_cut_by_image(collate, boxes):
    samples = [(t(3, 4 + i, 5), {"boxes": t(n, 4), "labels": t(n), "id": i}) for i, n in enumerate(boxes)]
    make = COLLATES[collate]
    if (collate, set(boxes)) == ("as they come", {3}):
        assert bm.batch_size(make(samples), dims={"": 0}) == len(boxes)  # everything has 3 rows
        return
    shards = bm.split(make(samples), 8)
    assert_same(shards, [make([sample]) for sample in samples])
    assert_same(bm.concat(shards), make(samples))


def test_ragged_images_beside_captions():
    batch = {"images": [t(3, 4, 4), t(3, 5, 4)], "captions": ["a", "b"]}
    assert_same(bm.split(batch, 2)[1], {"images": [t(3, 5, 4)], "captions": ["b"]})


def test_a_bare_ragged_list_comes_back_as_a_list():
    assert_same(bm.concat(bm.split([t(3), t(7), t(5)], 3)), [t(3), t(7), t(5)])


def test_dims_override_the_rule():
    batch = {"y": t(2), "images": [t(2), t(2) + 5], "state": (t(1, 2), t(1, 2)), "names": ["a", "b"], "table": t(9)}
    dims = {"images": 0, "state": 1, "names": None, "table": None}
    shards = bm.split(batch, 2, dims=dims)
    assert_same(shards[1], batch | {"y": t(2)[1:], "images": [t(2) + 5], "state": (t(1, 2)[:, 1:],) * 2})
    assert_same(bm.concat(shards, dims=dims), batch)


def test_what_has_no_rows_goes_to_every_shard():
    shared = {"rate": 0.5, "step": torch.tensor(3), "mask": None, "classes": ["a", "b"], "config": Plain(k=1)}
    shards = bm.split({"x": t(4), **shared}, 2)
    assert all(shard[key] is value for shard in [*shards, bm.concat(shards)] for key, value in shared.items())


def test_one_batch_twice():
    batch = {"x": t(2), "ids": ["a", "b"]}
    assert bm.concat([batch, batch])["ids"] == ["a", "b", "a", "b"]


def test_kept_parts_are_still_split():
    shard = bm.scatter({"x": t(4), "lengths": t(4)}, ["cpu", "meta"], keep=["lengths"])[1]
    assert shard["x"].is_meta and shard["lengths"].tolist() == [2, 3]


@pytest.mark.parametrize(
    "rows",
    [
        t(5, 2).to_sparse(),
        t(5, 2).to_sparse_csr(),
        torch.nested.nested_tensor([t(n) for n in range(1, 6)], layout=torch.jagged),
        torch.nested.nested_tensor([t(n, 2, 3) for n in range(1, 6)], layout=torch.jagged).transpose(1, 2),
        np.arange(10).reshape(5, 2),
        rnn.pack_sequence([t(n) for n in (5, 4, 4, 2, 1)]),
        rnn.pack_sequence([t(n, 2) for n in (1, 4, 2, 4, 3)], enforce_sorted=False),
    ],
    ids=["coo", "csr", "nested", "nested by head", "array", "packed", "packed unsorted"],
)
def test_rows_of_every_layout(rows):
    shards = bm.split(Frozen(rows, t(5)), 2)
    assert [bm.batch_size(shard.x) for shard in shards] == [3, 2]
    assert_same(bm.concat(shards).x, rows)
    assert_same(bm.concat(bm.split(rows, 5)), rows)


@pytest.mark.parametrize(
    ("layout", "blocks"),
    [(torch.sparse_csr, None), (torch.sparse_csc, None), (torch.sparse_bsr, (2, 2)), (torch.sparse_bsc, (2, 1))],
)
def test_a_stack_of_compressed_matrices_is_cut_between_them(layout, blocks):
    def sparse(dense):
        return dense.to_sparse(layout=layout, blocksize=blocks)

    dense = torch.stack([(torch.eye(4) * (n + 1)).roll(2 * n, 0) for n in range(5)])
    assert_same(bm.split(sparse(dense), 2), [sparse(dense[:3]), sparse(dense[3:])])
    assert_same(bm.concat(bm.split(sparse(dense), [1, 0, 4])), sparse(dense))
    with pytest.raises(bm.BatchMoveError, match="inside its matrices"):
        bm.split(sparse(dense), 2, dims={"": 1})
    with pytest.raises(bm.BatchMoveError, match="number of values"):
        bm.concat([sparse(dense), sparse(dense + 1)])


def test_a_packed_sequence_is_cut_by_sequence():
    packed = rnn.pack_sequence([t(1), t(3), t(2)], enforce_sorted=False)
    assert_same(rnn.unpack_sequence(bm.split(packed, 2)[0]), [t(1), t(3)])


def test_aliases_cycles_and_sets():
    batch = {"x": (x := t(4)), "labels": x, "set": {t(4), t(4) + 9}}
    batch["me"] = batch
    shards = bm.split(batch, 2)
    for result in [*shards, bm.concat(shards)]:
        assert result["x"] is result["labels"] and result["me"] is result
    assert sorted(item.tolist() for item in result["set"]) == [[0, 1, 2, 3], [9, 10, 11, 12]]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (
            {"tokens": t(32), "adjacency": t(500)},
            "cannot split this batch: 'tokens' has 32 rows, but 'adjacency' has 500 rows.\n"
            "To have the rules found for you, pass dims=infer_dims(collate_fn, samples).",
        ),
        ({"x": t(4), "y": t(4), "one": t(1)}, "'x' has 4 rows, but 'one' has 1 row"),
        ((t(7, 4), t(4)), "'0' has 7 rows, but '1' has 4 rows"),
        (
            {"a": {"x": t(4)}, "b": [{"x": t(5)}, t(5)], "c": t(6)},
            "'a.x' has 4 rows, but 'b' has 2 items, and 'c' has 6",
        ),
        ({"y": t(4), "ragged": [t(1), t(2), t(3)]}, "'ragged' has 3 items"),
        ({"a": ["x"], "b": ["x", "y"]}, "'a' has 1 item, but 'b' has 2 items"),
        ({"rate": 1}, "holds no tensor"),
        ({"x": t(0)}, "no samples"),
    ],
)
def test_sizes_that_disagree_name_both_paths_and_the_cure(batch, message):
    with pytest.raises(bm.BatchMoveError) as caught:
        bm.split(batch, 2)
    assert message in str(caught.value)


@pytest.mark.parametrize("parts", [0, -1, 1.5, True])
def test_parts_must_be_a_positive_integer(parts):
    with pytest.raises(bm.BatchMoveError, match="parts"):
        bm.split(t(2), parts)


@pytest.mark.parametrize(
    "batch",
    [
        [{"image": t(3, 4, 5), "id": 0}, {"image": t(3, 5, 5), "id": 1}],
        {"waves": [t(1, 40), t(1, 50)], "ids": ["a", "b"]},
    ],
)
def test_channels_are_not_mistaken_for_samples(batch):
    assert bm.batch_size(batch) == 2
    assert_same(bm.concat(bm.split(batch, 2)), batch)


@pytest.mark.parametrize("items", [list("abcd"), [t(1), t(2), t(3), t(5)]])
def test_a_list_and_its_attribute_are_both_cut(items):
    rows = Rows(items)
    rows.lengths, rows.name = t(4), "train"
    shards = bm.split({"x": t(4), "rows": rows}, 2)
    for batch, start in ((shards[1], 2), (bm.concat(shards), 0)):
        assert_same((batch["rows"], vars(batch["rows"])), (Rows(items[start:]), vars(rows) | {"lengths": t(4)[start:]}))


def test_a_per_sample_list_is_still_one_after_scatter():
    shards = bm.scatter({"x": t(2, 2), "rows": [t(1, 3), t(1, 3)]}, ["meta"] * 2)
    assert [row.shape for row in bm.concat(shards)["rows"]] == [(1, 3)] * 2


def test_block_sparse_rows():
    blocks = t(4, 4).to_sparse_bsr((2, 2))
    assert_same(bm.concat(bm.split(blocks, 2)), blocks)
    with pytest.raises(bm.BatchMoveError, match="blocks"):
        bm.split(blocks, 4)


def test_an_object_with_a_to_and_no_tensor_is_shared():
    class Optional(Plain):
        def to(self, device):
            return self

    part = Optional(x=None)
    assert bm.split([t(2), part], 2)[1][1] is part
