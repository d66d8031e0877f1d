import copy
import inspect
import math
import multiprocessing
import os
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import batchmove as bm
from batchmove._loaders.base import tracker_of
from tests.helpers import ROOT, assert_same, graph, notes, t, text_dataset


def rows(loader):
    return [batch.tolist() for batch in loader]


def flat(batches):
    return [row for batch in batches for row in batch]


def skewed(count, spread=1.0):
    return 1 + np.random.default_rng(0).lognormal(3.5, spread, count).astype(int)


class Logged:
    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        self.loaded.append(row)
        return row


class Pids:
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return row, os.getpid()


@given(st.integers(0, 400), st.integers(1, 64), st.sampled_from(["size", "buckets", "budget", "both"]), st.data())
def test_law_each_sample_once_in_equal_steps_and_within_the_limits(size, world_size, kind, draw):
    lengths = None if kind == "size" else np.minimum(skewed(size), 200) - 1
    batch_size = None if kind == "budget" else draw.draw(st.integers(1, 20))
    max_tokens = draw.draw(st.integers(200, 900)) if kind in ("budget", "both") else None
    options = {"lengths": lengths, "max_tokens": max_tokens, "shuffle": draw.draw(st.booleans())}
    shares, epoch = [], draw.draw(st.integers(0, 3))
    for rank in range(world_size):
        loader = bm.DatasetLoader(range(size), batch_size, rank=rank, world_size=world_size, **options)
        loader.set_epoch(epoch)
        shares.append(loader.rows())
    assert rows(loader) == shares[-1] and {len(share) for share in shares} == {len(loader)}
    batches = flat(shares)
    assert set(flat(batches)) == set(range(size)) and len(flat(batches)) == max(size, len(batches))
    assert all(1 <= len(batch) <= (batch_size or size) for batch in batches)
    assert max_tokens is None or all(len(batch) * lengths[batch].max() <= max_tokens for batch in batches)


@pytest.mark.parametrize("drop_last", [False, True])
def test_unshuffled_on_one_rank_it_is_a_dataloader(drop_last):
    dataset = TensorDataset(t(11, 3), torch.arange(11))
    ours, torchs = (kind(dataset, 4, drop_last=drop_last) for kind in (bm.DatasetLoader, DataLoader))
    assert_same(list(ours), list(torchs))
    assert (len(ours), ours.batch_size, ours.num_workers, ours.dataset) == (len(torchs), 4, 0, dataset)


