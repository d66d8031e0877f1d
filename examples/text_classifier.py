"""Train a legacy torchtext classifier on two spawned processes.

The only lines that batchmove adds are the mixin, its `keep` rule, and `TorchtextLoader`. With no argument
the data is the standard library's docstrings, labelled by module.
"""

import argparse
import ast
import codecs
import csv
import io
import logging
import random
import re
import sys
import sysconfig
import unicodedata
import warnings
from pathlib import Path
from typing import Any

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
        counts = model.all_gather(torch.tensor(model.seen)).flatten().tolist()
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
    pass


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise BadFileError(f"cannot read it: {error.strerror}.") from None
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadFileError(f"line {line} is not UTF-8 text. Save the file as CSV in UTF-8.") from None
    if "\0" in text:
        raise BadFileError("it is not a text file. Save it as CSV in UTF-8.")
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").rstrip("\x1a")


def parse(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadFileError(
            f"line {line} has a stray or unclosed quote ({error}). Double the quotes in a text."
        ) from None
    return rows


def find_column(header: list[str], name: str | None, default: int) -> int:
    named = [index for index, cell in enumerate(header) if cell]
    if name is None:
        return named[default]
    matches = [index for index in named if header[index].casefold() == name.strip().casefold()]
    if len(matches) != 1:
        raise BadFileError(f"it has {len(matches) or 'no'} columns named {name!r}. Its header is {header}.")
    return matches[0]


def read_csv(path: Path, text_column: str | None = None, label_column: str | None = None) -> Rows:
    text = re.sub(r"\Asep=.(?=[\r\n])", "", read_text(path))  # Excel's hint
    csv.field_size_limit(2**31 - 1)
    first = re.sub(r'"[^"]*"', "", next((line for line in text.splitlines() if line.strip(' \t,;|"')), ""))
    delimiter = max("\t;,|", key=first.count)
    delimiter = delimiter if delimiter in first else ","
    rows = parse(text, delimiter) if first else []
    if not rows:
        raise BadFileError("it is empty. It needs a header row, and then a text and a label on each row.")
    (line, header), *rows = rows
    if sum(map(bool, header)) < 2:
        raise BadFileError(
            f"its header, line {line}, has one column: {header[0][:60]!r}. The first row must name a text and a "
            "label column, with commas, semicolons or tabs between them. Remove any title above it."
        )
    columns = find_column(header, text_column, 0), find_column(header, label_column, 1)
    if columns[0] == columns[1]:
        raise BadFileError(f"the text and the label are both {header[columns[0]]!r}. Name both columns by their flags.")
    if not (text_column or label_column) and header[columns[1]].casefold() == "text":
        raise BadFileError(f"the label would be its column 'text'. Name the columns by their flags: it has {header}.")
    found = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise BadFileError(
                f"line {line} has {len(cells)} columns, but the header has {len(header)}. "
                f"Put quotes around a text that holds {delimiter!r}."
            )
        for column in columns:
            if column >= len(cells) or not cells[column]:
                raise BadFileError(f"line {line} has nothing under {header[column]!r}. Fill it in, or remove the row.")
        if cells != header:  # files that were joined repeat it
            found.append((cells[columns[0]], cells[columns[1]]))
    labels = {label for _, label in found}
    if header[columns[1]] in labels:
        raise BadFileError(f"its first row looks like data, since {header[columns[1]]!r} is a label. Add a header row.")
    if len(found) < 4 or len(labels) < 2:
        raise BadFileError(f"it has {len(found)} rows and {len(labels)} labels. Training needs at least 4 and 2.")
    if len(labels) > max(10, 0.9 * len(found)):
        raise BadFileError(
            f"nearly every row has its own {header[columns[1]]!r}, so that is not a label. "
            f"Choose among {header} with --text-column and --label-column."
        )
    return found


def quieten() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, metavar="PATH", help="a file with a header, and a text and label a row")
    parser.add_argument("--text-column", metavar="NAME", help="by default, the first column")
    parser.add_argument("--label-column", metavar="NAME", help="by default, the second column")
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
