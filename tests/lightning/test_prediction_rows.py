import pytest

import batchmove as bm
from tests.lightning.recorder import recorder, trainer
from tests.loaders.resumable import LOADERS, identify


@pytest.mark.parametrize("wrap", [lambda loader: loader, bm.Prefetcher])
def test_a_prediction_writer_gets_each_batchs_dataset_rows(pl, wrap):
    by_batch, by_epoch = [], []

    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *rest):
            by_batch.append(batch_indices)

        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            by_epoch.extend(rows for loader in batch_indices for rows in loader)

    module = recorder(pl, lambda module, batch: identify(batch))
    loaders = [wrap(LOADERS[kind]()) for kind in ("bucket", "dataset with a budget")]
    trainer(pl, callbacks=[Writer("batch_and_epoch")]).predict(module, loaders)
    assert by_batch == by_epoch == module.seen and sum(map(len, by_epoch)) == 46
