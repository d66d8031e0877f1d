import copy
import cProfile
import pickle
import random
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

import batchmove as bm
from batchmove._split import contract
from tests.helpers import ROOT, Plain, assert_same, graph, t
from tests.split.families import FAMILIES, sample

SIXTEEN = range(16)
# For each rule, a batch that it alone settles, and the number of samples.
BY_RULE = {
    "unlike_items": ([t(3, 4), t(3), t(3, 2, 2)], 3),
    "records": ([(t(3, 8, 8), n) for n in range(4)], 4),
    "plain_values": ({"x": t(2), "ids": ["a", "b"]}, 2),
    "neighbours": ({"images": [t(3, 8, 8)] * 4, "prompts": list("abcd")}, 4),
    "tuples_and_pairs": ([t(2, 5, 5)], 2),
    "lists_of_lists": ({"y": t(2), "boxes": [[t(1), t(3)], [t(4), t(5)]]}, 2),
    "few_against_many": ({"views": [t(16, 3), t(16, 3), t(16, 3)]}, 16),
}
TIE_BREAKERS = [rule.__name__ for rule in contract.TIE_BREAKERS]


@pytest.mark.parametrize("rule", ["unlike_items", *TIE_BREAKERS])
def test_each_rule_settles_a_batch_that_the_others_do_not(rule, monkeypatch):
    batch, size = BY_RULE[rule]
    assert len(bm.split(batch, 99)) == size
    monkeypatch.setattr(contract, "TIE_BREAKERS", [other for other in contract.TIE_BREAKERS if other.__name__ != rule])
    if rule == "unlike_items":
        monkeypatch.setattr(contract, "is_alike", lambda part: True)
    with pytest.raises(bm.BatchMoveError, match="two ways"):
        bm.split(batch, 99)


@pytest.mark.parametrize(
    "batch",
    [
        (t(7, 4), t(9, 4)),
        [t(7, 4), t(9, 4)],
        (t(16), t(500), t(16)),
        ({"ids": t(16, 12)}, {"ids": t(64, 50)}),
        [{"ids": t(16, 12)}, {"ids": t(64, 50)}],
    ],
)
def test_inputs_and_targets_that_disagree_are_an_error_and_not_a_few_samples(batch, monkeypatch):
    with pytest.raises(bm.BatchMoveError, match=r"'0.*' has \d+ rows, but '1.*' has"):
        bm.batch_size(batch)
    monkeypatch.setattr(contract, "inputs_and_targets", lambda *_: False)
    assert bm.batch_size(batch) == len(batch)


def test_each_rule_has_a_row_in_the_manual():
    page = (ROOT / "docs/splitting.md").read_text().lower()
    names = ["unlike_items", "inputs_and_targets", *TIE_BREAKERS]
    assert [name for name in names if f"| {name.replace('_', ' ')} |" not in page] == []


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=6)
@given(st.integers(0, 999), st.sampled_from([8, 16]), st.integers(1, 5))
def test_law_an_epoch_through_one_mover_is_cut_by_sample(family, seed, full, last):
    collate, mover, numbers = FAMILIES[family], bm.Mover(), random.Random(seed)
    for size in (full, last):
        samples, half = [sample(numbers, n) for n in range(size)], (size + 1) // 2
        wanted, batch = [collate(part) for part in (samples[:half], samples[half:]) if part], collate(samples)
        assert mover.batch_size(batch) == size
        assert_same(mover.split(batch, 2), wanted)
        assert_same([mover.concat(mover.split(batch, 2)), mover.concat(wanted)], [batch, batch])


