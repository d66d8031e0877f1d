"""Run on two ranks by tests/test_translation_recipe.py. Each optimizer step's gradient must be that of one batch."""

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torchtext import data

import batchmove as bm
from examples.translation import Translator, spelt_numbers, vocabulary
from tests.helpers import QUIET

PAIRS = list(dict.fromkeys(spelt_numbers(40)))
WORDS = [vocabulary(side) for side in zip(*PAIRS, strict=True)]


class Checked(Translator):
    references, checks = (), 0

    def training_step(self, batch):
        self.references += tuple(batch.reference)
        return super().training_step(batch)

    def on_before_optimizer_step(self, optimizer):
        # With `super()` here, Lightning 2.5.0 would look in this frame for the hyperparameters of `whole`.
        Translator.on_before_optimizer_step(self, optimizer)
        dist.all_gather_object(everyones := [None, None], self.references)
        whole = Translator(*WORDS, width=8, dropout=0)
        whole.load_state_dict(self.state_dict())
        pairs = [pair for pair in PAIRS if pair[1] in sum(everyones, ())]  # each once, though a filler repeats one
        dataset = whole.iterator(pairs, 1, train=False).dataset
        loss, tokens = whole.summed_loss(data.Batch(sorted(dataset, key=lambda each: -len(each.src)), dataset))
        (loss / tokens).backward()
        for ours, theirs in zip(self.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        self.references, self.checks = (), self.checks + 1


for pairs, max_tokens, accumulate in ((PAIRS, 60, 1), (PAIRS, 45, 3), (PAIRS[:3], 1, 2)):
    pl.seed_everything(0)
    model = Checked(*WORDS, width=8, dropout=0)
    loader = bm.TorchtextLoader(model.iterator(pairs, max_tokens, train=True))
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1, "limit_val_batches": 0}
    pl.Trainer(accumulate_grad_batches=accumulate, **QUIET | options).fit(model, loader)
    assert model.checks == -(-len(loader) // accumulate)
dist.destroy_process_group()
print("is done")
