"""`prefetch_depth` changes nothing but timing: each test gives the same result at depths 0 and 2."""

import itertools
import multiprocessing
import warnings

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.accelerator.lightning_support import trainer
from tests.helpers import Plain
from tests.lightning.recorder import recorder, run_stage


def at_both_depths(experiment):
    """The result of `experiment(make_module)`, which must not depend on the depth."""
    results = []
    for depth in (0, 2):
        pl.seed_everything(1, workers=True)

        def make_module(look=lambda module, batch: batch.tolist(), depth=depth, **attributes):
            return recorder(pl, look, prefetch_depth=depth, **attributes)

        results.append(experiment(make_module))
    assert results[0] == results[1]
    return results[0]


class Noise(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, row):
        return row + torch.rand(())


class Endless(IterableDataset):
    """Each pass goes on where the one before stopped."""

    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        return self.numbers


def test_workers_are_seeded_by_rank(monkeypatch):
    def on_rank(rank):
        monkeypatch.setattr(pl.Trainer, "global_rank", rank)
        return at_both_depths(lambda make: run_stage(trainer(pl), "fit", make(), DataLoader(Noise(), 2, num_workers=1)))

    assert on_rank(0) != on_rank(1)


def test_persistent_workers_end_with_the_fit():
    def experiment(make):
        before = set(multiprocessing.active_children())
        loader = DataLoader(Noise(), 2, num_workers=1, persistent_workers=True)
        trainer(pl, max_epochs=2).fit(make(), loader)
        return set(multiprocessing.active_children()) - before

    assert not at_both_depths(experiment)


def test_lightning_gives_the_same_advice_about_the_loader(monkeypatch):
    def experiment(make):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer(pl).fit(make(), DataLoader(Noise(), 2))
        return sum("does not have many workers" in str(warning.message) for warning in caught)

    monkeypatch.setattr("pytorch_lightning.trainer.connectors.data_connector.suggested_max_num_workers", lambda _: 8)
    assert at_both_depths(experiment) == 1


@pytest.mark.parametrize("dataset", [Noise, Endless])
def test_nothing_is_read_past_a_limit(dataset):
    def experiment(make):
        used = trainer(pl, max_epochs=3, limit_train_batches=2, limit_val_batches=2, num_sanity_val_steps=1)
        used.fit(module := make(), DataLoader(dataset()), DataLoader(dataset()))
        return module.seen

    assert len(at_both_depths(experiment)) == 13


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_several_loaders_are_read_as_far(mode):
    def experiment(make):
        endless = Endless()
        long = type("Long", (), {"__len__": lambda _: 5, "__iter__": lambda _: itertools.islice(endless.numbers, 5)})
        loaders = CombinedLoader([long(), DataLoader(range(2), None)], mode)
        return run_stage(trainer(pl, max_epochs=2), "fit", make(lambda module, batch: batch), loaders)

    assert len(at_both_depths(experiment)) == (4 if mode == "min_size" else 10)


def test_hooks_can_use_the_trainers_loader_as_their_own():
    class Mine(DataLoader):
        level = 0

    def on_train_epoch_end(self):
        if isinstance(self.trainer.train_dataloader, Mine):
            self.trainer.train_dataloader.level += 1

    def look(module, batch):
        running = module.trainer.train_dataloader
        return running.level, running.collate_fn.__name__, next(iter(running)).is_cpu, batch.tolist()

    def experiment(make):
        used, loader = trainer(pl, max_epochs=2), Mine(range(4), 2)
        seen = run_stage(used, "fit", make(look, on_train_epoch_end=on_train_epoch_end), loader)
        return seen, loader.level, [batch.is_cpu for batch in used.train_dataloader]

    assert at_both_depths(experiment)[1:] == (2, [True, True])


def test_a_prediction_writer_gets_the_indices():
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *args):
            module.seen.append(batch_indices)

    def experiment(make):
        return run_stage(trainer(pl, callbacks=[Writer()]), "predict", make(), DataLoader(range(4), 2))

    assert at_both_depths(experiment) == [[0, 1], [0, 1], [2, 3], [2, 3]]