@pytest.mark.parametrize("size", [1, 2, 3, 4, 32])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: [t(n, 5), t(n, 5)],
        lambda n: (t(n, 7), t(n, 9)),
        lambda n: [t(n, 3, 4, 4), torch.arange(n), ("name",) * n],
        lambda n: ({"ids": t(n, 2), "task": "a"}, {"ids": t(n, 3), "task": "b"}),
        lambda n: [{"ids": t(n, 2), "modality": "text"}, {"ids": t(n, 3), "modality": "text"}],
        lambda n: [{"x": t(n, 3, 4, 4), "labelled": True}, {"x": t(n, 3, 4, 4), "labelled": False}],
        lambda n: tuple(t(n, width) for width in (17, 6, 1, 17, 4, 2, 3)),
        lambda n: [t(n, 4), t(n, 4), t(n)],
        lambda n: {"hidden": tuple(t(n, 3, 4) for _ in range(13))},
        lambda n: {"x": t(n, 2), "ids": tuple(range(5, 5 + n)), "graph_id": torch.arange(n)},
        lambda n: {"state": (t(n, 4), t(n)), "y": t(n)},
        lambda n: {"x": t(n, 2), "idx": torch.arange(n), "sample_index": torch.arange(n), "lengths": torch.ones(n)},
    ],
)
def test_ordinary_batches_are_never_refused(make, size):
    assert bm.batch_size(make(size)) == size
    assert_same(bm.concat(bm.split(make(size), 2)), make(size))


CHATS = [{"label": n, "turns": [{"text": f"question {n}"}, {"text": f"answer {n}"}]} for n in range(2)]
IN_DOUBT = {
    "stereo or two views": {"waves": [t(2, 30), t(2, 40)], "labels": t(2)},
    "three images or three views": ([t(3, 4, 4), t(3, 4, 4) + 1, t(3, 4, 4) + 2], t(3)),
    "clips or crops": [t(3, 2, 4, 4) + n for n in range(8)],
    "pairs or collated pairs": {"x": t(2), "pairs": [("q0", "a0"), ("q1", "a1")]},
    "two pairs or two columns": [("q0", "a0"), ("q1", "a1")],
    "collated chats": default_collate(CHATS),
    "a size": {"x": t(2), "size": (224, 192)},
    "two domains or two clips": [{"x": t(16, 4), "name": "a"}, {"x": t(16, 4), "name": "b"}],
    "two images with one label": [(t(3, 4, 4), 7), (t(3, 4, 4) + 1, 7)],
    "a tuple of records": tuple({"image": t(3, 8, 8), "label": n} for n in range(4)),
    "four cameras or four clips": {"y": t(4), "cameras": [{"x": t(4, 3, 2, 2) + n, "name": f"c{n}"} for n in range(4)]},
    "spectrograms or fields": [t(80, 20 + n) for n in range(8)],
    "a few spectrograms": {"mel": [t(80, 20 + n) for n in range(3)]},
    "the state of an RNN": {"x": t(2, 7), "state": (t(1, 2, 8), t(1, 2, 8))},
    "three pairs or three columns": [[t(n), t(n + 1)] for n in (2, 4, 6)],
}


