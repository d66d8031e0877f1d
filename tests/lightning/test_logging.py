import copy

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


def test_a_given_batch_size_wins(pl):
    run_stage(used := trainer(pl), "test", logging_module(pl, iter([0.0, 8.0]), batch_size=1), loader(t(6), t(2)))
    assert used.callback_metrics["one"] == 4


def test_logging_with_several_loaders(pl):
    loaders = [loader(text_batch(6), text_batch(2)), loader([t(1), t(1)], [t(3), t(3)])]
    run_stage(used := trainer(pl), "fit", logging_module(pl, iter([0.0, 8.0])), loaders)
    assert used.callback_metrics["one"] == 2
    run_stage(used, "validate", logging_module(pl, iter([0.0, 8.0] * 2)), loaders)
    assert [used.callback_metrics[f"one/dataloader_idx_{index}"] for index in (0, 1)] == [2, 6]


def test_a_count_that_nobody_knows_is_an_error_and_a_rule_cures_it(pl):
    module = logging_module(pl, iter([0.0, 8.0]))
    batches = [{"x": t(5, n), "box": Plain(y=t(n))} for n in (6, 2)]
    with pytest.raises(bm.BatchMoveError, match=r"(?s)neither the loader nor the batch.*Pass batch_size.*'x'"):
        run_stage(trainer(pl), "test", module, loader(*batches))
    module = logging_module(pl, iter([0.0, 8.0]))
    module.batch_mover = {"dims": {"x": 1}}
    run_stage(used := trainer(pl), "test", module, loader(*batches))
    assert used.callback_metrics["one"] == 2


def test_a_batch_with_no_rows_counts_as_one(pl):
    run_stage(used := trainer(pl), "test", logging_module(pl, iter([0.0, 8.0])), loader(t(), t()))
    assert used.callback_metrics["one"] == 4


def test_the_count_is_needed_only_for_an_epochs_mean(pl):
    def look(module, batch):
        module.log("step", 1.0, on_step=True, on_epoch=False)
        module.log("sum", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")

    run_stage(used := trainer(pl), "test", recorder(pl, look), loader(*[{"x": t(6), "table": t(99)}] * 2))
    assert used.callback_metrics["sum"] == 2


def test_combined_evaluation_loaders_need_a_batch_size_where_their_counts_differ(pl):
    def combined(mode, second):
        return pl.utilities.CombinedLoader({"a": loader(t(6), t(2)), "b": loader(*map(t, second))}, mode)

    for mode, second in (("min_size", [6, 2]), ("max_size", [6])):
        run_stage(used := trainer(pl), "test", logging_module(pl, iter([0.0, 8.0])), combined(mode, second))
        assert used.callback_metrics["one"] == 2
    with pytest.raises(bm.BatchMoveError, match=r"\(2 in 'a', 5 in 'b'\).*Pass batch_size"):
        run_stage(trainer(pl), "test", logging_module(pl, iter([0.0, 8.0])), combined("min_size", [6, 5]))
    run_stage(used, "test", logging_module(pl, iter([0.0, 8.0]), batch_size=3), combined("min_size", [6, 5]))
    assert used.callback_metrics["one"] == 4


def test_a_step_that_draws_its_batches_is_weighed_by_the_one_that_it_has_drawn(pl):
    def drawing(count):
        def test_step(self, dataloader_iter):
            batches = [next(dataloader_iter) for _ in range(count)]
            self.log("one", 8.0 * batches[-1][1])

        return recorder(pl, test_step=test_step)

    run_stage(used := trainer(pl), "test", drawing(1), loader(t(6), t(2)))
    assert used.callback_metrics["one"] == 2
    with pytest.raises(bm.BatchMoveError, match=r"has drawn 2 batches.*Pass batch_size"):
        run_stage(used, "test", drawing(2), loader(t(6), t(2)))


def test_a_step_that_finds_nothing_to_draw_is_over_when_the_epoch_ends(pl):
    module = recorder(
        pl,
        test_step=lambda self, dataloader_iter: self.log("one", next(dataloader_iter)[0].sum()),
        on_test_epoch_end=lambda self: self.log("end", 3.0),
    )
    assert trainer(pl).test(module, bm.IterableLoader(lambda: iter([t(2)])), verbose=False) == [{"one": 1, "end": 3}]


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