@pytest.mark.parametrize("options", [{"batch_size": 32}, {"max_tokens": 4096}, {"max_tokens": 30_000}], ids=str)
@pytest.mark.parametrize("world_size", [1, 8])
def test_padding_is_under_a_tenth_and_the_batches_change_each_epoch(options, world_size):
    lengths = np.minimum(skewed(20_000), 2000)
    ranks = [
        bm.DatasetLoader(range(20_000), lengths=lengths, shuffle=True, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    batches = flat(loader.rows() for loader in ranks)
    assert lengths.sum() > 0.9 * sum(len(batch) * lengths[batch].max() for batch in batches)
    longest = [lengths[batch].max() for batch in ranks[0].rows()]
    assert longest not in (sorted(longest), sorted(longest, reverse=True))
    for loader in ranks:
        loader.set_epoch(1)
    later = flat(loader.rows() for loader in ranks)
    assert len(set(map(frozenset, batches)) & set(map(frozenset, later))) < len(later) / 2


def padding(batches, lengths):
    return 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches)


def everyones_batches(lengths, world_size, epoch, **options):
    loaders = [
        bm.DatasetLoader(range(len(lengths)), lengths=lengths, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders:
        loader.set_epoch(epoch)
    return flat(loader.rows() for loader in loaders)


@pytest.mark.parametrize(("count", "spread", "world_size"), [(2000, 1.5, 64), (5003, 2, 8)])
def test_the_room_in_an_epochs_steps_goes_to_the_longest_rows(count, spread, world_size):
    lengths = skewed(count, spread)
    first, second = (everyones_batches(lengths, world_size, epoch, batch_size=16, shuffle=True) for epoch in (0, 1))
    assert len(first) == math.ceil(count / 16 / world_size) * world_size
    assert max(padding(first, lengths), padding(second, lengths)) < 0.1
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 2


@pytest.mark.parametrize("count", range(280, 400, 8))
def test_shuffling_does_not_take_the_padding_over_a_tenth(count):
    lengths = np.random.default_rng(count).integers(1000, 50_000, count)
    longest_first = np.argsort(-lengths)
    floor = padding(np.split(longest_first, range(32, count, 32)), lengths)
    assert floor > 0.099 or padding(everyones_batches(lengths, 1, 0, batch_size=32, shuffle=True), lengths) < 0.1


def test_a_budget_is_filled():
    lengths = np.minimum(skewed(20_000, 0.5), 500)
    assert len(bm.DatasetLoader(range(20_000), max_tokens=2048, lengths=lengths)) < 1.1 * lengths.sum() / 2048


def test_drop_last_gives_full_batches_and_drops_other_rows_each_epoch():
    options = {"lengths": range(50), "shuffle": True, "drop_last": True, "world_size": 3}
    ranks = [bm.DatasetLoader(range(50), 4, rank=rank, **options) for rank in range(3)]
    epochs = [flat(map(rows, ranks)) for _ in range(4)]
    assert all([len(batch) for batch in epoch] == [4] * 12 and len(set(flat(epoch))) == 48 for epoch in epochs)
    assert set(flat(flat(epochs))) == set(range(50))


def test_a_row_over_the_budget_is_named_and_gets_a_batch_of_its_own():
    with pytest.warns(bm.BatchMoveWarning, match="row 1. Each"):
        assert rows(bm.DatasetLoader(range(3), max_tokens=8, lengths=[4, 9, 4])) == [[1], [0, 2]]


def test_a_rank_loads_only_its_own_samples_and_a_resume_only_those_that_are_left():
    def ranks(count):
        return [bm.DatasetLoader(Logged(101), 4, shuffle=True, rank=rank, world_size=count) for rank in range(count)]

    before, after = ranks(2), ranks(3)
    for loader in before:
        batches = iter(loader)
        assert flat(next(batches).tolist() for _ in range(5)) == loader.dataset.loaded
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
        assert flat(loader.rows()) == flat(rows(loader)) == loader.dataset.loaded
    assert sorted(flat(loader.dataset.loaded for loader in before + after)) == list(range(101))


def test_rows_are_those_of_the_epoch_that_is_running_or_has_just_run():
    loader = bm.DatasetLoader(range(9), 2, shuffle=True)
    assert loader.rows() == rows(loader) == loader.rows() != rows(loader) == loader.rows()
    resumed = bm.DatasetLoader(range(9), 2, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.rows() == rows(resumed) == rows(loader)


@pytest.mark.parametrize("collate_fn", [None, bm.PackedCollate()])
def test_persistent_workers_follow_each_epoch_a_peek_and_a_resume(collate_fn):
    options = {"shuffle": True, "seed": 0, "collate_fn": collate_fn}
    loader = bm.DatasetLoader(Pids(), 2, num_workers=2, persistent_workers=True, **options)
    alone, pids = bm.DatasetLoader(Pids(), 2, **options), set()
    for _ in range(2):
        seen = []
        for found, pid in loader:
            seen.append(found.tolist())
            pids.update(pid.tolist())
            if len(seen) == 2:
                state = loader.state_dict()
                with tracker_of(loader).aside():
                    next(iter(loader))
        assert seen == [found.tolist() for found, _ in alone]
    loader.load_state_dict(state)
    assert [found.tolist() for found, _ in loader] == seen[2:]
    assert len(pids) == 2 and os.getpid() not in pids
    del loader
    assert pids.isdisjoint(child.pid for child in multiprocessing.active_children())


@pytest.mark.parametrize("duplicate", [lambda loader: pickle.loads(pickle.dumps(loader)), copy.deepcopy, copy.copy])
def test_it_can_be_copied_at_any_moment(duplicate):
    options = {"lengths": lambda row: row % 5, "collate_fn": lambda rows: torch.tensor(rows) + 1, "shuffle": True}
    loader = bm.DatasetLoader(range(20), 3, num_workers=1, persistent_workers=True, **options)
    running = iter(loader)
    next(running)
    twin = duplicate(loader)
    assert twin.state_dict() == loader.state_dict() and rows(twin) == rows(loader)


def test_its_pickle_names_no_private_file():
    assert b"_loaders" not in pickle.dumps(bm.DatasetLoader(range(4), 2, lengths=[1] * 4))


@pytest.mark.parametrize("options", [{}, {"collate_fn": bm.PackedCollate(), "num_workers": 1}], ids=["plain", "packed"])
def test_graphs_are_collated_as_pyg_does(options):
    from torch_geometric.loader import DataLoader as GraphLoader

    for dataset in ([graph(n) for n in range(2, 7)], [(graph(n), n) for n in range(2, 7)]):
        assert_same(list(bm.DatasetLoader(dataset, 2, **options)), list(GraphLoader(dataset, 2)))


def test_a_hugging_face_dataset_with_a_column_of_lengths():
    import datasets

    table = datasets.Dataset.from_dict({"text": ["a", "c c c", "b b", "d d d"], "length": [1, 3, 2, 3]})
    loader = bm.DatasetLoader(table, max_tokens=6, lengths=table["length"])
    assert [batch["text"] for batch in loader] == [["c c c", "d d d"], ["b b", "a"]]
    with pytest.raises(bm.BatchMoveError, match="pass one split"):
        bm.DatasetLoader(datasets.DatasetDict(train=table), 2)


def test_a_torchtext_dataset():
    loader = bm.DatasetLoader(text_dataset(5), 2, collate_fn=lambda examples: [example.row for example in examples])
    assert list(loader) == [[0, 1], [2, 3], [4]]


def test_a_dataset_that_grows_or_is_replaced_is_seen():
    loader = bm.DatasetLoader(dataset := [1, 2], 2, lengths=int)
    assert rows(loader) == [[2, 1]]
    dataset += [3, 4]
    assert rows(loader) == [[4, 3], [2, 1]]
    loader.dataset = [8, 7, 6, 5]
    assert rows(loader) == [[8, 7], [6, 5]]


def test_a_bad_batch_names_its_rows_and_can_be_skipped():
    batches = iter(loader := bm.DatasetLoader([1, 2, 3, None, 5], 2))
    next(batches)
    with pytest.raises(RuntimeError, match="NoneType") as caught:
        next(batches)
    assert "rows 2, 3" in notes(caught.value) and loader.state_dict()["position"]["step"] == 1
    assert rows(batches) == [[5]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}], ids=["alone", "worker"])
def test_a_stop_iteration_from_the_data_does_not_end_the_epoch(options):
    loader = bm.DatasetLoader([[1], [], [3]], 1, collate_fn=lambda samples: next(iter(samples[0])), **options)
    with pytest.raises(bm.BatchMoveError, match="raised StopIteration") as caught:
        list(loader)
    assert "row 1" in notes(caught.value)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda values: np.array(values, np.float32)])
