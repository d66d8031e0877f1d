"""Fillers, on real ranks and on one process whose loaders were told that they are the second of two."""

import pytest
import pytorch_lightning
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st

import batchmove as bm
from tests.lightning.recorder import on_ranks, one_of_two_ranks, recorder, trainer

VALUES = torch.tensor([9.0, 1, 2, 4, 3, 20])


def test_evaluation_is_exact_on_three_ranks():
    output = on_ranks(3, "tests/scripts/evaluating.py")
    assert all(f"rank {rank} is done" in output for rank in range(3))


@settings(max_examples=15)
@given(count=st.integers(1, 9), size=st.integers(1, 3), ranks=st.integers(2, 4), is_stream=st.booleans())
def test_the_ranks_results_add_up_to_the_datasets(count, size, ranks, is_stream):
    values, logged, predicted = 2.0 ** torch.arange(count), 0, []
    for rank in range(ranks):
        place = {"rank": rank, "world_size": ranks}
        if is_stream:
            loader = bm.IterableLoader(values.split(size), shard=True, **place)
        else:
            loader = bm.DatasetLoader(values, size, **place)
        logged += trainer(pytorch_lightning).test(summing(pytorch_lightning), loader, verbose=False)[0]["sum"]
        predicted += trainer(pytorch_lightning).predict(
            recorder(pytorch_lightning, predict_step=lambda self, batch: batch), loader
        )
    assert logged == values.sum() and sorted(torch.cat(predicted).tolist()) == values.tolist()


def second_rank(count):
    return bm.DatasetLoader(VALUES[:count], 1, rank=1, world_size=2)


def summing(pl, pick=lambda batch: batch):
    def look(module, batch):
        module.log("sum", pick(batch).sum(), reduce_fx="sum", on_step=False, on_epoch=True, sync_dist=True)
        module.log("mean", pick(batch).mean(), on_step=False, on_epoch=True, sync_dist=True)

    return recorder(pl, look)


def test_without_a_process_group_a_filler_is_left_out_too(pl):
    used = trainer(pl, strategy=one_of_two_ranks(pl, 1))
    assert used.test(summing(pl), bm.DatasetLoader(VALUES[:5], 1), verbose=False) == [{"sum": 5, "mean": 2.5}]


def test_a_strategys_own_wrapper_around_the_loader_hides_no_filler(pl):
    class DeviceLoader:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return iter(self.loader)

    (strategy := one_of_two_ranks(pl, 1)).process_dataloader = DeviceLoader
    results = trainer(pl, strategy=strategy).test(summing(pl), bm.DatasetLoader(VALUES[:5], 1), verbose=False)
    assert results == [{"sum": 5, "mean": 2.5}]


def test_a_compiled_step_leaves_a_filler_out(pl):
    def test_step(self, batch):
        self.total.update(batch * 2)
        self.log("sum", batch.sum() * (1 + 100 * self.is_filler_step()), reduce_fx="sum")

    module = recorder(pl, test_step=test_step)
    module.total = torchmetrics.SumMetric()
    assert trainer(pl).test(torch.compile(module, backend="eager"), second_rank(5), verbose=False) == [{"sum": 5}]
    assert module.total.compute() == 10


def test_a_filler_beside_another_loaders_real_batch_is_refused_in_evaluation_only(pl):
    def loaders():
        return pl.utilities.CombinedLoader([second_rank(5), second_rank(6)], "min_size")

    with pytest.raises(bm.BatchMoveError, match=r'(?s)only some are fillers.*mode="sequential"'):
        trainer(pl).test(summing(pl, lambda batch: batch[1]), loaders(), verbose=False)
    (used := trainer(pl)).fit(summing(pl, lambda batch: batch[1]), loaders())
    assert used.callback_metrics["sum"] == 25


def test_a_filler_that_is_drawn_along_with_a_real_batch_is_refused(pl):
    def predict_step(self, dataloader_iter):
        return [batch for batch, _, _ in dataloader_iter]

    with pytest.raises(bm.BatchMoveError, match=r"(?s)drew 3 batches at once.*before you draw the next"):
        trainer(pl).predict(recorder(pl, predict_step=predict_step), second_rank(5))


def test_a_metric_is_still_the_loss_of_a_filler_in_training_and_is_left_as_it_was(pl):
    def training_step(self, batch):
        self.seen.append((loss := self.error(self.weight * batch, batch * 0)).item())
        return loss * 0

    module = recorder(pl, training_step=training_step)
    module.error = torchmetrics.MeanAbsoluteError()
    before = set(vars(module.error))
    trainer(pl).fit(module, second_rank(5))
    assert module.seen == [1, 4, 9] and module.error.compute() == 2.5 and set(vars(module.error)) == before


def test_a_metric_may_be_reset_in_a_filler_step(pl):
    def look(module, batch):
        module.total.update(batch)
        if module.is_filler_step():
            module.total.reset()

    module = recorder(pl, look)
    module.total = torchmetrics.SumMetric()
    trainer(pl).test(module, second_rank(5), verbose=False)
    assert not module.total.update_called


@pytest.mark.parametrize("limit", [None, 4])
def test_one_stream_may_serve_training_and_validation(pl, limit):
    stream = bm.IterableLoader(lambda: iter(torch.arange(9).split(1)), shard=True, rank=1, world_size=2)
    module = recorder(pl, lambda module, batch: (module.trainer.training, module.is_filler_step()))
    trainer(pl, val_check_interval=1, limit_val_batches=limit).fit(module, stream, stream)
    one_pass = [False] * 4 + [True]
    assert [is_filler for is_training, is_filler in module.seen if is_training] == one_pass
    assert [is_filler for is_training, is_filler in module.seen if not is_training] == one_pass[:limit] * 5
