"""Train a character-level language model with `BPTTIterator` on two processes.

Each rank gets whole streams of the text, so the hidden state that it carries between steps stays valid.
"""

import argparse
import inspect
import textwrap

import pytorch_lightning as pl
import torch
from torch import nn
from torchtext import data

import batchmove as bm
from batchmove.lightning import BatchMoveMixin


class LanguageModel(BatchMoveMixin, pl.LightningModule):
    def __init__(self, text: str) -> None:
        super().__init__()
        field = data.Field(tokenize=list)
        self.corpus = data.Dataset([data.Example.fromlist([text], [("text", field)])], [("text", field)])
        field.build_vocab(self.corpus)
        self.embed = nn.Embedding(len(field.vocab), 32)
        self.rnn = nn.GRU(32, 128)
        self.decode = nn.Linear(128, len(field.vocab))
        self.hidden: torch.Tensor | None = None

    def train_dataloader(self) -> bm.TorchtextLoader:
        return bm.TorchtextLoader(data.BPTTIterator(self.corpus, batch_size=16, bptt_len=32))

    def on_train_epoch_start(self) -> None:
        self.hidden = None

    def training_step(self, batch: data.Batch) -> torch.Tensor:
        states, hidden = self.rnn(self.embed(batch.text), self.hidden)
        self.hidden = hidden.detach()
        loss = nn.functional.cross_entropy(self.decode(states).flatten(0, 1), batch.target.flatten())
        self.log("perplexity", loss.exp(), on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp_spawn",
        max_epochs=parser.parse_args().epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(inspect.getsource(textwrap)))
    print(f"perplexity: {trainer.callback_metrics['perplexity']:.1f}")
