"""`collect` in a Trainer's hooks, on one rank. tests/scripts/evaluating.py has several."""

import pytest

import batchmove as bm
from tests.lightning.recorder import recorder, trainer


def bucketed():
    return bm.DatasetLoader(range(12), 2, lengths=lambda row: 1 + row * 7 % 5)


@pytest.mark.parametrize("wrap", [lambda loader: loader, bm.Prefetcher])
@pytest.mark.parametrize(
    ("options", "sizes"),
    [({"num_sanity_val_steps": 2}, [4, 12]), ({"limit_val_batches": 0.5}, [6]), ({"fast_dev_run": True}, [2])],
)
def test_at_the_end_of_a_validation_it_takes_the_steps_that_ran(pl, wrap, options, sizes):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        kept[dataloader_idx].append(batch.tolist())

    def on_validation_epoch_end(self):
        for outputs, loader in zip(kept, self.trainer.val_dataloaders, strict=True):
            results.append(bm.collect(outputs, loader))
            assert results[-1] == sorted(row for rows in outputs for row in rows)
            outputs.clear()

    kept, results = ([], []), []
    module = recorder(pl, validation_step=validation_step, on_validation_epoch_end=on_validation_epoch_end)
    trainer(pl, **options).fit(module, bucketed(), [wrap(bucketed()), wrap(bucketed())])
    assert [*map(len, results[::2])] == sizes


def test_predictions_that_were_cut_short_do_not_shift_in_silence(pl):
    module, loader = recorder(pl, predict_step=lambda self, batch: batch.tolist()), bucketed()
    outputs = trainer(pl, limit_predict_batches=2).predict(module, loader)
    assert bm.collect(outputs, loader, return_rows=True) == (sorted(outputs[0] + outputs[1]),) * 2
    with pytest.raises(bm.BatchMoveError, match="return_rows=True"):
        bm.collect(outputs, loader)


def test_at_the_end_of_a_training_epoch_it_takes_the_steps_that_ran(pl):
    def on_train_epoch_end(self):
        result, rows = bm.collect(self.seen, self.trainer.train_dataloader, return_rows=True)
        assert result.tolist() == rows
        sizes.append(len(rows))
        self.seen.clear()

    sizes, module = [], recorder(pl, on_train_epoch_end=on_train_epoch_end)
    trainer(pl, max_epochs=2, limit_train_batches=3).fit(module, bm.DatasetLoader(range(12), 2, shuffle=True))
    assert sizes == [6, 6]
