"""On one rank, but for the last test. tests/scripts has the several ranks."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import batchmove as bm
from tests.helpers import Frozen, assert_same, bucket, graph, t, text_dataset, torchrun

OUTPUTS = {
    "tensor": lambda rows: t(11, 2)[rows],
    "array": lambda rows: np.array(rows),
    "strings": lambda rows: [f"s{row}" for row in rows],
    "token lists": lambda rows: [list(range(row % 3)) for row in rows],
    "records": lambda rows: [{"row": row, "label": f"l{row}"} for row in rows],
    "tuple": lambda rows: (t(11, 2)[rows], torch.tensor(rows)),
    "dict": lambda rows: default_collate([{"x": t(2) + row, "name": f"s{row}"} for row in rows]),
    "dataclass": lambda rows: Frozen(torch.tensor(rows), [f"s{row}" for row in rows]),
}


@pytest.mark.parametrize("kind", OUTPUTS)
@pytest.mark.parametrize("batch_size", [1, 2, 3, 11])
def test_it_gives_what_one_step_over_the_whole_dataset_would(kind, batch_size):
    loader = bm.DatasetLoader(range(11), batch_size, shuffle=True)
    outputs = [OUTPUTS[kind](batch.tolist()) for batch in loader]
    assert_same(bm.collect(outputs, loader), OUTPUTS[kind](list(range(11))))


def test_graphs():
    dataset = [graph(nodes) for nodes in range(2, 9)]
    loader = bm.DatasetLoader(dataset, 3, shuffle=True)
    assert_same(bm.collect(list(loader), loader), next(iter(bm.DatasetLoader(dataset, 7))))


def test_time_major_outputs_of_a_torchtext_loader_are_padded():
    dataset = text_dataset()
    loader = bm.TorchtextLoader(bucket(dataset))
    result = bm.collect(({"ids": batch.text[0]} for batch in bm.Prefetcher(loader)), loader, dims={"ids": 1}, pad=1)
    ids = [torch.tensor([dataset.fields["text"].vocab.stoi[word] for word in example.text]) for example in dataset]
    assert_same(result, {"ids": pad_sequence(ids, padding_value=1)})


def test_the_result_holds_no_graph():
    loader, weight = bm.DatasetLoader(range(4), 4), torch.ones(1, requires_grad=True)
    assert not bm.collect([batch * weight for batch in loader], bm.Prefetcher(loader)).requires_grad


@pytest.mark.parametrize(
    ("outputs", "loader", "options", "cause"),
    [
        ([t(2)], bm.DatasetLoader(range(4), 2), {}, "given 1 output.*has 2 step"),
        ([t(1)], bm.DatasetLoader(range(2), 1), {}, "given 1 output.*has 2 step"),
        ([{"y": t(2), "loss": n} for n in (0.0, 9.0)], bm.DatasetLoader(range(4), 2), {}, "'loss': the shards differ"),
        ([{"y": t(2), "words": ["a"] * n} for n in (3, 5)], bm.DatasetLoader(range(4), 2), {}, "'words' has 8 items"),
        ([t(2), t(3)], bm.DatasetLoader(range(4), 2), {}, "3"),
        ([t(1), t(3)], bm.DatasetLoader(range(4), 2), {}, "stands for 2 samples"),
        ([1.0, 2.0], bm.DatasetLoader(range(4), 2), {}, "sample"),
        ([{"loss": torch.tensor(1.0)}] * 2, bm.DatasetLoader(range(4), 2), {}, "sample"),
        ([None, None], bm.DatasetLoader(range(4), 2), {}, "sample"),
        (None, bm.DatasetLoader(range(4), 2), {}, "spawns or forks.*BasePredictionWriter"),
        (t(4), bm.DatasetLoader(range(4), 2), {}, "must be a list"),
        ([], bm.DatasetLoader([], 2), {}, "nothing to collect"),
        ([t(2)], DataLoader(range(2), 2), {}, "Use a DatasetLoader"),
        ([t(2)], bm.DatasetLoader(range(2), 2), {"dst": 1}, "dst is 1"),
        ([t(2)], bm.DatasetLoader(range(4), 2, rank=0, world_size=2), {}, "cannot reach"),
    ],
)
def test_what_cannot_be_collected_is_named(outputs, loader, options, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        bm.collect(outputs, loader, **options)


@pytest.mark.parametrize("wrap", [lambda loader: loader, bm.Prefetcher])
def test_an_epoch_that_was_cut_short_gives_the_rows_that_ran(wrap):
    loader = wrap(bm.DatasetLoader(range(20), 2, shuffle=True, seed=0))
    outputs = list(itertools.islice(loader, 3))
    result, rows = bm.collect(outputs, loader, return_rows=True)
    assert result.tolist() == rows == sorted(torch.cat(outputs).tolist())
    with pytest.raises(bm.BatchMoveError, match=r"would move up.*return_rows=True"):
        bm.collect(outputs, loader)
    for wrong in (outputs[:2], (outputs * 4)[:10]):
        with pytest.raises(bm.BatchMoveError, match="has taken 3"):
            bm.collect(wrong, loader, return_rows=True)


def test_after_a_resume_the_outputs_from_before_it_may_be_given_or_not():
    loader, resumed = (bm.DatasetLoader(range(6), 2) for _ in range(2))
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    rest = list(resumed)
    assert bm.collect(rest, resumed, return_rows=True)[1] == [2, 3, 4, 5]
    assert bm.collect([first, *rest], resumed).tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "make",
    [
        lambda: bm.TorchtextLoader(
            bucket(text_dataset(texts=["a", "", "b c", "d"])), on_empty="skip", transform=lambda batch: batch.row
        ),
        lambda: bm.DatasetLoader(range(7), 4, shuffle=True, drop_last=True, seed=0),
    ],
)
def test_a_row_that_is_left_out_does_not_shift_the_others_in_silence(make):
    outputs = list(loader := make())
    result, rows = bm.collect(outputs, loader, return_rows=True)
    assert result.tolist() == rows == sorted(torch.cat(outputs).tolist())
    with pytest.raises(bm.BatchMoveError, match=f"row {min(set(range(7)) - set(rows))} has no output"):
        bm.collect(outputs, loader)


def test_a_row_that_a_sampler_draws_twice_has_one_entry():
    loader = bm.DatasetLoader(range(6), 2, sampler=[4, 1, 4, 4, 0])
    assert bm.collect([batch.tolist() for batch in loader], loader, return_rows=True) == ([0, 1, 4], [0, 1, 4])


def test_unsigned_vectors_are_put_in_order():
    loader = bm.DatasetLoader(range(5), 2, shuffle=True)
    assert bm.collect([rows.to(torch.uint16) for rows in loader], loader).tolist() == [0, 1, 2, 3, 4]


def test_steps_that_only_repeat_a_row_may_have_an_output_or_none():
    assert torchrun(2, "tests/scripts/collecting.py").count("is done") == 2


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": torch.utils.data.RandomSampler(range(10))}, {}])
def test_outputs_are_not_given_the_rows_of_the_next_epoch(order):
    loader = bm.DatasetLoader(range(10), 4, **order)
    outputs = list(loader)
    loader.set_epoch(1)
    if order:
        with pytest.raises(bm.BatchMoveError, match="moved on to epoch 1"):
            bm.collect(outputs, loader)
        loader.set_epoch(0)
    assert bm.collect(outputs, loader).tolist() == list(range(10))