@pytest.mark.parametrize("name", IN_DOUBT)
def test_a_doubt_is_an_error_with_a_rule_for_each_reading(name):
    with pytest.raises(bm.BatchMoveError, match=r"(?s)two ways.*infer_dims") as caught:
        bm.split(IN_DOUBT[name], 2)
    one, other = (
        bm.split(IN_DOUBT[name], 2, dims=eval(rule)) for rule in re.findall(r"dims=(\{.*?\})", str(caught.value))
    )
    with pytest.raises(AssertionError):
        assert_same(one, other)


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ([graph(3), graph(3)], 2),
        ([t(4, 5), t(4, 5), t(4, 5)], 4),
        ([t(3, 4, 4) + n for n in range(8)], 8),
        ([t(8, 20 + n) for n in range(8)], 8),
        ([(f"q{n}", f"a{n}") for n in SIXTEEN], 16),
        ([[n] * 16 for n in SIXTEEN], 16),
        ([(t(n + 1), t(n + 2)) for n in SIXTEEN], 16),
        ([tuple(t(channels, 4 + n, 4) for n in range(4)) for channels in (3, 1)], 4),
        ([[["a"], ["b", "c"], []], [[1], [2, 3], []]], 3),
        ([[[1, 2], [3], [4, 5, 6], [7]], [[1], [2, 3], [4], [5, 6]]], 4),
        ([(graph(3), t(1)) for _ in range(4)], 4),
        ([(graph(3), graph(4)) for _ in range(3)], 3),
        ([(graph(3),) * 4, (graph(4),) * 4], 4),
        (([t(3, 4, 4)] * 3, [t(n, 4) for n in (1, 2, 5)]), 3),
        ({"pair": tuple([f"{side}{n}" for n in SIXTEEN] for side in "qa")}, 16),
        ({"views": [t(16, 4)] * 2, "captions": [[f"{view}{n}" for n in SIXTEEN] for view in "ab"]}, 16),
        ({"frames": [t(16, 3, 4, 4) for _ in range(8)], "labels": list(SIXTEEN)}, 16),
        ({"levels": [t(16, 3, side, side) for side in (8, 4, 2)]}, 16),
        ({"ids": t(4, 5), "images": [[t(3, 4, 4)], [], [t(3, 4, 4), t(3, 4, 4)], []]}, 4),
        ({"ids": t(2, 5), "media": [t(3, 4, 4), t(7, 3, 4, 4)]}, 2),
    ],
)
def test_batches_that_resemble_another_kind(batch, size):
    shards = bm.split(batch, size)
    assert bm.batch_size(batch) == len(shards) == size
    assert_same(bm.concat(shards), batch)


def test_time_major_tokens_with_their_lengths_are_not_two_samples():
    with pytest.raises(bm.BatchMoveError, match=r"'text.0' has 7 rows, but 'text.1' has 2"):
        bm.split({"text": (t(7, 2), t(2)), "y": t(2)}, 2)


def test_one_constant_tuple_in_every_shard_is_still_per_sample():
    assert bm.concat([{"x": t(2), "language": ("en", "en")} for _ in range(2)])["language"] == ("en",) * 4


def test_counting_is_refused_only_if_the_size_is_in_doubt():
    assert bm.batch_size(IN_DOUBT["stereo or two views"]) == 2
    with pytest.raises(bm.BatchMoveError, match="two ways"):
        bm.batch_size(IN_DOUBT["clips or crops"])


def test_a_mover_remembers_and_the_plain_functions_and_other_movers_do_not():
    full, last, mover = [t(5), t(7), t(9)], [t(9), t(9)], bm.Mover()
    assert [mover.batch_size(full), bm.batch_size(full), bm.batch_size(full, keep=[])] == [3, 3, 3]
    assert mover.batch_size(last) == 2
    assert [bm.batch_size(last), bm.batch_size(last, keep=[]), bm.Mover().batch_size(last)] == [9, 9, 9]
    assert pickle.loads(pickle.dumps(mover)).batch_size(last) == 9


def test_what_was_learnt_gives_way_to_a_batch_that_it_does_not_fit():
    mover = bm.Mover()
    assert mover.batch_size({"parts": [t(5), t(7), t(9)], "y": t(3)}) == 3
    assert mover.batch_size({"parts": [t(6), t(6)], "y": t(6)}) == 6
    assert mover.batch_size({"other": [t(4), t(4)]}) == 4


@pytest.mark.parametrize("carry", [lambda shard: bm.move(shard, "meta"), copy.deepcopy])
def test_copies_of_shards_are_not_joined_in_another_way_in_silence(carry):
    with pytest.raises(bm.BatchMoveError, match="two ways"):
        bm.concat([carry(shard) for shard in bm.split([t(3), t(7), t(5)], 3)])


def test_a_loaders_batches_of_one_tensor_are_joined():
    assert_same(bm.concat([[part] for part in t(10).split(4)]), [t(10)])


