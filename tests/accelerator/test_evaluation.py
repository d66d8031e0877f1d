"""Counts, fillers and predictions, when batches go to a device and are read ahead."""

import pytest
import pytorch_lightning as pl
import torch

import batchmove as bm
from tests.accelerator.device import DEVICE
from tests.accelerator.lightning_support import trainer
from tests.helpers import Frozen, Plain, t
from tests.lightning.recorder import loader, recorder
from tests.lightning.test_counting import LOADERS, Model


@pytest.mark.parametrize("kind", [dict, Plain, Frozen])
def test_predictions_of_any_type_come_back_to_the_host(kind):
    def predict_step(self, batch):
        assert batch.device == DEVICE
        return kind(x=batch * 2)

    (prediction,) = trainer(pl).predict(recorder(pl, predict_step=predict_step), loader(t(3)))
    doubled = prediction["x"] if kind is dict else prediction.x
    assert type(prediction) is kind and doubled.is_cpu and doubled.tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    "kind", ["DataLoader", "batch sampler", "stream", "budget", "IterableLoader", "IterableLoader, function"]
)
def test_each_step_is_weighed_by_its_own_batch_and_not_by_one_that_was_read_ahead(kind):
    make, model = LOADERS[kind], Model()
    model.prefetch_depth = 2
    trainer(pl, max_epochs=2).fit(model, make(), [make(), make()])
    model.assert_weighed_by_columns()


@pytest.mark.parametrize("is_sized", [True, False])
def test_a_filler_that_was_read_ahead_does_not_hide_a_real_batch(is_sized):
    batches = torch.arange(9.0).split(1)
    stream = bm.IterableLoader(batches if is_sized else lambda: iter(batches), shard=True, rank=1, world_size=2)
    module = recorder(pl, predict_step=lambda self, batch: batch, prefetch_depth=2)
    assert torch.cat(trainer(pl).predict(module, stream)).tolist() == [1, 3, 5, 7]
