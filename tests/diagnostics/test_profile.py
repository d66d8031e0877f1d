"""Sleeps stand for work, and the assertions need only that a sleep takes at least as long as it says."""

import pickle
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import batchmove as bm
from tests.helpers import assert_same, bucket, t, text_dataset


class Slow(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        time.sleep(0.02)
        return t(2)


def test_slow_loading_is_found_and_workers_are_advised(capsys):
    report = bm.profile(DataLoader(Slow(), 2), "cpu", step=lambda batch: None, batches=4)
    assert list(report.seconds) == ["load", "move", "step"] and report.seconds["load"] >= 0.04
    assert "num_workers=" in str(report) and "PackedCollate" not in str(report) and "Prefetcher" not in str(report)
    assert "batch 1 of 4" in capsys.readouterr().err
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_the_advice_is_for_the_dataloader_inside_an_iterable_loader():
    assert "num_workers=" in str(bm.profile(bm.IterableLoader(DataLoader(Slow(), 2)), "cpu", batches=3))


def test_batches_that_workers_made_during_a_slow_first_step_do_not_hide_slow_loading():
    def report(batches):
        pauses = iter([0.6])
        loader = DataLoader(Slow(), 2, num_workers=1, prefetch_factor=10)
        return bm.profile(loader, "cpu", step=lambda batch: time.sleep(next(pauses, 0.002)), batches=batches)

    assert "batches=13" in str(few := report(10)) and "No setting" not in str(few)
    assert report(20).seconds["load"] > 0.025


def test_the_start_of_the_workers_is_not_taken_for_slow_loading():
    assert "The loop waits" not in str(bm.profile(DataLoader(Slow(), 2, num_workers=1), "cpu", batches=1))


def test_a_slow_step_gets_no_advice_about_the_loader():
    seen = []
    report = bm.profile(
        DataLoader(t(9), 2), "meta", step=lambda batch: (seen.append(batch), time.sleep(0.2)), batches=3
    )
    assert report.seconds["step"] >= 0.2 and [batch.is_meta for batch in seen] == [True] * 3
    assert report.advice == ["The step takes most of the time. No setting of the loader or the move would help."]


def test_one_pause_during_a_move_is_not_taken_for_its_cost(registry):
    pauses = iter([0, 0, 1, 0, 0])
    registry.register(range, lambda obj, device: time.sleep(next(pauses, 0)) or obj)
    assert bm.profile([range(1)] * 5, "cpu", mover=bm.Mover(registry=registry)).seconds["move"] < 0.25


def test_many_small_tensors_from_a_worker():
    samples = [{f"key{n}": t(2) for n in range(200)}] * 12
    assert "PackedCollate" in str(bm.profile(DataLoader(samples, 2, num_workers=1), "cpu"))
    assert "PackedCollate" not in str(bm.profile(DataLoader(samples, 2, num_workers=1, collate_fn=bm.PackedCollate())))


def test_pygs_loader_is_not_told_to_take_a_collate_fn():
    pyg = pytest.importorskip("torch_geometric")
    graphs = [pyg.data.Data(num_nodes=2, **{f"key{n}": t(2) for n in range(200)})] * 12
    assert "give torch's DataLoader" in str(bm.profile(pyg.loader.DataLoader(graphs, 2, num_workers=1), "cpu"))


def test_a_vocabulary_in_the_batch_gets_a_keep_rule():
    vocabulary = {str(n): [n] for n in range(20_000)}
    batches = [{"x": t(2), "meta": {"y": t(1), "vocabulary": vocabulary}} for _ in range(4)]
    assert 'keep=["meta.vocabulary"]' in str(bm.profile(batches, "meta"))
    assert "keep" not in str(bm.profile(batches, "meta", mover=bm.Mover(keep=["meta.vocabulary"])))


def test_what_each_sample_holds_in_vain_gets_one_rule():
    targets = [{"boxes": t(4), "polygons": [[n, n] for n in range(150)]} for _ in range(64)]
    assert 'keep=["targets.*.polygons"]' in str(bm.profile([{"targets": targets}] * 9, "meta"))
    targets[5]["polygons"] = t(2)
    assert "keep" not in str(bm.profile([{"targets": targets}] * 9, "meta"))


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: bm.Prefetcher(loader, "cpu")])
@pytest.mark.parametrize(
    "make",
    [
        lambda: bm.TorchtextLoader(bucket(text_dataset()), seed=1),
        lambda: bm.DatasetLoader(torch.arange(20), 4, shuffle=True, seed=1),
        lambda: bm.IterableLoader(list(t(6, 1))),
    ],
)
def test_our_loaders_keep_their_position(make, wrap):
    started, profiled, untouched = make(), wrap(make()), wrap(make())
    next(running := iter(started)), next(running)
    for loader in (profiled, untouched):
        loader.load_state_dict(started.state_dict())
    bm.profile(profiled, "cpu", batches=3)
    assert profiled.state_dict() == untouched.state_dict()
    assert_same([list(profiled), list(profiled)], [list(untouched), list(untouched)])


@pytest.mark.parametrize(
    ("loader", "options", "cause"),
    [([], {}, "no batch"), (3, {}, "iterable"), ([1], {"step": 3}, "step must"), ([1], {"batches": 0}, "batches must")],
)
def test_bad_input(loader, options, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        bm.profile(loader, "cpu", **options)