def test_concat_does_not_depend_on_other_splits():
    batch = {"y": t(2), "rest": [["a", "b"]]}
    shards = bm.split(batch, 2)
    for _ in range(300):
        bm.split({"y": t(2), "rest": [["c", "d"]]}, 2)
    assert_same(bm.concat(shards), batch)


def test_concat_goes_by_the_latest_split_of_a_datasets_own_tensors():
    images = [t(3, 4, 4) + n for n in range(2)]
    bm.split((images, [t(5), t(7)]), 2)
    batch = (images, [t(2, 5)])
    assert_same(bm.concat(bm.split(batch, 2)), batch)


def test_samples_that_lead_through_their_corpus_are_cut():
    corpus = [Plain(vector=t(3), following=None)]
    for _ in range(400):
        corpus.insert(0, Plain(vector=t(3), following=corpus[0]))
    assert bm.split(corpus[:4], 2) == [corpus[:2], corpus[2:4]]


def test_sentences_whose_tokens_have_vectors_of_one_width_are_samples():
    batch = [
        Plain(tokens=[Plain(form=word, vector=t(6), start=ord(word)) for word in text.split()])
        for text in ("a b", "c d", "e f")
    ]
    assert bm.split(batch, 3) == [[sentence] for sentence in batch]


UNRELATED = {
    "another width": ([t(n, 80) for n in (5, 7, 9)], [t(32, 10), t(32, 4)], 32),
    "other channels": ([t(8, 20 + n) for n in SIXTEEN], [t(32, 10), t(32, 10)], 32),
    "another dtype": ([t(n).long() for n in (5, 7, 9)], [t(32), t(32)], 32),
    "other records": ([{"x": t(n)} for n in (5, 7, 9)], [{"ids": t(32, 4)}, {"ids": t(32, 6)}], 32),
    "samples, then batches": ([(t(3, 4), n) for n in SIXTEEN], [(t(32, 4), t(32)), (t(32, 4), t(32))], 32),
    "texts": ([(f"q{n}", f"a{n}") for n in SIXTEEN], [tuple("abcdefgh"), tuple("ijklmnop")], 8),
    "words": ([["a"] * (n + 1) for n in SIXTEEN], [list("abcdefgh"), list(range(8))], 8),
    "fields, then samples": ([t(32, 10), t(32)], [t(8, 20 + n) for n in SIXTEEN], 16),
    "batches, then samples": ([(t(32, 4), t(32))] * 3, [(t(3, 4), n) for n in range(3)], 3),
}


@pytest.mark.parametrize("name", UNRELATED)
def test_a_mover_does_not_read_a_bare_list_as_it_read_an_unrelated_one(name):
    (earlier, batch, size), mover = UNRELATED[name], bm.Mover()
    mover.split(earlier, 2)
    assert mover.batch_size(batch) == size
    assert_same(mover.split(batch, 2), bm.split(batch, 2))


def test_an_axis_that_varies_only_between_batches_is_still_remembered():
    mover = bm.Mover()
    for width in (4, 6):
        mover.batch_size([t(n, width) for n in (5, 7, 9)])
    assert mover.batch_size([t(5, 8)]) == 1


WIDE = {
    "lists of fields": lambda n: {f"k{i}": list(t(4, 4, 2)) for i in range(n)} | {"y": list("abcd")},
    "offsets": lambda n: {f"k{i}_offsets": t(4).long() * 3 + 1 for i in range(n)},
}


@pytest.mark.parametrize("make", WIDE.values(), ids=WIDE)
def test_the_work_for_a_batch_with_many_keys_grows_with_their_number(make):
    def calls(batch):
        with cProfile.Profile() as profile:
            assert bm.batch_size(batch) == 4
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(make(400)) < 20 * calls(make(40))  # earlier tests may have cached the keys of just one
    assert calls(make(400)) < 12 * calls(make(40))  # now both are cached
