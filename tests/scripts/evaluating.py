"""Evaluation on two or more ranks, under torchrun. It checks for itself, and prints the name of each check first.

The truth is always what one process gets from the whole dataset. Arguments choose the checks whose names hold them.
"""

import collections
import contextlib
import copy
import datetime
import logging
import os
import pickle
import sys
import tempfile
import warnings

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.utils.data import DataLoader
from torchtext import data

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from tests.helpers import QUIET, stream_dataset, text_dataset
from tests.lightning.recorder import Damaged, Regrouping

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
VALUES = torch.tensor([9.0, 1, 2, 4, 3, 20, 5])
FEW = VALUES[: RANKS - 1]
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def trainer(**options):
    strategy = pl.strategies.DDPStrategy(timeout=datetime.timedelta(seconds=60))
    return pl.Trainer(accelerator="cpu", devices=RANKS, strategy=strategy, **QUIET | {"max_epochs": 1} | options)


def everyones(items):
    dist.all_gather_object(gathered := [None] * RANKS, items)
    return [item for items in gathered for item in items]


class Base(BatchMoveMixin, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def test_step(self, *arguments):
        self.validation_step(*arguments)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def model(**members):
    return type("Model", (Base,), members)()


def validate(module, loaders, **options):
    return trainer(**options).validate(module, loaders, verbose=False)


def on_rank(rank, values, size=2, **options):
    """A stream that only one rank has."""
    return bm.IterableLoader(lambda: DataLoader(values[: len(values) * (rank == RANK)], size), **options)


def files(values, **options):
    """The first rank has a long file, and each other rank one sample."""
    mine = values[RANKS - 1 :] if RANK == 0 else values[RANK - 1 : RANK]
    return bm.IterableLoader(lambda: DataLoader(mine, 2), **options)


# Each takes the values, and gives a loader in which some rank needs fillers, or has no batch.
LOADERS = {
    "rows": lambda values: bm.DatasetLoader(values, 1),
    "dealt": lambda values: bm.IterableLoader(DataLoader(values, 3), shard=True),
    "dealt, unsized": lambda values: bm.IterableLoader(lambda: iter(values.split(3)), shard=True),
    "prefetched": lambda values: bm.Prefetcher(bm.IterableLoader(lambda: iter(values.split(3)), shard=True)),
    "files": files,
    "only the first": lambda values: on_rank(0, values),
    "only the last": lambda values: on_rank(RANKS - 1, values),
    "around ours": lambda values: bm.IterableLoader(bm.DatasetLoader(values, 1)),
    "allowed": lambda values: bm.IterableLoader(DataLoader(values, 3), shard=True, uneven="allow"),
    "allowed, only the last": lambda values: on_rank(RANKS - 1, values, uneven="allow"),
}
EVEN = [name for name in LOADERS if not name.startswith("allowed")]


def log_all(module, batch, prefix="", **options):
    options |= {"sync_dist": True, "on_epoch": True}
    module.log(f"{prefix}mean", batch.double().mean(), **options)
    module.log(f"{prefix}given", batch.mean(), batch_size=len(batch), **options)
    module.log(f"{prefix}sum", batch.sum(), reduce_fx="sum", **options)
    module.log(f"{prefix}max", -batch.min(), reduce_fx="max", **options)
    module.log(f"{prefix}min", batch.min(), reduce_fx="min", **options)


def truth(values, prefix="", suffix=""):
    found = {"mean": values.mean(), "given": values.mean(), "sum": values.sum(), "max": -values.min()}
    return {f"{prefix}{name}{suffix}": value.item() for name, value in (found | {"min": values.min()}).items()}


def assert_has(results, expected):
    assert {name: float(results[name]) for name in expected} == pytest.approx(expected), (results, expected)


class Logs(Base):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        log_all(self, batch)

    def on_validation_batch_start(self, batch, batch_idx, dataloader_idx=0):
        log_all(self, batch, "hook start ")

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        log_all(self, batch, "hook end ")


class LoggingCallback(pl.Callback):
    def on_validation_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        log_all(self, batch, "callback start ")

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        log_all(module, batch, "callback end ")


@check
def each_reduction_counts_each_sample_once_wherever_it_is_logged():
    for name, make in LOADERS.items():
        for values in (VALUES, FEW):
            (results,) = validate(Logs(), make(values), callbacks=[LoggingCallback()])
            for prefix in ("", "hook start ", "hook end ", "callback start ", "callback end "):
                assert_has(results | {"loader": name}, truth(values, prefix))


@check
def several_loaders_in_turn_are_each_exact():
    for names in (EVEN, ["allowed, only the last", "rows", "allowed", "allowed, only the last"]):
        values = [VALUES[: RANKS - 1 + number] for number in range(len(names))]
        loaders = [LOADERS[name](each) for name, each in zip(names, values, strict=True)]
        results = trainer().test(Logs(), loaders, verbose=False)
        for number, (found, each) in enumerate(zip(results, values, strict=True)):
            assert_has(found, truth(each, suffix=f"/dataloader_idx_{number}"))


@check
def a_limit_counts_the_samples_that_it_reaches():
    assert_has(validate(Logs(), files(VALUES), limit_val_batches=2)[0], truth(VALUES[: RANKS + 3]))


class Snapshots(pl.Callback):
    def __init__(self):
        self.taken = []

    def on_validation_epoch_end(self, trainer, module):
        self.taken.append(dict(trainer.callback_metrics))


@check
def validation_in_a_fit_and_the_sanity_check_are_exact_and_so_are_training_epochs():
    def training_step(self, batch):
        log_all(self, batch, "train ")
        self.total.update(batch)
        self.log("train metric", self.total, on_step=False, on_epoch=True)
        return self.weight.sum()

    for name, is_one_loader in (("rows", True), ("dealt, unsized", True), ("only the last", False)):
        module = type("Model", (Logs,), {"training_step": training_step})()
        module.total, snapshots, train = tm.SumMetric(), Snapshots(), LOADERS[name](VALUES)
        used = trainer(max_epochs=2, num_sanity_val_steps=-1, val_check_interval=1, callbacks=[snapshots])
        used.fit(module, train, train if is_one_loader else LOADERS[name](VALUES))
        assert len(snapshots.taken) >= 3
        for results in snapshots.taken:
            assert_has(results | {"loader": (name, is_one_loader)}, truth(VALUES))
        expected = truth(VALUES, "train ", "_epoch") | {"train metric": VALUES.sum().item()}
        assert_has(used.callback_metrics | {"loader": (name, is_one_loader)}, expected)


@check
def loaders_that_are_set_up_early_for_a_scheduler_are_exact_too():
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 1
        return Base.configure_optimizers(self)

    module = model(
        validation_step=lambda self, batch: log_all(self, batch, on_step=True),
        configure_optimizers=configure_optimizers,
    )
    (used := trainer()).fit(module, LOADERS["rows"](VALUES[:1]), LOADERS["rows"](VALUES[:1]))
    assert_has(used.callback_metrics, truth(VALUES[:1], suffix="_epoch"))


class StepLogger(pl.loggers.Logger):
    name = version = "steps"

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append(metrics)

    def log_hyperparams(self, *arguments):
        pass

    def of(self, name):
        return [row[name] for row in self.rows if name in row]


@check
def a_value_that_is_synced_at_each_step_is_over_the_ranks_with_a_real_batch():
    def validation_step(self, batch):
        log_all(self, batch, on_step=True)
        self.log("own", batch.mean(), on_step=True, on_epoch=False)
        self.mean(batch)
        self.log("metric", self.mean, on_step=True, on_epoch=False)
        assert len(self.all_gather(batch.sum())) == RANKS

    module, logger = model(validation_step=validation_step), StepLogger()
    module.mean = tm.MeanMetric(dist_sync_on_step=True)
    (results,) = validate(module, LOADERS["rows"](VALUES), logger=logger)
    assert_has(results, truth(VALUES, suffix="_epoch"))
    steps = VALUES.split(RANKS)
    assert logger.of("mean_step") == logger.of("metric") == pytest.approx([step.mean().item() for step in steps])
    assert logger.of("sum_step") == [step.sum().item() for step in steps]
    assert logger.of("own") == VALUES[RANK::RANKS].tolist()


@check
def ranks_with_unequal_steps_may_sync_at_each_step():
    module = model(validation_step=lambda self, batch, index, dataloader_idx: log_all(self, batch, on_step=True))
    results = validate(module, [LOADERS["allowed, only the last"](VALUES), files(VALUES, uneven="allow")])
    for number in (0, 1):
        assert_has(results[number], truth(VALUES, suffix=f"_epoch/dataloader_idx_{number}"))


@check
def a_rank_with_only_fillers_still_has_the_name_that_is_monitored():
    def validation_step(self, batch):
        self.log("own", batch.mean())
        self.log("own sum", batch.sum(), reduce_fx="sum")

    used = trainer(callbacks=[pl.callbacks.EarlyStopping("own")])
    used.fit(model(validation_step=validation_step), bm.DatasetLoader(VALUES, 1), bm.DatasetLoader(VALUES[:1], 1))
    assert_has(used.callback_metrics, {"own": 9, "own sum": 9 * (RANK == 0)})


def new_metrics():
    """Sums, lists that are concatenated or gathered item by item, wrappers, and states with no reduction."""
    return {
        "accuracy": tm.Accuracy("binary"),
        "auroc": tm.AUROC("binary"),
        "retrieval": tm.retrieval.RetrievalMAP(),
        "pearson": tm.PearsonCorrCoef(),
        "arithmetic": tm.MeanAbsoluteError() * 2,
        "scalars": Scalars(),
        "collection": tm.MetricCollection(
            {"low": tm.Accuracy("binary", threshold=0.01), "high": tm.Accuracy("binary", threshold=0.99)}
        ),
    }


class Scalars(tm.Metric):
    """It has a number for each sample, as ROUGE does."""

    def __init__(self):
        super().__init__()
        self.add_state("scores", [], dist_reduce_fx=None)

    def update(self, scores, target):
        self.scores += list(scores)

    def compute(self):
        return torch.stack(self.scores).mean()


def feed(metrics, batch, call=False):
    scores, target = batch / 21, (batch % 2).long()
    for name, metric in metrics.items():
        method = metric if call and name not in ("pearson", "retrieval") else metric.update
        if name == "retrieval":
            method(scores, target, torch.zeros_like(target))
        else:
            method(scores, target.float() if name == "pearson" else target)


def computed(metrics):
    results = {name: metric.compute() for name, metric in metrics.items()}
    return {name: value.item() for name, value in (results.pop("collection") | results).items()}


def computed_alone(values):
    metrics = new_metrics()
    feed(metrics, values)
    for metric in metrics.values():
        for part in metric.modules():
            part.distributed_available_fn = lambda: False
    return computed(metrics)


GLOBAL_METRICS = {}


class ByHand(pl.Callback):
    def on_validation_epoch_start(self, trainer, module):
        self.metrics = new_metrics()

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        feed(self.metrics, batch, call=True)

    def on_validation_epoch_end(self, trainer, module):
        self.results = computed(self.metrics)


@check
def metrics_count_each_sample_once_wherever_they_are_kept():
    def validation_step(self, batch):
        feed(self.logged, batch)
        self.log_dict({name: metric for name, metric in self.logged.items() if name != "collection"})
        self.log_dict(self.logged["collection"])
        feed(GLOBAL_METRICS, batch)
        if self.late is None:
            self.late = [tm.SumMetric()]
        self.late[0].update(batch)

    for name in ("rows", "dealt", "only the last", "allowed, only the last"):
        module, callback = model(validation_step=validation_step, late=None), ByHand()
        module.logged = torch.nn.ModuleDict(new_metrics())
        GLOBAL_METRICS.update(new_metrics())
        (results,) = validate(module, LOADERS[name](VALUES), callbacks=[callback])
        for found in (results, callback.results, computed(GLOBAL_METRICS)):
            assert_has(found | {"loader": name}, computed_alone(VALUES))
        if name in EVEN:
            assert module.late[0].compute() == VALUES.sum()


@check
def metrics_may_be_made_when_a_ranks_data_first_calls_for_them():
    def step(self, batch):
        self.means[batch[0]].update(batch[1])
        return self.weight.sum()

    def on_train_epoch_end(self):
        assert_has({name: self.means[name].compute() for name in ANIMALS}, by_animal(torch.mean))
        self.means.clear()

    module = model(training_step=step, validation_step=lambda self, batch: None, on_train_epoch_end=on_train_epoch_end)
    module.means = collections.defaultdict(tm.MeanMetric)
    rows = list(zip(ANIMALS, VALUES.tolist(), strict=True))
    mine = rows[RANKS - 1 :] if RANK == 0 else rows[RANK - 1 : RANK]
    trainer(max_epochs=2).fit(module, bm.IterableLoader(mine, shard=False), DataLoader(VALUES))


@check
def a_metric_that_a_callback_makes_for_each_validation_in_a_fit_is_exact():
    module = model(validation_step=lambda self, batch: None)
    trainer(max_epochs=2, callbacks=[callback := ByHand()]).fit(module, files(VALUES), files(VALUES))
    assert_has(callback.results, computed_alone(VALUES))


@check
def a_collection_that_first_meets_a_filler_does_not_confuse_its_metrics():
    module = model(validation_step=lambda self, batch, index, dataloader_idx: feed(self.metrics, batch))
    module.metrics = torch.nn.ModuleDict(new_metrics())
    validate(module, [bm.DatasetLoader(VALUES[:1], 1), bm.DatasetLoader(VALUES[1:], 1)])
    assert_has(computed(module.metrics), computed_alone(VALUES))


@check
def a_list_that_is_synced_at_each_step_leaves_the_fillers_out():
    module = model(validation_step=lambda self, batch: self.seen.append(self.cat(batch).flatten().tolist()), seen=[])
    module.cat = tm.CatMetric(dist_sync_on_step=True)
    validate(module, LOADERS["rows"](VALUES))
    assert module.seen == [step.tolist() for step in VALUES.split(RANKS)]
    assert sorted(module.cat.compute().tolist()) == sorted(VALUES.tolist())


@check
def a_step_can_ask_whether_it_is_a_filler():
    def validation_step(self, batch):
        if not self.is_filler_step():
            self.seen += batch.tolist()

    validate(module := model(validation_step=validation_step, seen=[]), files(VALUES))
    assert sorted(everyones(module.seen)) == sorted(VALUES.tolist()) and not module.is_filler_step()


ANIMALS = ["cat", "dog", "eel", "dog", "cat", "cat", "fox"]


def animals(loader):
    return loader(list(zip(ANIMALS, VALUES.tolist(), strict=True)), 1, collate_fn=lambda rows: rows[0])


def by_animal(reduce, suffix=""):
    return {f"{name}{suffix}": reduce(VALUES[[each == name for each in ANIMALS]]).item() for name in ANIMALS}


@check
def ranks_that_log_different_names_are_matched_by_name():
    def log(self, batch, **options):
        name, value = batch
        self.log(name, value, sync_dist=True, on_epoch=True, **options)
        self.log(f"{name} max", value, sync_dist=True, reduce_fx="max", on_step=False, on_epoch=True)
        self.lists[name].update(torch.tensor([[value, value]]))
        self.log(f"{name} metric", self.lists[name], on_step=False, on_epoch=True)
        return self.weight.sum()

    class Rows(tm.CatMetric):
        def compute(self):
            return super().compute().sum() / 2

    def on_epoch_end(self):
        self.log(f"rank {RANK}", float(RANK), sync_dist=True)

    expected = by_animal(torch.max, " max") | by_animal(torch.sum, " metric")
    expected |= {f"rank {rank}": rank for rank in range(RANKS)}
    for on_step in (False, True):
        module = model(
            validation_step=lambda self, batch: log(self, batch, on_step=self.on_step),
            training_step=lambda self, batch: log(self, batch, on_step=self.on_step),
            on_validation_epoch_end=on_epoch_end,
            on_train_epoch_end=on_epoch_end,
            on_step=on_step,
        )
        module.lists = torch.nn.ModuleDict({name: Rows() for name in ANIMALS})
        means = by_animal(torch.mean, "_epoch" * on_step)
        assert_has(validate(module, animals(bm.DatasetLoader))[0], expected | means)
        stopping = pl.callbacks.EarlyStopping("rank 1", check_on_train_epoch_end=True)
        (used := trainer(max_epochs=2, limit_val_batches=0, callbacks=[stopping])).fit(
            module, animals(bm.DatasetLoader)
        )
        assert_has(used.callback_metrics, expected | means)


@check
def a_name_that_one_rank_logs_at_one_step_reaches_the_results():
    def validation_step(self, batch):
        if batch.item() == 20:
            self.log("rare", batch.item(), sync_dist=True, on_step=True, on_epoch=True)

    assert validate(model(validation_step=validation_step), DataLoader(VALUES[:6])) == [{"rare_epoch": 20}]


@check
def callbacks_see_a_training_steps_synced_value():
    class Reads(pl.Callback):
        def on_train_batch_end(self, trainer, module, *arguments):
            module.seen.append(trainer.callback_metrics["rank"].item())

    def training_step(self, batch):
        for name in ("rank", "other")[:: 1 if RANK else -1]:
            self.log(name, float(RANK if name == "rank" else 100), sync_dist=True)
        return self.weight.sum()

    trainer(callbacks=[Reads()]).fit(module := model(training_step=training_step, seen=[]), files(VALUES))
    assert set(module.seen) == {(RANKS - 1) / 2}


@check
def a_checkpoint_sees_the_synced_value_that_a_callback_logged_in_the_same_step():
    class Logging(pl.Callback):
        def on_train_batch_end(self, trainer, module, *arguments):
            module.log_dict({f"rank {number}": float(RANK) for number in range(module.names)}, sync_dist=True)

    class Reads(pl.callbacks.Checkpoint):
        def on_train_batch_end(self, trainer, module, *arguments):
            module.seen += [value.item() for value in trainer.callback_metrics.values()]

    for members in ({"names": 1}, {"names": 40, "on_train_batch_end": lambda self, outputs, batch, batch_idx: None}):
        used = trainer(callbacks=[Logging(), Reads()], enable_checkpointing=True, max_steps=2)
        used.fit(module := model(seen=[], **members), files(VALUES))
        assert module.seen == [(RANKS - 1) / 2] * 2 * module.names


@check
def one_rank_may_read_the_values_before_the_others():
    class Logging(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.log("early", float(RANK), sync_dist=True)
            if RANK == 0:  # as a progress bar does
                assert trainer.callback_metrics["early"] == (RANKS - 1) / 2
            module.log("late", float(RANK), sync_dist=True)
            assert trainer.callback_metrics["late"] == (RANKS - 1) / 2

    trainer(callbacks=[Logging()]).fit(model(), bm.DatasetLoader(VALUES, 2))


@check
def values_stay_within_their_own_process_group():
    groups = [dist.new_group([0]), dist.new_group(range(1, RANKS))]

    def validation_step(self, batch):
        options = {"sync_dist": True, "sync_dist_group": groups[RANK > 0], "on_step": True, "on_epoch": True}
        self.log("sum", batch.sum(), reduce_fx="sum", **options)

    first = VALUES[::RANKS].sum()
    results = validate(model(validation_step=validation_step), LOADERS["rows"](VALUES))
    assert results == [{"sum_epoch": VALUES.sum() - first if RANK else first}]


@check
def one_name_with_two_reductions_is_refused_on_every_rank():
    module = model(
        validation_step=lambda self, _: self.log("x", 1.0, sync_dist=True, reduce_fx=("sum", "max")[RANK > 0])
    )
    with pytest.raises(bm.BatchMoveError, match="some ranks log it as a max, and others as a sum"):
        validate(module, DataLoader(VALUES))


@check
def a_rank_that_lightning_lets_skip_the_loop_keeps_nobody_waiting():
    module = Logs()
    module.allow_zero_length_dataloader_with_multiple_devices = True
    results = validate(module, DataLoader(VALUES[: 7 * (RANK == 0)], 2), use_distributed_sampler=False)
    if RANK == 0:
        assert_has(results[0], truth(VALUES))


@check
def a_step_that_draws_its_own_batches_is_exact():
    def one(self, dataloader_iter):
        log_all(self, batch := next(dataloader_iter)[0])
        self.total.update(batch)

    def every(self, dataloader_iter):
        for batch, _, _ in dataloader_iter:
            log_all(self, batch)
            self.total.update(batch)

    for step in (one, every):
        for name in ("rows", "files"):
            module = model(validation_step=step, predict_step=lambda self, dataloader_iter: next(dataloader_iter)[0])
            module.total = tm.SumMetric()
            assert_has(validate(module, LOADERS[name](VALUES))[0], truth(VALUES))
            assert module.total.compute() == VALUES.sum()
            predictions = everyones(trainer().predict(module, LOADERS[name](VALUES)))
            assert sorted(torch.cat(predictions).tolist()) == sorted(VALUES.tolist())


@check
def combined_loaders_that_end_together_are_exact():
    module = model(validation_step=lambda self, batch: log_all(self, batch["a"] + batch["b"]))
    for mode in ("min_size", "max_size", "max_size_cycle"):
        loaders = pl.utilities.CombinedLoader({name: LOADERS["rows"](VALUES) for name in "ab"}, mode)
        assert_has(validate(module, loaders)[0], truth(VALUES * 2))


@check
def the_longest_of_combined_loaders_is_exact():
    def validation_step(self, batch):
        log_all(self, batch["long"])

    for mode, short in (("max_size", VALUES[:RANKS]), ("max_size_cycle", VALUES[:1])):
        loaders = {"short": LOADERS["rows"](short), "long": LOADERS["rows"](VALUES)}
        results = validate(model(validation_step=validation_step), pl.utilities.CombinedLoader(loaders, mode))
        assert_has(results[0], truth(VALUES))


@check
def torchtext_loaders_are_exact():
    def rows(self, batch):
        log_all(self, batch[1].float())

    dataset = text_dataset(7)
    loader = bm.TorchtextLoader(data.Iterator(dataset, 1, shuffle=False), transform=lambda b: (b.text[0], b.row))
    assert_has(validate(model(validation_step=rows), loader)[0], truth(torch.arange(7.0)))

    def tokens(self, batch):
        self.log("tokens", float(batch[0].numel()), reduce_fx="sum", sync_dist=True)
        self.log("streams", float(batch[0].shape[1]), sync_dist=True)

    for streams, mean in ((1, 1), (RANKS + 1, (RANKS + 3) / (RANKS + 1))):
        iterator = data.BPTTIterator(stream_dataset(120), streams, 7)
        loader = bm.TorchtextLoader(iterator, transform=lambda batch: (batch.text, batch.target))
        expected = {"tokens": 120 - streams, "streams": mean}
        assert_has(validate(model(validation_step=tokens), loader)[0], expected)


class Writer(pl.callbacks.BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.by_batch, self.by_epoch = [], []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        self.by_batch.append((prediction.tolist(), batch_indices))

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.by_epoch = [prediction.tolist() for prediction in predictions], batch_indices[0]


@check
def each_sample_is_predicted_once():
    for name, make in LOADERS.items():
        for values in (VALUES, FEW):
            returned = trainer(callbacks=[writer := Writer()]).predict(model(), make(values))
            mine = [batch.tolist() for batch in returned]
            assert sorted(value for batch in everyones(mine) for value in batch) == sorted(values.tolist()), name
            assert mine == writer.by_epoch[0] == [batch for batch, _ in writer.by_batch], name
            if name == "rows":
                assert writer.by_epoch[1] == [rows for _, rows in writer.by_batch]
                assert [values[rows].tolist() for rows in writer.by_epoch[1]] == mine
    returned = trainer().predict(model(), [LOADERS["rows"](VALUES[:1]), files(VALUES)])
    assert [sum(map(len, everyones(each))) for each in returned] == [1, 7]


@check
def a_writer_that_gathers_at_each_step_is_refused_and_does_not_hang():
    class Gathering(Writer):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
            if batch_idx == 0:  # at the last step too, the ranks with real batches would wait until the others exit
                module.all_gather(prediction)

    used = trainer(callbacks=[Gathering()])
    with pytest.raises(bm.BatchMoveError, match="waits for all ranks") if RANK else contextlib.nullcontext():
        used.predict(model(), LOADERS["rows"](VALUES))


@check
def metrics_can_be_copied_after_a_run():
    module = model(validation_step=lambda self, batch: self.scores.update(batch, None))
    module.scores = Scalars()
    validate(module, LOADERS["rows"](VALUES[:RANKS]))
    for scores in (copy.deepcopy(module.scores), pickle.loads(pickle.dumps(module.scores))):
        scores.update(VALUES[:1] * 0, None)
        assert scores.compute() == pytest.approx(VALUES[:RANKS].mean().item() / 2)


@check
def predictions_can_be_collected():
    for count, size in ((7, 2), (7, 1), (1, 1)):
        loader = bm.DatasetLoader(range(count), size, lengths=[3, 1, 4, 1, 5, 9, 2][:count])
        module = model(predict_step=lambda self, batch: [f"row {row}" for row in batch.tolist()])
        assert bm.collect(trainer().predict(module, loader), loader) == [f"row {row}" for row in range(count)]


@check
def the_steps_of_a_validation_that_ran_can_be_collected():
    def on_validation_epoch_end(self):
        assert bm.collect(outputs, loader) == sorted(set(everyones([row for rows in outputs for row in rows])))
        sizes.append(len(outputs))
        outputs.clear()

    outputs, sizes, loader = [], [], bm.DatasetLoader(range(7), 1, lengths=[3, 1, 4, 1, 5, 9, 2])
    module = model(
        validation_step=lambda self, batch: outputs.append(batch.tolist()),
        on_validation_epoch_end=on_validation_epoch_end,
    )
    trainer(num_sanity_val_steps=1).fit(module, bm.DatasetLoader(range(RANKS), 1), loader)
    assert sizes == [1, len(loader)]


@check
def a_sampled_epoch_of_any_length_counts_each_good_sample_once():
    def validation_step(self, batch, batch_idx):
        log_all(self, batch)
        self.total.update(batch)
        self.outputs.append(batch)

    def on_validation_epoch_end(self):
        collected, rows = bm.collect(self.outputs, loader, return_rows=True)
        assert collected.tolist() == good.tolist() == values[rows].tolist() and self.total.compute() == good.sum()
        self.total.reset()
        self.outputs.clear()

    def on_train_epoch_end(self):
        assert self.trainer.callback_metrics["mean"] == pytest.approx(good.mean())
        assert self.trainer.callback_metrics["min"] == good.min()
        steps.append(self.trainer.num_training_batches)
        self.trainer.callback_metrics.clear()

    values, steps = torch.arange(1.0, 19) ** 2, []
    good = values[torch.arange(18) % 3 == 2]
    options = {"batch_sampler": Regrouping(18), "on_error": "skip"}
    loader = bm.DatasetLoader(Damaged(values, [row for row in range(18) if row % 3 < 2]), seed=0, **options)
    module = model(
        validation_step=validation_step,
        on_validation_epoch_end=on_validation_epoch_end,
        on_train_epoch_end=on_train_epoch_end,
    )
    module.total, module.outputs = tm.SumMetric(), []
    torch.manual_seed(RANK)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skipped")
        trainer(max_epochs=4).fit(module, bm.DatasetLoader(values, **options), loader)
        assert bm.collect(trainer().predict(module, loader), loader, return_rows=True)[0].tolist() == good.tolist()
    assert len(set(steps)) > 1


@check
def checkpoints_and_the_progress_bar_work_with_a_rank_that_has_no_sample():
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = pl.callbacks.ModelCheckpoint(directory, monitor="mean")
        used = trainer(max_epochs=2, callbacks=[checkpoint], enable_checkpointing=True, enable_progress_bar=True)
        used.fit(Logs(), files(VALUES), bm.DatasetLoader(VALUES[:1], 1))
        dist.barrier()
    assert checkpoint.best_model_score == 9


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", bm.BatchMoveWarning)
    validate(Logs(), DataLoader(VALUES))  # it starts the process group
    for function in CHECKS:
        if all(word in function.__name__ for word in sys.argv[1:]):
            print(function.__name__, flush=True)
            function()
    dist.barrier()
    dist.destroy_process_group()
    print(f"rank {RANK} is done")
