"""The weight of a logged value is the loader's count. Most batches here are laid out so that their rows mislead."""

import copy
import gc
import itertools
import multiprocessing
import random

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import data, t, text_dataset
from tests.lightning.recorder import trainer

ROWS = range(11)


class Weighing(pl.LightningModule):
    """Its `log` stands where Lightning's would, and notes the weight that the mixin gives it."""

    def __init__(self):
        super().__init__()
        self.weight, self.weights, self.batches = torch.nn.Parameter(torch.ones(1)), [], []

    def log(self, name, value, batch_size=None, **options):
        self.weights.append(batch_size)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches.append(batch)
        self.log("value", 1.0, on_epoch=True)

    def training_step(self, batch):
        self.validation_step(batch, 0)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Model(BatchMoveMixin, Weighing):
    def assert_weighed_by_columns(self, part=lambda batch: batch):
        assert self.weights and self.weights == [part(batch).shape[1] for batch in self.batches]


def time_major(samples):
    return torch.ones(2, len(samples))


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(ROWS if worker is None else range(5 + 9 * worker.id))


class Varying:
    """A batch sampler that cuts the rows anew in each pass."""

    sampler = None  # Lightning 2.5 expects one

    def __iter__(self):
        cuts = [0, *sorted(random.sample(range(1, 40), 4)), 40]
        return (list(range(*pair)) for pair in itertools.pairwise(cuts))


class SizedVarying(Varying):
    def __len__(self):
        return 5


class Lists:
    def __getitem__(self, rows):
        return time_major(rows)

    def __len__(self):
        return len(ROWS)


def plain(dataset=ROWS, size=4, kind=DataLoader, **options):
    return kind(dataset, size, collate_fn=time_major, **options)


def varying(sampler=Varying, **options):
    return plain(range(40), 1, batch_sampler=sampler(), **options)


def torchtext_pairs():
    iterator = data.Iterator(text_dataset(11), 4, shuffle=True)
    return bm.TorchtextLoader(iterator, transform=lambda batch: batch.text[0])


LOADERS = {
    "DataLoader": plain,
    "shuffled, with workers": lambda: plain(shuffle=True, num_workers=2),
    "out of order": lambda: plain(num_workers=2, in_order=False),
    "DistributedSampler": lambda: plain(sampler=DistributedSampler(ROWS, 2, 1)),
    "a list as the sampler": lambda: plain(sampler=[3, 1, 4, 1, 5]),
    "lists of rows": lambda: DataLoader(
        Lists(), None, sampler=BatchSampler(torch.utils.data.RandomSampler(ROWS), 4, False)
    ),
    "batch sampler": varying,
    "batch sampler, persistent": lambda: varying(SizedVarying, num_workers=1, persistent_workers=True),
    "stream": lambda: plain(Stream()),
    "stream with workers": lambda: plain(Stream(), num_workers=2),
    "packed stream": lambda: DataLoader(Stream(), 4, collate_fn=bm.PackedCollate(time_major), num_workers=2),
    "stateful": lambda: plain(kind=StatefulDataLoader),
    "stateful stream": lambda: plain(Stream(), kind=StatefulDataLoader, num_workers=2),
    "behind a Prefetcher": lambda: bm.Prefetcher(varying()),
    "DatasetLoader": lambda: plain(kind=bm.DatasetLoader),
    "budget": lambda: plain(range(30), None, bm.DatasetLoader, lengths=range(1, 31), max_tokens=99, shuffle=True),
    "TorchtextLoader": torchtext_pairs,
    "IterableLoader": lambda: bm.IterableLoader(plain()),
    "IterableLoader, dealt": lambda: bm.IterableLoader(plain(size=3), shard=True, rank=1, world_size=2),
    "IterableLoader, function": lambda: bm.IterableLoader(lambda: plain(Stream())),
    "IterableLoader, batch sampler": lambda: bm.IterableLoader(varying()),
    "IterableLoader, ours": lambda: bm.IterableLoader(plain(kind=bm.DatasetLoader)),
}


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("kind", LOADERS)
def test_each_step_is_weighed_by_its_loaders_count(kind):
    make = LOADERS[kind]
    trainer(pl, max_epochs=2, num_sanity_val_steps=1).fit(model := Model(), make(), [make(), make()])
    model.assert_weighed_by_columns()


@pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:You're resuming from a checkpoint")
@pytest.mark.parametrize(
    "kind", ["DataLoader", "batch sampler", "stream", "stateful", "stateful stream", "budget", "IterableLoader"]
)
def test_the_count_is_right_after_a_resume(kind, tmp_path):
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"max_epochs": 2, "limit_val_batches": 0}
    trainer(pl, callbacks=[saving], enable_checkpointing=True, **options).fit(Model(), LOADERS[kind]())
    trainer(pl, **options).fit(model := Model(), LOADERS[kind](), ckpt_path=tmp_path / "step=1.ckpt")
    model.assert_weighed_by_columns()