def test_lengths_may_be_any_sequence_of_whole_numbers(kind):
    assert rows(bm.DatasetLoader(range(4), 2, lengths=kind([1, 5, 0, 7]))) == [[3, 1], [0, 2]]


@pytest.mark.parametrize("bad", [-1, -0.5, math.nan, math.inf, None, "3", [3], 10**30, t(2)], ids=repr)
@pytest.mark.parametrize("as_function", [False, True])
def test_a_bad_length_names_its_row(bad, as_function):
    lengths = [4, 2, bad, 1]
    with pytest.raises(bm.BatchMoveError, match="row 2,"):
        len(bm.DatasetLoader(range(4), 2, lengths=lengths.__getitem__ if as_function else lengths))


def test_an_error_in_the_lengths_function_names_its_row():
    with pytest.raises(TypeError) as caught:
        list(bm.DatasetLoader(["a", None], 2, lengths=len))
    assert "row 1" in notes(caught.value)


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        (iter([]), {}, "use IterableLoader"),
        (type("Stream", (IterableDataset,), {"__len__": lambda self: 1, "__iter__": None})(), {}, "use IterableLoader"),
        (DataLoader([1]), {}, "use IterableLoader"),
        ([1], {"batch_size": None}, "needs a batch_size"),
        ([1], {"batch_size": 0}, "batch_size must be"),
        ([1], {"max_tokens": 9}, "needs lengths"),
        ([1], {"lengths": "length"}, "sequence"),
        ([1, 2], {"lengths": [1]}, "row 1 has none"),
        ([1], {"on_error": "ignore"}, "on_error must be one of"),
        ([1], {"workers": 2}, "num_workers"),
        ([1], {"persistent_workers": True}, "num_workers > 0"),
        ([1], {"in_order": False}, "in_order"),
    ],
)
def test_bad_arguments_are_named(dataset, options, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        bm.DatasetLoader(dataset, **{"batch_size": 2} | options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dataset": range(10), "lengths": range(10)}, "number of samples"),
        ({"lengths": [1] * 9}, "the lengths"),
        ({"lengths": None}, "has lengths"),
        ({"batch_size": 3}, "batch_size"),
        ({"shuffle": True}, "shuffle"),
    ],
)
def test_a_state_from_other_data_or_settings_is_refused(change, cause):
    options = {"dataset": range(9), "batch_size": 2, "lengths": range(9)}
    next(iter(loader := bm.DatasetLoader(**options)))
    with pytest.raises(bm.BatchMoveError, match=cause):
        bm.DatasetLoader(**options | change).load_state_dict(loader.state_dict())


