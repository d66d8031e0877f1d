import gc
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from tests.helpers import bucket, by_rank, text_dataset
from tests.lightning.recorder import on_ranks, one_of_two_ranks, recorder, run_stage, trainer
from tests.scripts import tensor_parallel


def test_tensor_parallel_ranks_get_the_same_batches_and_data_ranks_share_them_out(tmp_path):
    on_ranks(4, tensor_parallel.__file__, tmp_path)
    every_row = list(range(tensor_parallel.ROWS))
    first, second, third, fourth = by_rank(tmp_path)
    assert first["two"] == second["two"] and third["two"] == fourth["two"]
    assert [sorted(a + b) for a, b in zip(first["two"], third["two"], strict=True)] == [every_row] * 3
    assert first["one"] == second["one"] == third["one"] == fourth["one"]
    assert [sorted(rows) for rows in first["one"]] == [every_row] * 5


def rows_on(pl, rank, loader):
    module = recorder(pl, lambda _, batch: getattr(batch, "row", batch).tolist())
    steps = run_stage(trainer(pl, strategy=one_of_two_ranks(pl, rank)), "fit", module, loader)
    return [row for step in steps for row in step]


LOADERS = {
    "torchtext": lambda: bm.TorchtextLoader(bucket(text_dataset(8), 2)),
    "stream": lambda: bm.IterableLoader(lambda: iter(torch.arange(8).split(2)), shard=True),
    "raw torchtext": lambda: bucket(text_dataset(8), 2),
    "nested": lambda: bm.Prefetcher(bm.IterableLoader(LOADERS["torchtext"]())),
}


@pytest.mark.parametrize("name", LOADERS)
def test_ranks_with_no_process_group_share_the_data_as_under_xla(pl, name):
    def rows(rank):
        torch.manual_seed(0)  # in place of the broadcast of rank 0's seed, which this strategy lacks
        return rows_on(pl, rank, LOADERS[name]())

    first, second = rows(0), rows(1)
    assert len(first) == len(second) and sorted(first + second) == list(range(8))


def test_a_rank_that_the_user_gave_wins_and_the_strategys_ends_with_the_run(pl):
    assert rows_on(pl, 1, bm.IterableLoader(torch.arange(4).split(1), shard=True, rank=0, world_size=4)) == [0]
    rows_on(pl, 1, loader := LOADERS["torchtext"]())
    assert len(loader) == 4


def test_loaders_that_give_every_rank_all_the_data_are_reported(pl):
    with pytest.raises(bm.BatchMoveError, match="hides a raw torchtext"):
        rows_on(pl, 0, bm.Prefetcher(bucket(text_dataset())))
    with pytest.raises(bm.BatchMoveError, match=r"knows nothing of the 2 ranks.*shard=True"):
        rows_on(pl, 0, bm.IterableLoader(DataLoader(range(4))))
    with pytest.raises(bm.BatchMoveError, match="a Prefetcher hides"), pytest.warns(bm.BatchMoveWarning):
        rows_on(pl, 0, bm.Prefetcher(DataLoader(range(4))))
    with pytest.warns(bm.BatchMoveWarning, match='uneven="allow" hangs'):
        rows_on(pl, 0, bm.IterableLoader(torch.arange(4).split(1), shard=True, uneven="allow"))


def test_a_loader_that_lightning_has_replaced_is_freed(pl, quick_collections):
    def train_dataloader(self):
        made.append(weakref.ref(source := DataLoader(range(1))))
        return bm.IterableLoader(source)

    def look(module, batch):
        gc.collect()
        gc.collect()  # the first frees the loader, and with it our hold on its source
        return [ref() is not None for ref in made]

    made, module = [], recorder(pl, look, train_dataloader=train_dataloader)
    assert run_stage(trainer(pl, max_epochs=3, reload_dataloaders_every_n_epochs=1), "fit", module)[-1][0] is False


def test_a_raw_iterator_that_was_shared_out_resumes_on_one_rank_and_the_reverse_is_refused(pl, tmp_path):
    def fit(strategy, resume=None, **options):
        module = recorder(pl, lambda _, batch: batch.row.tolist())
        (used := trainer(pl, strategy=strategy, **options)).fit(module, bucket(text_dataset(12), 2), ckpt_path=resume)
        used.save_checkpoint(tmp_path / "last.ckpt")
        return [row for step in module.seen for row in step]

    before = []
    for rank in (1, 0):
        torch.manual_seed(0)
        before += fit(one_of_two_ranks(pl, rank), max_steps=1)
    assert sorted(before + fit("auto", tmp_path / "last.ckpt")) == list(range(12))
    fit("auto", max_steps=1)
    with pytest.raises(bm.BatchMoveError, match="Finish it on one"):
        fit(one_of_two_ranks(pl), tmp_path / "last.ckpt", max_steps=9)
