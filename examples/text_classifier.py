"""Train a legacy torchtext classifier on two spawned processes.

The only lines that batchmove adds are the mixin, its `keep` rule, and `TorchtextLoader`. With no argument
the data is the standard library's docstrings, labelled by module.
"""

import argparse
import ast
import csv
import io
import logging
import random
import re
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import pytorch_lightning as pl
import torch
from torch import nn
from torchtext import data

import batchmove as bm
from batchmove.lightning import BatchMoveMixin

Rows = list[tuple[str, str]]


class Classifier(BatchMoveMixin, pl.LightningModule):
    batch_mover = bm.Mover(keep=["text.1"])  # packing needs the lengths on the host

    def __init__(self, rows: Rows, batch_size: int = 32, width: int = 128, dropout: float = 0.3) -> None:
        super().__init__()
        self.text = data.Field(include_lengths=True, tokenize=lambda text: re.findall(r"[^\W_]+|\S", text.lower()))
        self.label = data.LabelField()
        fields = [("text", self.text), ("label", self.label)]
        examples = [data.Example.fromlist(row, fields) for row in rows]
        random.Random(0).shuffle(examples)
        held_out = max(2, len(examples) // 10)
        self.train_data, self.val_data = (
            data.Dataset(examples[held_out:], fields),
            data.Dataset(examples[:held_out], fields),
        )
        self.text.build_vocab(self.train_data)
        self.label.build_vocab(self.train_data, self.val_data)
        self.batch_size, self.seen = batch_size, 0

        self.embed = nn.Embedding(len(self.text.vocab), width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.rnn = nn.RNN(width, width, bidirectional=True)
        self.dropout = nn.Dropout(dropout)
        self.classify = nn.Linear(2 * width, len(self.label.vocab))

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(self.dropout(self.embed(tokens)), lengths)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], padding_value=-1)
        return self.classify(self.dropout(states.amax(0)))

    def loader(self, dataset: data.Dataset, train: bool) -> bm.TorchtextLoader:
        iterator = data.BucketIterator(
            dataset, self.batch_size, train=train, sort_key=lambda example: len(example.text), sort_within_batch=True
        )
        return bm.TorchtextLoader(iterator)

    def train_dataloader(self) -> bm.TorchtextLoader:
        return self.loader(self.train_data, train=True)

    def val_dataloader(self) -> bm.TorchtextLoader:
        return self.loader(self.val_data, train=False)

    def on_train_epoch_start(self) -> None:
        self.seen = 0

    def training_step(self, batch: data.Batch) -> torch.Tensor:
        self.seen += batch.batch_size
        return nn.functional.cross_entropy(self(*batch.text), batch.label)

    def validation_step(self, batch: data.Batch) -> None:
        correct = self(*batch.text).argmax(1) == batch.label
        self.log("accuracy", correct.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


class Summary(pl.Callback):
    def on_fit_end(self, trainer: pl.Trainer, model: Any) -> None:
        # By now the model is back on the host, and NCCL takes no host tensor.
        seen = torch.tensor(model.seen, device=trainer.strategy.root_device)
        counts = trainer.strategy.all_gather(seen).flatten().tolist()
        if trainer.is_global_zero:
            print(f"held-out accuracy: {trainer.callback_metrics['accuracy']:.1%} on {len(model.val_data)} examples")
            print(f"training set: {len(model.train_data)} examples")
            for rank, count in enumerate(counts):
                print(f"rank {rank} saw {count} examples in the last epoch", flush=True)


def docstrings() -> Rows:
    """The paragraphs of the standard library's docstrings, labelled by module."""
    library, rows = Path(sysconfig.get_path("stdlib")), []
    for module in ("asyncio", "email", "http", "importlib", "logging", "tkinter", "unittest", "xml"):
        for source in sorted((library / module).rglob("*.py")):
            if "test" in source.relative_to(library).parts:
                continue
            for node in ast.walk(ast.parse(source.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    paragraphs = (text.split() for text in (ast.get_docstring(node) or "").split("\n\n"))
                    rows += [(" ".join(words[:30]), module) for words in paragraphs if len(words) >= 5]
    return list(dict.fromkeys(rows))


class BadFileError(Exception):
    """A file that cannot be trained on. The message names the cause and the cure."""


LAYOUT = "The first row must not be a title, but name the columns, with commas, semicolons or tabs between them."


def read_table(path: Path) -> list[list[str]]:
    """The rows that are not blank. Every cell stays text, even "NA" or "007"."""
    csv.field_size_limit(2**31 - 1)  # a text may be a whole book
    try:
        file = io.StringIO(re.sub(r"\A\s*\n", "", path.read_text("utf-8-sig")))  # the first line shows the delimiter
        table = pd.read_csv(
            file, sep=None, engine="python", header=None, dtype=str, keep_default_na=False, skipinitialspace=True
        )
    except OSError as error:
        raise BadFileError(f"cannot read it: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadFileError(f"line {line} is not UTF-8 text. Save the file as CSV in UTF-8.") from None
    except pd.errors.ParserError as error:
        cure = "Put quotes around a text that holds the delimiter or a quote, and double the quotes inside it."
        raise BadFileError(f"it is not a regular table ({error}). {LAYOUT} {cure}") from None
    except (csv.Error, pd.errors.EmptyDataError):
        raise BadFileError(f"its first line is empty or has no delimiter. {LAYOUT}") from None
    rows = ([cell.strip() for cell in row] for row in table.fillna("").to_numpy())
    return [row for row in rows if any(row)]


def choose_columns(header: list[str], text_name: str | None, label_name: str | None) -> tuple[int, int]:
    """Each is the column that a flag names, or else the one called "text" or "label", or else the first one left."""

    def find(given: str | None, usual: str) -> int | None:
        found = [index for index, cell in enumerate(header) if cell.casefold() == (given or usual).strip().casefold()]
        if len(found) > 1 or (given and not found):
            raise BadFileError(f"it has {len(found) or 'no'} columns named {given or usual!r}. Its header is {header}.")
        return found[0] if found else None

    text, label = find(text_name, "text"), find(label_name, "label")
    if text is not None and text == label:
        raise BadFileError(f"the text and the label are both {header[text]!r}. Name both columns by their flags.")
    left = (index for index, cell in enumerate(header) if cell and index not in (text, label))
    return next(left) if text is None else text, next(left) if label is None else label


def read_csv(path: Path, text_column: str | None = None, label_column: str | None = None) -> Rows:
    header, *table = read_table(path) or [[]]
    if sum(map(bool, header)) < 2:
        raise BadFileError(f"its header names fewer than two columns. {LAYOUT}")
    text, label = choose_columns(header, text_column, label_column)
    table = [row for row in table if row != header]  # files that were joined repeat it
    for row in table:
        if not row[text] or not row[label]:
            column = header[label if row[text] else text]
            raise BadFileError(f"the row {row!r:.80} has nothing under {column!r}. Fill it in or remove it. {LAYOUT}")
    labels = {row[label] for row in table}
    if header[label] in labels:
        raise BadFileError(f"its first row looks like data, since {header[label]!r} is a label. Add a header row.")
    if len(table) < 4 or len(labels) < 2:
        raise BadFileError(f"it has {len(table)} rows and {len(labels)} labels. Training needs at least 4 and 2.")
    if len(labels) > max(10, 0.9 * len(table)):
        raise BadFileError(
            f"nearly every row has its own {header[label]!r}, so that is not a label. "
            f"Choose among {header} with --text-column and --label-column."
        )
    return [(row[text], row[label]) for row in table]


def quieten() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, metavar="PATH", help="a file with a header, and a text and label a row")
    parser.add_argument("--text-column", metavar="NAME", help="by default 'text', or else the first column")
    parser.add_argument("--label-column", metavar="NAME", help="by default 'label', or else the next column")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    if args.epochs < 1 or args.processes < 1:
        parser.error("--epochs and --processes must be at least 1")
    try:
        rows = read_csv(args.csv, args.text_column, args.label_column) if args.csv else docstrings()
    except BadFileError as error:
        sys.exit(f"error: {args.csv}: {error}")

    pl.seed_everything(0)
    pl.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= args.processes else "cpu",
        devices=args.processes,
        strategy="ddp_spawn",
        max_epochs=args.epochs,
        callbacks=[pl.callbacks.TQDMProgressBar(refresh_rate=10), Summary()],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(Classifier(rows))


if __name__ in ("__main__", "__mp_main__"):  # the second is this file in a spawned process
    quieten()
if __name__ == "__main__":
    main()
