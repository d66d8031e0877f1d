import pytest
from torch_geometric.data import Batch
from torchtext import data

from tests.helpers import (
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
