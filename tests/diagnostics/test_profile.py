"""No time passes in these tests but what they put on the clock."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import batchmove as bm
from tests.clock import manual_clock  # noqa: F401 - a fixture
from tests.helpers import assert_same, bucket, t, text_dataset


class Slow(Dataset):
    def __init__(self, clock):
        self.clock = clock

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.clock.work(0.02)
        return t(2)


@pytest.fixture
def deliver(clock, monkeypatch):
    """A real worker cannot reach the test's clock, so the loop is made to wait for a DataLoader's batches instead.

    The worker takes `seconds` for a batch, and begins one when the loop has taken the one `prefetch_factor` before it.
    The loop's own thread is then busy for `receiving`.
    """
    iterate = DataLoader.__iter__

    def set_pace(seconds, receiving=0):
        def paced(loader):
            ready, asked = clock.now(), [clock.now()] * loader.prefetch_factor
            for batch in iterate(loader):
                ready = max(ready, asked.pop(0)) + seconds
                clock.wait(max(0, ready - clock.now()))
                asked.append(clock.now())
                clock.work(receiving)
                yield batch

        monkeypatch.setattr(DataLoader, "__iter__", paced)

    return set_pace


def test_slow_loading_is_found_and_workers_are_advised(clock, capsys):
    report = bm.profile(DataLoader(Slow(clock), 2), "cpu", step=lambda batch: clock.work(0.01), batches=4)
    assert list(report.seconds) == ["load", "move", "step"]
    assert report.seconds == pytest.approx({"load": 0.04, "move": 0, "step": 0.01})
    assert report.batches == 3 and report.first == pytest.approx(0.05)
    assert f"load    40.00 ms   80%  {'#' * 24}\nmove     0.00 ms    0%\n" in str(report)
    assert "num_workers=" in str(report) and "PackedCollate" not in str(report) and "Prefetcher" not in str(report)
    progress = capsys.readouterr().err
    assert "0/4" in progress and "4/4" in progress
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_the_advice_is_for_the_dataloader_inside_an_iterable_loader(clock):
    assert "num_workers=" in str(bm.profile(bm.IterableLoader(DataLoader(Slow(clock), 2)), "cpu", batches=3))


def test_batches_that_workers_made_during_a_slow_first_step_do_not_hide_slow_loading(clock, deliver):
    def report(batches):
        pauses = iter([0.6])
        loader = DataLoader(t(50), 2, num_workers=1, prefetch_factor=10)
        return bm.profile(loader, "cpu", step=lambda batch: clock.work(next(pauses, 0.002)), batches=batches)

    deliver(0.04)
    assert "batches=13" in str(few := report(10)) and "No setting" not in str(few)
    assert 0.035 < report(20).seconds["load"] < 0.04


def test_the_start_of_the_workers_is_not_taken_for_slow_loading(deliver):
    deliver(1)
    report = bm.profile(DataLoader(t(50), 2, num_workers=1), "cpu", batches=1)
    assert report.first == 1 and "The loop waits" not in str(report)


def test_a_slow_step_gets_no_advice_about_the_loader(clock):
    seen = []
    loader = DataLoader(Slow(clock), 1)
    report = bm.profile(loader, "meta", step=lambda batch: (seen.append(batch), clock.work(0.2)), batches=3)
    assert report.seconds["step"] == pytest.approx(0.2) and [batch.is_meta for batch in seen] == [True] * 3
    assert report.advice == ["The step takes most of the time. No setting of the loader or the move would help."]


def test_one_pause_during_a_move_is_not_taken_for_its_cost(registry, clock):
    pauses = iter([0.01, 0.01, 1])
    registry.register(range, lambda obj, device: clock.work(next(pauses, 0.01)) or obj)
    report = bm.profile([range(1)] * 5, "cpu", mover=bm.Mover(registry=registry))
    assert report.seconds["move"] == pytest.approx(0.01) and "step   not given" in str(report)


def test_many_small_tensors_from_a_worker(deliver):
    def advises_packing(tensors, **options):
        samples = [{f"key{n}": t(2) for n in range(tensors)}] * 12
        return "PackedCollate" in str(bm.profile(DataLoader(samples, 2, num_workers=1, **options), "cpu"))

    deliver(0.01)
    assert advises_packing(20) and not advises_packing(3)
    assert not advises_packing(20, collate_fn=bm.PackedCollate())
    deliver(1)  # the worker's own work is what the loop waits for
    assert not advises_packing(20)
    deliver(1, receiving=0.2)
    assert advises_packing(20)


def test_large_batches_are_sent_by_our_route(deliver):
    images = [torch.zeros(3, 224, 224)] * 96

    def advice(make, **options):
        return str(bm.profile(make(images, 8, num_workers=1, **options), "cpu"))

    deliver(0.01)
    assert "PackedCollate" in advice(DataLoader) and "Leave out pack=False" in advice(bm.DatasetLoader, pack=False)
    assert "pack" not in advice(bm.DatasetLoader).lower()
    deliver(0.2)  # as if they were decoded
    assert "PackedCollate" not in advice(DataLoader)


def test_workers_that_would_cost_more_than_they_save_are_advised_only_with_our_route(clock):
    def collate(samples):
        clock.work(0.003)
        return torch.stack(samples)

    report = str(bm.profile(DataLoader([torch.zeros(3, 224, 224)] * 32, 8, collate_fn=collate), "cpu"))
    assert "num_workers=" in report and "PackedCollate" in report


def test_a_table_is_taken_a_batch_at_a_time(clock):
    table = TensorDataset(t(4096, 3), t(4096))
    with clock.counting_calls():
        stock = str(bm.profile(DataLoader(table, 512), "cpu", batches=3))
        ours = str(bm.profile(bm.DatasetLoader(table, 512), "cpu", batches=3))
        by_rows = str(bm.profile(DataLoader(table, 512, collate_fn=lambda rows: len(rows)), "cpu", batches=3))
    assert "DatasetLoader, with no workers" in stock and "num_workers" not in stock
    assert "No setting" in ours and "DatasetLoader" not in by_rows


def test_a_table_needs_no_workers(deliver):
    deliver(0.01)
    assert "num_workers=0" in str(bm.profile(bm.DatasetLoader(t(400, 3), 16, num_workers=1), "cpu"))


@pytest.mark.parametrize("make", [DataLoader, bm.DatasetLoader])
@pytest.mark.parametrize(
    ("starts", "batches", "is_persistent", "is_advised"),
    [([1, 1], 20, False, True), ([1, 1], 2000, False, False), ([1, 0], 20, False, False), ([1], 20, True, False)],
    ids=["each epoch", "a long epoch", "only once", "kept already"],
)
def test_persistent_workers_are_advised_if_starting_them_is_the_cost(
    clock, monkeypatch, make, starts, batches, is_persistent, is_advised
):
    iterate, pauses = DataLoader.__iter__, iter(starts)
    monkeypatch.setattr(DataLoader, "__iter__", lambda loader: clock.wait(next(pauses)) or iterate(loader))
    loader = make(range(batches), 1, num_workers=1, persistent_workers=is_persistent)
    report = bm.profile(loader, "cpu", step=lambda batch: clock.work(0.01), batches=8)
    assert ("persistent_workers=True" in str(report)) == is_advised


def test_a_first_batch_that_takes_as_long_as_any_is_no_reason_to_keep_the_workers(deliver):
    deliver(1)
    assert "persistent" not in str(bm.profile(DataLoader(range(6), num_workers=1), "cpu"))


def test_pygs_loader_is_not_told_to_take_a_collate_fn(deliver):
    pyg = pytest.importorskip("torch_geometric")
    graphs = [pyg.data.Data(num_nodes=2, **{f"key{n}": t(2) for n in range(20)})] * 12
    deliver(0.01)
    assert "give torch's DataLoader" in str(bm.profile(pyg.loader.DataLoader(graphs, 2, num_workers=1), "cpu"))


def test_a_vocabulary_in_the_batch_gets_a_keep_rule(clock):
    vocabulary = {str(n): [n] for n in range(6000)}  # enough for a move to warn, which would fail the test
    batches = [{"x": t(2), "meta": {"y": t(1), "vocabulary": vocabulary}} for _ in range(4)]
    with clock.counting_calls():
        assert 'keep=["meta.vocabulary"]' in str(bm.profile(batches, "meta"))
        assert "keep" not in str(bm.profile(batches, "meta", mover=bm.Mover(keep=["meta.vocabulary"])))


def test_what_each_sample_holds_in_vain_gets_one_rule(clock):
    targets = [{"boxes": t(4), "polygons": [[n, n] for n in range(100)]} for _ in range(32)]
    with clock.counting_calls():
        assert 'keep=["targets.*.polygons"]' in str(bm.profile([{"targets": targets}] * 3, "meta"))
        targets[5]["polygons"] = t(2)
        assert "keep" not in str(bm.profile([{"targets": targets}] * 3, "meta"))


def test_a_large_tensor_that_is_in_every_batch_gets_a_keep_rule(clock):
    class SlowToCopy(torch.Tensor):
        def to(self, *args, **kwargs):
            clock.work(0.01)
            return super().to(*args, **kwargs)

    table = torch.zeros(1 << 18).as_subclass(SlowToCopy)
    batches = [{"x": t(2), "table": table} for _ in range(3)]
    advice = bm.profile(batches, "meta").advice[0]
    assert "saved 10.00 ms" in advice and 'keep=["table"]' in advice
    assert "keep" not in str(bm.profile(batches[:1] * 3, "meta"))  # one batch that is repeated whole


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