TOKENS = [[7] * (9 + row % 60) for row in range(200)]


def pad(texts):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)


@pytest.mark.parametrize("field", ["input_ids", 0])
@pytest.mark.parametrize("is_listed", [False, True])
def test_lengths_that_count_a_rows_fields_are_refused_with_the_cure(field, is_listed):
    dataset = [(text, 0) if field == 0 else {"label": 0, field: text} for text in TOKENS]
    with pytest.raises(bm.BatchMoveError, match=re.escape(f"len(row[{field!r}])")):
        len(bm.DatasetLoader(dataset, max_tokens=256, lengths=list(map(len, dataset)) if is_listed else len))


def test_a_budget_that_a_batch_of_tokens_far_exceeds_is_refused_but_features_may_have_any_unit():
    options = {"max_tokens": 64, "lengths": lambda text: len(text) // 8}
    with pytest.raises(bm.BatchMoveError, match=r"max_tokens is 64, but a batch of 8 rows has 544 tokens"):
        list(bm.DatasetLoader(TOKENS, collate_fn=pad, **options))
    assert sum(map(len, bm.DatasetLoader(TOKENS, collate_fn=lambda texts: pad(texts).float(), **options))) == 200
    for rows_of_one_length in ([[1, 2]] * 4, [["a", "b"]] * 4):
        assert len(bm.DatasetLoader(rows_of_one_length, max_tokens=4, lengths=len)) == 2


def test_lengths_that_count_channels_are_refused():
    with pytest.raises(bm.BatchMoveError, match=r"row.shape\[-1\]"):
        len(bm.DatasetLoader([torch.ones(1, 9 + row) for row in range(9)], max_tokens=64, lengths=len))


def test_it_reads_as_a_dataloader_and_the_manual_has_each_argument():
    options = {"num_workers": 1, "collate_fn": list, "timeout": 60, "worker_init_fn": abs, "prefetch_factor": 3}
    ours, theirs = (kind[int](range(9), 2, False, [4, 2, 1], **options) for kind in (bm.DatasetLoader, DataLoader))
    arguments = list(inspect.signature(DataLoader).parameters)
    for name in set(arguments) - {"shuffle", "sampler", "batch_sampler"}:
        assert getattr(ours, name) == getattr(theirs, name), name
    assert list(ours.sampler) == theirs.sampler and list(ours.batch_sampler) == list(theirs.batch_sampler)
    assert len(iter(ours)) == 2 and list(ours) == [[4, 2], [1]]
    table = (ROOT / "docs/loaders.md").read_text().partition("### From a DataLoader")[2].partition("###")[0]
    assert [name for name in arguments if f"`{name}`" not in table] == []


def test_workers_can_be_turned_off_and_on_again_whatever_their_options():
    options = {"persistent_workers": True, "prefetch_factor": 3, "timeout": 60, "multiprocessing_context": "fork"}
    loader = bm.DatasetLoader(range(4), 2, num_workers=1, **options)
    loader.num_workers = 0
    assert rows(loader) == [[0, 1], [2, 3]]
    loader.num_workers = 1
    assert (loader.persistent_workers, loader.prefetch_factor) == (True, 3)


@pytest.mark.parametrize("size", [10**10, 2**63 - 1])
def test_an_endless_dataset_is_refused_unless_a_sampler_draws_from_it(size):
    with pytest.raises(bm.BatchMoveError, match="the limit is 4,294,967,296"):
        len(bm.DatasetLoader(range(size), 2))
    assert [batch.tolist() for batch in bm.DatasetLoader(range(size), 2, sampler=[size - 1, 0])] == [[size - 1, 0]]
