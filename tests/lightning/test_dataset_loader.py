import multiprocessing

import torch

import batchmove as bm
from tests.lightning.recorder import recorder, run_stage, trainer


class Noise:
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return torch.rand(())


def test_lightning_seeds_the_workers_by_rank(pl, monkeypatch):
    def noise(rank):
        monkeypatch.setattr(pl.Trainer, "global_rank", rank)
        pl.seed_everything(1, workers=True)
        return torch.cat(run_stage(trainer(pl), "fit", recorder(pl), bm.DatasetLoader(Noise(), 2, num_workers=1)))

    assert noise(0).tolist() == noise(0).tolist() != noise(1).tolist()


def test_persistent_workers_last_through_the_fit_and_end_with_it(pl):
    before = set(multiprocessing.active_children())
    module = recorder(pl, lambda *_: {child.pid for child in set(multiprocessing.active_children()) - before})
    loader = bm.DatasetLoader(Noise(), 2, num_workers=1, persistent_workers=True)
    first, *later = run_stage(trainer(pl, max_epochs=2), "fit", module, loader)
    assert len(first) == 1 and later == [first] * 3
    assert set(multiprocessing.active_children()) == before
