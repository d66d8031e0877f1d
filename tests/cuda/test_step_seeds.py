import pytorch_lightning as pl
import torch

import batchmove as bm
from tests.lightning.recorder import recorder, trainer


def test_the_cards_generator_is_seeded_for_each_step():
    def training_step(self, batch):
        self.seen.append(torch.cuda.initial_seed())

    def seeds(programs_seed):
        torch.manual_seed(programs_seed)
        module = recorder(pl, seed_steps=True, automatic_optimization=False, training_step=training_step)
        trainer(pl, accelerator="cuda", devices=1).fit(module, bm.DatasetLoader(range(3), 1, seed=0))
        return module.seen

    assert len(set(first := seeds(0))) == 3 and seeds(1) == first