@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("make_loader", [StatefulDataLoader, lambda rows: bm.IterableLoader(DataLoader(rows))])
def test_a_checkpoint_saved_after_the_fit_resumes_at_the_same_place(tmp_path, make_loader, steps):
    def experiment(make):
        (used := trainer(pl, max_epochs=2, max_steps=steps)).fit(make(), make_loader(range(4)))
        used.save_checkpoint(path := tmp_path / "last.ckpt")
        return run_stage(trainer(pl, max_epochs=2), "fit", make(), make_loader(range(4)), ckpt_path=path)

    assert at_both_depths(experiment)[-2:] == [[2], [3]]


def test_it_gives_way_to_a_precision_plugin_that_needs_the_host_batch():
    plugin = type("Mine", (pl.plugins.Precision,), {"convert_input": lambda self, batch: batch.numpy().tolist()})()
    with pytest.warns(bm.BatchMoveWarning, match="prefetch_depth is ignored.*convert_input"):
        module = recorder(pl, prefetch_depth=2)
        assert run_stage(trainer(pl, plugins=[plugin]), "fit", module, DataLoader(range(2), 2)) == [[0, 1]]


class Counting(Plain):
    def to(self, device):
        return Counting(x=self.x.to(device), calls=self.calls + 1)


class Pairs:
    """A loader with no length, so that Lightning reads a batch ahead."""

    def __iter__(self):
        return ([Counting(x=torch.ones(1), calls=0) for _ in range(2)] for _ in range(3))


def transfer_one_by_one(self, batch, device, index):
    return [BatchMoveMixin.transfer_batch_to_device(self, part, device, index) for part in batch]


def transfer_another_batch(self):
    self.transfer_batch_to_device(torch.ones(1), self.device, 0)


@pytest.mark.parametrize(
    "hooks",
    [
        {},
        {"transfer_batch_to_device": transfer_one_by_one},
        {"on_train_epoch_start": transfer_another_batch},
        {"on_validation_end": lambda self: list(self.trainer.train_dataloader)},
    ],
    ids=["two loaders", "by parts", "another batch", "a look"],
)
def test_a_users_to_is_called_once_however_draws_and_transfers_pair_up(hooks):
    def experiment(make):
        module = make(lambda module, batch: [part.calls for part in batch], **hooks)
        trainer(pl, max_epochs=2, val_check_interval=1).fit(module, Pairs(), [Pairs(), Pairs()])
        return {calls for step in module.seen for calls in step}

    assert at_both_depths(experiment) == {1}


def test_a_hook_that_reads_the_trainers_loader_gets_batches_on_the_host():
    def on_train_epoch_end(self):
        self.seen.append(next(iter(self.trainer.train_dataloader)).is_cpu)

    def experiment(make):
        return run_stage(trainer(pl), "fit", make(on_train_epoch_end=on_train_epoch_end), DataLoader(range(2), 2))

    assert at_both_depths(experiment) == [[0, 1], True]


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_the_trainers_loader_is_the_users_own(stage):
    def look(module, batch):
        return loader is (module.trainer.train_dataloader if stage == "fit" else module.trainer.test_dataloaders)

    loader = DataLoader(range(2), 2)
    assert at_both_depths(lambda make: run_stage(trainer(pl), stage, make(look), loader)) == [True]


def test_workers_end_under_a_lightning_that_deletes_their_attribute(monkeypatch):
    def end_workers(loader):
        if hasattr(loader, "_iterator"):
            del loader._iterator
            loader._iterator = None

    monkeypatch.setattr(pl.utilities.combined_loader, "_shutdown_workers_and_reset_iterator", end_workers)
    test_persistent_workers_end_with_the_fit()


def test_one_loader_in_two_places_gets_the_rules_of_each():
    def experiment(make):
        module = make(lambda module, batch: [part.is_cpu for part in batch.values()], batch_mover={"keep": ["b"]})
        return run_stage(trainer(pl), "fit", module, dict.fromkeys("ab", DataLoader(range(2), 2)))

    assert at_both_depths(experiment) == [[False, True]]