@pytest.mark.parametrize("kind", ["DataLoader", "DatasetLoader", "budget", "IterableLoader"])
def test_a_cycled_training_loader_is_followed_through_its_passes(kind):
    trainer(pl, limit_val_batches=0).fit(model := Model(), [LOADERS[kind](), DataLoader(range(20))])
    model.assert_weighed_by_columns(lambda batch: batch[0])


@pytest.mark.parametrize("kind", ["batch sampler", "budget", "IterableLoader, batch sampler"])
def test_a_look_at_the_first_batch_does_not_change_the_counts(kind):
    class Peeking(Model):
        def on_train_batch_start(self, batch, batch_idx):
            assert next(iter(self.trainer.train_dataloader)).ndim == 2

    trainer(pl, max_epochs=3, limit_val_batches=0).fit(model := Peeking(), LOADERS[kind]())
    model.assert_weighed_by_columns()


def test_a_dataloader_is_left_as_it_was_and_can_be_copied_meanwhile():
    class Copying(Model):
        def on_validation_end(self):
            self.copied = next(iter(copy.deepcopy(self.trainer.val_dataloaders)))

    before = dict(vars(loader := plain(Stream())))
    trainer(pl).validate(model := Copying(), loader, verbose=False)
    assert vars(loader) == before and model.copied.shape == (2, 4)


def test_workers_end_without_the_garbage_collector():
    others = set(multiprocessing.active_children())
    gc.disable()
    try:
        trainer(pl, limit_val_batches=1).validate(Model(), varying(num_workers=1), verbose=False)
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


def test_a_dataloader_that_regroups_its_batches_is_not_asked():
    class Halving(DataLoader):
        def __iter__(self):
            return (half for batch in super().__iter__() for half in (batch, batch.repeat(3)))

    trainer(pl).validate(model := Model(), Halving(range(8), 4), verbose=False)
    assert model.weights == [4, 12]


def ids(*shape):
    return t(*shape).long()


# The batches that a collate function makes of 8 samples each, and their true counts.
LAYOUTS = {
    "dropped, with labels": ([(t(7, 8), ids(7)), (t(1, 8), ids(1))], [7, 1]),
    "dropped, with paths": ([{"x": t(2, 5), "paths": ["a", "b"]}], [2]),
    "dropped rows": ([t(7, 5), t(3, 5), ids(7, 20)], [7, 3, 7]),
    "dropped after a full batch": ([t(8, 3, 8, 8), t(1, 3, 8, 8), t(7, 3, 8, 8)], [8, 1, 7]),
    "dropped records": ([[{"id": n, "name": "a"} for n in range(7)]], [7]),
    "dropped and time-major": ([{"x": t(50, 7), "lengths": ids(7)}, {"x": t(9, 7), "lengths": ids(7)}], [7, 7]),
    "with shared positions": ([{"ids": ids(8, 5), "positions": ids(5)}], [8]),
    "with each channel's mean": ([{"x": t(8, 3, 4, 4), "mean": t(3), "std": t(3)}], [8]),
    "time-major, with a grid of times": ([{"y": t(5, 8, 3), "times": t(5)}], [8]),
    "dropped, with flat rows": ([{"points": t(90, 3), "sizes": ids(7), "y": ids(7)}], [7]),
    "time-major": ([ids(5, 8), ids(8, 8), ids(7, 8), ids(30, 8)], [8] * 4),
    "time-major, with lengths": ([{"x": ids(5, 8), "lengths": ids(8)}], [8]),
    "time-major, with a mask": ([(ids(5, 8), t(5, 5))], [8]),
    "time-major, with positions": ([(ids(20, 8), ids(20)), (ids(5, 8), ids(5))], [8, 8]),
    "channel-first": ([t(3, 8, 20, 20)], [8]),
    "batch-last": ([t(3, 20, 8)], [8]),
    "stacked views": ([t(2, 8, 5)], [8]),
    "packed": ([ids(1, 200), t(1, 200, 3)], [8, 8]),
    "packed into several rows": ([ids(3, 128), ids(5, 128)], [8, 8]),
    "two rows a sample": ([ids(16, 20)], [8]),
    "flat rows, with a table": ([{"points": t(90, 3), "class weights": t(5)}], [8]),
    "flat rows, with lists": (
        [{"points": t(90, 3), "tags": [{"ids": ids(n), "x": t(n, 2)} for n in (5, *range(9, 16))]}],
        [8],
    ),
    "flat fields in a list": ([[t(90, 3), t(70, 3)]], [8]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_overrules_the_loader_only_if_it_clearly_holds_fewer_samples(layout):
    batches, counts = LAYOUTS[layout]
    loader = DataLoader(range(8 * len(batches)), 8, collate_fn=lambda rows: batches[rows[0] // 8])
    trainer(pl).validate(model := Model(), loader, verbose=False)
    assert model.weights == counts
