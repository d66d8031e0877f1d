import pytest
import torch

import batchmove as bm
from tests.helpers import Frozen, t
from tests.lightning.recorder import loader, recorder, trainer
from tests.loaders.resumable import LOADERS, identify


@pytest.mark.parametrize("wrap", [lambda source: source, bm.Prefetcher])
def test_a_prediction_writer_gets_each_batchs_dataset_rows(pl, wrap):
    by_batch, by_epoch = [], []

    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *rest):
            by_batch.append(batch_indices)

        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            by_epoch.extend(rows for steps in batch_indices for rows in steps)

    module = recorder(pl, lambda module, batch: identify(batch))
    loaders = [wrap(LOADERS[kind]()) for kind in ("bucket", "dataset with a budget")]
    trainer(pl, callbacks=[Writer("batch_and_epoch")]).predict(module, loaders)
    assert by_batch == by_epoch == module.seen and sum(map(len, by_epoch)) == 46


class Sealed:
    """Only a registered function can move it."""

    def __init__(self, device):
        self.device = device


def test_predictions_of_any_type_go_to_the_host_by_our_handlers_and_without_the_rules(pl):
    registry = bm.Registry()
    registry.register(Sealed, lambda sealed, device: Sealed(device.type))
    module = recorder(pl, predict_step=lambda self, batch: Frozen(batch["x"], Sealed("far")))
    module.batch_mover = bm.Mover(registry=registry, dtype={"x": torch.float64})
    (prediction,) = trainer(pl).predict(module, loader({"x": t(2)}))
    assert type(prediction) is Frozen and prediction.x.tolist() == [0, 1] and prediction.y.device == "cpu"


def test_predictions_are_kept_only_if_someone_wants_them(pl):
    class Looks(pl.Callback):
        def on_predict_epoch_end(self, trainer, module):
            module.seen = trainer.predict_loop.predictions

    module = recorder(pl, predict_step=lambda self, batch: batch)
    assert trainer(pl, callbacks=[Looks()]).predict(module, loader(t(2)), return_predictions=False) is None
    assert module.seen == []
