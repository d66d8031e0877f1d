"""`on_error="skip"` on one rank, where a batch with no good sample is a filler at any step."""

import pytest
import torch
import torchmetrics

import batchmove as bm
from tests.lightning.recorder import Damaged, recorder, trainer

pytestmark = pytest.mark.filterwarnings("ignore:skipped the dataset")
VALUES = 2.0 ** torch.arange(12)
BAD = [(0, 1), (0, 1, 2, 3, 7), (4, 5, 8), (1, 10, 11)]


def skipping(bad):
    good = [row for row in range(12) if row not in bad]
    return bm.DatasetLoader(Damaged(VALUES, bad), 2, on_error="skip", seed=0), good


def from_a_function(loader):
    return bm.IterableLoader(lambda: loader)


@pytest.mark.parametrize(("bad", "sync_dist"), [*zip(BAD, [False, True, False, True], strict=True)])
@pytest.mark.parametrize("wrap", [lambda loader: loader, bm.Prefetcher, bm.IterableLoader, from_a_function])
def test_logged_values_and_metrics_are_those_of_the_good_samples(pl, bad, sync_dist, wrap):
    def look(module, batch):
        if not module.training:
            module.log("mean", batch.double().mean(), sync_dist=sync_dist)
            module.log("sum", batch.sum(), reduce_fx="sum", sync_dist=sync_dist)
            module.total.update(batch)
            module.log("total", module.total)

    loader, good = skipping(bad)
    module, used = recorder(pl, look), trainer(pl, max_epochs=2, num_sanity_val_steps=1)
    module.total = torchmetrics.SumMetric()
    used.fit(module, [0], wrap(loader))
    expected = {"mean": VALUES[good].mean(), "sum": VALUES[good].sum(), "total": VALUES[good].sum()}
    torch.testing.assert_close(used.callback_metrics, expected, check_dtype=False)


def test_a_filler_gives_the_logger_no_value_for_its_step(pl):
    class Logger(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            logged.extend(value for name, value in metrics.items() if name == "first")

    def look(module, batch):
        module.log("first", batch[0], on_step=True, on_epoch=False, sync_dist=True)

    logged = []
    trainer(pl, logger=Logger()).test(recorder(pl, look), skipping((0, 1, 6, 7))[0], verbose=False)
    assert logged == VALUES[[2, 4, 8, 10]].tolist()


@pytest.mark.parametrize("bad", BAD)
def test_predictions_and_their_rows_are_those_of_the_good_samples(pl, bad):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *rest):
            assert prediction.tolist() == VALUES[batch_indices].tolist()
            written.extend(batch_indices)

        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            assert [row for rows in batch_indices[0] for row in rows] == good

    (loader, good), written = skipping(bad), []
    module = recorder(pl, predict_step=lambda self, batch: self.seen.append(batch) or batch)
    predictions = trainer(pl, callbacks=[Writer("batch_and_epoch")]).predict(module, loader)
    assert torch.cat(predictions).tolist() == VALUES[good].tolist() and written == good
    for outputs in (predictions, module.seen):
        collected, rows = bm.collect(outputs, loader, return_rows=True)
        assert collected.tolist() == VALUES[good].tolist() and rows == good
    with pytest.raises(bm.BatchMoveError, match=f"row {bad[0]} has no output"):
        bm.collect(predictions, loader)
