import copy
import itertools

import pytest
import torch
from torch_geometric.data import Batch
from torchtext import data

import batchmove as bm
from batchmove.lightning import BatchMoveMixin
from batchmove.lightning._settings import rules_of
from tests.helpers import (
    Plain,
    graph,
    hetero_graph,
    stream_dataset,
    t,
    text_batch,
)
from tests.lightning.recorder import STAGES, loader, recorder, run_stage, trainer

SIZED = {
    "torchtext": text_batch,
    "bptt": lambda n: next(iter(data.BPTTIterator(stream_dataset(), n, 9))),
    "graphs": lambda n: Batch.from_data_list([graph(4)] * n),
    "hetero": lambda n: Batch.from_data_list([hetero_graph(2)] * n),
    "ragged": lambda n: ([t(3, 4, 4)] * n, [{"boxes": t(5, 4)}] * n),
}


def logging_module(pl, values, **options):
    def look(module, batch):
        module.log("one", value := next(values), on_epoch=True, on_step=False, **options)
        module.log_dict({"many": value}, on_epoch=True, on_step=False, **options)

    return recorder(pl, look)


@pytest.mark.parametrize("kind", SIZED)
@pytest.mark.parametrize("stage", STAGES[:3])
def test_logging_weights_by_the_true_batch_size(pl, kind, stage):
    run_stage(used := trainer(pl), stage, logging_module(pl, iter([0.0, 8.0])), loader(SIZED[kind](6), SIZED[kind](2)))
    assert used.callback_metrics["one"] == used.callback_metrics["many"] == 2


def test_a_given_batch_size_wins_and_an_unknown_one_does_no_harm(pl):
    run_stage(used := trainer(pl), "test", logging_module(pl, iter([0.0, 8.0]), batch_size=1), loader(t(6), t(2)))
    assert used.callback_metrics["one"] == 4
    odd = [{"x": t(n), "table": t(99)} for n in (6, 2)]
    run_stage(used, "test", logging_module(pl, iter([0.0, 8.0])), loader(*odd))
    assert used.callback_metrics["one"] == 2


def test_logging_with_several_loaders(pl):
    loaders = [loader(text_batch(6), text_batch(2)), loader([t(1), t(1)], [t(3), t(3)])]
    run_stage(used := trainer(pl), "fit", logging_module(pl, iter([0.0, 8.0])), loaders)
    assert used.callback_metrics["one"] == 2
    run_stage(used, "validate", logging_module(pl, iter([0.0, 8.0] * 2)), loaders)
    assert [used.callback_metrics[f"one/dataloader_idx_{index}"] for index in (0, 1)] == [2, 6]


def test_a_guess_that_lightning_would_make_in_silence_is_reported_once(pl):
    module = logging_module(pl, iter([0.0, 8.0]))
    batches = [{"x": t(5, n), "box": Plain(y=t(n))} for n in (6, 2)]
    with pytest.warns(bm.BatchMoveWarning, match=r"(?s)Lightning's guess of 5.*dims=") as caught:
        run_stage(used := trainer(pl), "test", module, loader(*batches))
    assert [warning.category for warning in caught].count(bm.BatchMoveWarning) == 1
    module = logging_module(pl, iter([0.0, 8.0]))
    module.batch_mover = {"dims": {"x": 1}}
    run_stage(used, "test", module, loader(*batches))
    assert used.callback_metrics["one"] == 2


def test_a_batch_with_no_rows_counts_as_one(pl):
    run_stage(used := trainer(pl), "test", logging_module(pl, iter([0.0, 8.0])), loader(t(), t()))
    assert used.callback_metrics["one"] == 4


def in_doubt(count=5):
    return [t(3, 4 + number) for number in range(count)]


def test_a_doubt_about_the_size_reaches_the_user_once_and_only_if_the_size_is_needed(pl):
    run_stage(trainer(pl), "fit", recorder(pl, lambda module, _: module.log("step", 1.0)), loader(in_doubt()))
    module = logging_module(pl, itertools.repeat(1.0))
    with pytest.warns(bm.BatchMoveWarning, match="two ways") as caught:
        trainer(pl, max_epochs=2).fit(module, *[loader(in_doubt(), in_doubt(4))] * 2)
        trainer(pl, precision="64-true").test(module, loader(in_doubt()))
    assert [warning.category for warning in caught].count(bm.BatchMoveWarning) == 1


def test_each_module_reads_a_short_last_batch_as_it_read_the_full_ones(pl):
    full, last, module = [t(n) for n in range(4, 10)], [t(9), t(9)], logging_module(pl, iter([0.0, 8.0]))
    run_stage(used := trainer(pl), "test", module, loader(full, last))
    assert used.callback_metrics["one"] == 2
    for other in (copy.deepcopy(module), recorder(pl)):
        assert rules_of(other).splitting.batch_size(last) == 9


def log_from(where):
    return lambda *args: args[where].log("one", 8.0 * args[-1], on_epoch=True, on_step=False)


@pytest.mark.parametrize("has_mixin", ["module", "datamodule"])
@pytest.mark.parametrize(
    "source", ["positional", "nested", "module start", "module end", "callback start", "callback end"]
)
def test_the_size_is_right_wherever_in_the_step_the_value_is_logged(pl, has_mixin, source):
    def look(module, batch):
        value = 8.0 * len(module.seen)
        if source == "positional":
            module.log("one", value, False, None, False, True, "mean", False, False, None, True, None)
        elif source == "nested":
            module.inner._current_fx_name = "training_step"  # Lightning sets it only on the outer module
            module.inner.log("one", value, on_epoch=True, on_step=False)

    owner, _, moment = source.partition(" ")
    hook = {f"on_train_batch_{moment}": log_from(0)}
    module = recorder(pl, look, has_mixin == "module", **hook if owner == "module" else {})
    module.inner = pl.LightningModule()
    callbacks = [type("Logging", (pl.Callback,), hook)()] if owner == "callback" else []
    bases = (BatchMoveMixin, pl.LightningDataModule)[has_mixin == "module" :]
    source_of_data = type("Data", bases, {"train_dataloader": lambda _: loader(text_batch(6), text_batch(2))})()
    (used := trainer(pl, callbacks=callbacks)).fit(module, datamodule=source_of_data)
    assert used.callback_metrics["one"] == 2


def test_a_log_method_of_another_kind_is_left_alone(pl):
    stock = type(recorder(pl, lambda module, batch: module.log("a message"), mixin=False, log=lambda self, text: None))
    assert run_stage(trainer(pl), "test", type("Model", (BatchMoveMixin, stock), {})(), loader(t(1))) == [None]


def test_a_compiled_step_logs_with_the_true_size(pl):
    class Model(type(recorder(pl))):
        def test_step(self, batch):
            self.log("one", batch["x"].max())

    module = Model()
    module.batch_mover, used = {"dims": {"x": 1}}, trainer(pl)
    used.test(torch.compile(module, backend="eager"), loader({"x": torch.zeros(5, 6)}, {"x": torch.full((5, 2), 8.0)}))
    assert used.callback_metrics["one"] == 2
