"""Train a translator with legacy torchtext on spawned processes, and translate a file with it.

It trains under a token budget, scores BLEU over all ranks, and resumes from its folder if that has a checkpoint. With
no files it learns to translate numbers that are spelt out, from German to English. See docs/recipes/translation.md.
"""

import argparse
import collections
import logging
import random
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn
from torchmetrics.functional.text import bleu_score
from torchtext import data
from torchtext.vocab import Vocab

import batchmove as bm
from batchmove.lightning import BatchMoveMixin

Pairs = list[tuple[str, str]]
SPECIALS = ["<unk>", "<pad>", "<s>", "</s>"]
PAD, START, END = 1, 2, 3
MOST_WORDS = 250
"""A longer line is a whole text, and no sentence. Attention would need too much memory for it."""


class Translator(BatchMoveMixin, pl.LightningModule):
    batch_mover = bm.Mover(keep=["src.1"])  # packing needs the lengths on the host
    seed_steps = True  # so that dropout goes on after a resume as if nothing had stopped

    def __init__(self, source_words: list[str], target_words: list[str], width: int = 96, dropout: float = 0.1) -> None:
        super().__init__()
        self.save_hyperparameters()  # the vocabularies are plain lists, so the checkpoint can hold them
        source, target = data.Field(include_lengths=True), data.Field(init_token="<s>", eos_token="</s>")
        source.vocab = Vocab(collections.Counter(), specials=source_words)
        target.vocab = Vocab(collections.Counter(), specials=target_words)
        self.fields = {"src": source, "trg": target, "reference": data.RawField()}
        self.tokens, self.translated = 0, []

        self.embed_source = nn.Embedding(len(source_words), width)
        self.embed_target = nn.Embedding(len(target_words), width)
        self.encoder = nn.GRU(width, width // 2, bidirectional=True)
        self.decoder = nn.GRU(width, width)
        self.attention = nn.MultiheadAttention(width, 2)
        self.classify = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * width, len(target_words)))

    def iterator(self, pairs: Pairs, max_tokens: int, train: bool) -> data.BucketIterator:
        fields = list(self.fields.items())
        examples = [data.Example.fromlist([source, target, target], fields) for source, target in pairs]
        return data.BucketIterator(
            data.Dataset(examples, fields),
            max_tokens,
            train=train,
            batch_size_fn=padded_tokens,
            sort_key=lambda example: (len(example.src), len(example.trg)),
            sort_within_batch=True,
        )

    def encode(self, tokens: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The encoder's states, where they are padding, and the decoder's first state."""
        states, last = self.encoder(nn.utils.rnn.pack_padded_sequence(self.embed_source(tokens), lengths))
        states, _ = nn.utils.rnn.pad_packed_sequence(states)
        is_padding = torch.arange(len(states)) >= lengths[:, None]
        return states, is_padding.to(self.device), torch.cat(list(last), -1)[None]

    def decode(
        self, tokens: torch.Tensor, memory: torch.Tensor, is_padding: torch.Tensor, state: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The scores of the word after each of `tokens`, and the decoder's next state."""
        queries, state = self.decoder(self.embed_target(tokens), state)
        context, _ = self.attention(queries, memory, memory, key_padding_mask=is_padding, need_weights=False)
        return self.classify(torch.cat([queries, context], -1)), state

    def summed_loss(self, batch: data.Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """With the number of tokens that it is over."""
        scores, _ = self.decode(batch.trg[:-1], *self.encode(*batch.src))
        wanted = batch.trg[1:].flatten()
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), wanted, ignore_index=PAD, reduction="sum")
        return loss, (wanted != PAD).sum()

    def training_step(self, batch: data.Batch) -> torch.Tensor:
        loss, tokens = self.summed_loss(batch)
        self.log("train_loss", loss / tokens, prog_bar=True)
        weight = 0 if self.is_filler_step() else 1
        self.tokens += weight * tokens
        return weight * loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Turn the gradient of the summed loss into that of the mean over all ranks' and accumulated tokens."""
        mean_tokens = self.trainer.strategy.reduce(self.tokens / self.trainer.accumulate_grad_batches)
        for parameter in self.parameters():
            parameter.grad /= mean_tokens
        self.tokens = 0

    def predict_step(self, batch: data.Batch) -> list[str]:
        """Greedy decoding. Each sentence has a limit of its own, so that the rest of its batch does not matter."""
        tokens, lengths = batch.src
        memory, is_padding, state = self.encode(tokens, lengths)
        limits, steps = 2 * lengths + 10, [torch.full_like(tokens[:1], START)]
        while len(steps) <= limits.max() and not (torch.cat(steps) == END).any(0).all():
            scores, state = self.decode(steps[-1], memory, is_padding, state)
            steps.append(scores.argmax(-1))
        sentences = [[*ids[:limit], END] for ids, limit in zip(torch.cat(steps[1:]).T.tolist(), limits, strict=True)]
        return [" ".join(self.hparams.target_words[n] for n in ids[: ids.index(END)]) for ids in sentences]

    def validation_step(self, batch: data.Batch) -> None:
        loss, tokens = self.summed_loss(batch)
        self.log("loss", loss / tokens, batch_size=int(tokens), sync_dist=True)  # a mean over tokens, not sentences
        self.translated.append({"hypothesis": self.predict_step(batch), "reference": batch.reference})

    def on_validation_epoch_end(self) -> None:
        corpus = bm.collect(self.translated, self.trainer.val_dataloaders)
        self.translated = []
        bleu = bleu_score(corpus["hypothesis"], [[reference] for reference in corpus["reference"]])
        self.log("bleu", 100 * float(bleu), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def padded_tokens(example: data.Example, count: int, so_far: int) -> int:
    """The size of a batch once it has this example too: its rows times its longest side."""
    longest = so_far // (count - 1) if count > 1 else 0
    return count * max(longest, len(example.src), len(example.trg) + 2)


def vocabulary(lines: list[str], most: int = 20_000) -> list[str]:
    counts = collections.Counter(word for line in lines for word in line.split() if word not in SPECIALS)
    return SPECIALS + [word for word, _ in counts.most_common(most)]


class Writer(pl.callbacks.BasePredictionWriter):
    """Writes each translation on the line of its sentence. Under spawn, `trainer.predict` returns nothing."""

    def __init__(self, path: Path, lines: int) -> None:
        super().__init__("epoch")
        self.path, self.lines = path, lines

    def write_on_epoch_end(self, trainer: pl.Trainer, model: Translator, predictions: Any, batch_indices: Any) -> None:
        translations, rows = bm.collect(predictions, trainer.predict_dataloaders, return_rows=True)
        if trainer.is_global_zero:
            by_row = dict(zip(rows, translations, strict=True))  # blank lines were skipped
            self.path.write_text("".join(f"{by_row.get(row, '')}\n" for row in range(self.lines)), "utf-8")


# The data.


class BadFileError(Exception):
    """A file that cannot be used. The message names it, the cause and the cure."""


def read_lines(path: Path) -> list[str]:
    try:
        lines = [" ".join(line.split()) for line in path.read_text("utf-8-sig").removesuffix("\n").split("\n")]
    except OSError as error:
        raise BadFileError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadFileError(f"line {line} of {path} is not UTF-8 text. Save the file in UTF-8.") from None
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise BadFileError(f"line {number} of {path} is not UTF-8 text. Save the file in UTF-8.")
        if len(line.split()) > MOST_WORDS:
            raise BadFileError(f"line {number} of {path} has over {MOST_WORDS} words. Put one sentence on a line.")
    if not any(lines):
        raise BadFileError(f"{path} has no text.")
    return lines


def read_pairs(source: Path, target: Path) -> Pairs:
    sources, targets = read_lines(source), read_lines(target)
    in_both = min(len(sources), len(targets))
    if any(sources[in_both:] + targets[in_both:]):  # blank lines at the end need no partner
        raise BadFileError(
            f"{source} has {len(sources)} lines, but {target} has {len(targets)}. Each line must be the translation "
            "of the other file's line of that number."
        )
    pairs = [pair for pair in zip(sources, targets, strict=False) if all(pair)]
    if len(pairs) < 4:
        raise BadFileError(f"{source} and {target} have {len(pairs)} pairs of sentences. Training needs at least 4.")
    return pairs


def spelt_numbers(count: int) -> Pairs:
    """Lists of numbers. German says the ones before the tens: "drei und zwanzig" is "twenty three"."""
    ones = [("ein", "one"), ("zwei", "two"), ("drei", "three"), ("vier", "four"), ("fünf", "five"), ("sechs", "six")]
    tens = [("zwanzig", "twenty"), ("dreißig", "thirty"), ("vierzig", "forty"), ("fünfzig", "fifty")]
    numbers = tens + [(f"{one[0]} und {ten[0]}", f"{ten[1]} {one[1]}") for ten in tens for one in ones]
    rng = random.Random(0)
    lists = (rng.sample(numbers, rng.randint(1, 4)) for _ in range(count))
    return [(" , ".join(german for german, _ in some), " , ".join(english for _, english in some)) for some in lists]


# The program.


def new_trainer(args: argparse.Namespace, *callbacks: pl.Callback, **options: Any) -> pl.Trainer:
    return pl.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= args.processes else "cpu",
        devices=args.processes,
        strategy="ddp_spawn",
        callbacks=[pl.callbacks.TQDMProgressBar(refresh_rate=10), *callbacks],
        logger=False,
        enable_model_summary=False,
        **options,
    )


def train(args: argparse.Namespace, pairs: Pairs, checkpoint: Path) -> None:
    pairs = random.Random(0).sample(pairs, len(pairs))
    held_out = min(2000, 1 + len(pairs) // 20)
    source_words, target_words = (vocabulary(side) for side in zip(*pairs[held_out:], strict=True))
    model = Translator(source_words, target_words)
    if checkpoint.exists():
        if Translator.load_from_checkpoint(checkpoint, map_location="cpu").hparams != model.hparams:
            raise BadFileError(f"{checkpoint} was trained on other pairs. Choose another --folder.")
        print(f"resuming from {checkpoint}")
    training = model.iterator(pairs[held_out:], args.max_tokens, train=True)
    validation = model.iterator(pairs[:held_out], args.max_tokens, train=False)
    if args.compare:
        compare(training, args.processes)

    saving = {"dirpath": checkpoint.parent, "filename": checkpoint.stem, "enable_version_counter": False}
    trainer = new_trainer(
        args,
        pl.callbacks.ModelCheckpoint(**saving, every_n_train_steps=200),
        pl.callbacks.ModelCheckpoint(**saving, save_on_train_epoch_end=True),  # `max_steps` ends an epoch too
        max_epochs=args.epochs,
        max_steps=args.stop_at,
        accumulate_grad_batches=args.accumulate,
        gradient_clip_val=1,
    )
    loaders = map(bm.TorchtextLoader, (training, validation))
    trainer.fit(model, *loaders, ckpt_path=checkpoint if checkpoint.exists() else None)
    if "bleu" in (scores := trainer.callback_metrics):
        print(f"BLEU {scores['bleu']:.1f} and a loss of {scores['loss']:.3f} on {held_out} held-out pairs")


def compare(iterator: data.BucketIterator, ranks: int) -> None:
    """Say what an epoch costs one rank, with torchtext's iterator alone and with the loader."""
    loader = bm.TorchtextLoader(iterator, rank=0, world_size=ranks)
    list(loader)  # the first epoch also encodes the examples
    for name, batches in (("torchtext", iterator), ("batchmove", loader)):
        start = time.process_time()
        sizes = [len(batch) for batch in batches]
        print(f"{name}: {sum(sizes)} pairs in {len(sizes)} steps, batched in {time.process_time() - start:.3f} s")


def translate(args: argparse.Namespace, lines: list[str], checkpoint: Path) -> None:
    model = Translator.load_from_checkpoint(checkpoint, map_location="cpu")  # with its vocabularies
    iterator = model.iterator([(line, line) for line in lines], args.max_tokens, train=False)
    writer = Writer(args.folder / "translations.txt", len(lines))
    new_trainer(args, writer, enable_checkpointing=False).predict(model, bm.TorchtextLoader(iterator, on_empty="skip"))
    print(f"wrote {writer.path}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, nargs=2, metavar=("SOURCE", "TARGET"), help="a sentence on each line")
    parser.add_argument("--translate", type=Path, metavar="PATH", help="translate this file, and do not train")
    parser.add_argument("--folder", type=Path, default=Path("translator"), help="for the checkpoint and translations")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--stop-at", type=int, default=-1, metavar="STEP", help="stop at this optimizer step")
    parser.add_argument("--max-tokens", type=int, default=300, help="in a batch on one rank, with the padding")
    parser.add_argument("--accumulate", type=int, default=1, metavar="BATCHES", help="for each optimizer step")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--compare", action="store_true", help="first measure an epoch's batching against torchtext's")
    args = parser.parse_args()
    if min(args.epochs, args.max_tokens, args.accumulate, args.processes, abs(args.stop_at)) < 1 or args.stop_at < -1:
        parser.error("every number must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    checkpoint = args.folder / "last.ckpt"
    pl.seed_everything(0)
    try:
        if args.translate is None:
            train(args, read_pairs(*args.pairs) if args.pairs else spelt_numbers(4000), checkpoint)
        elif checkpoint.exists():
            translate(args, read_lines(args.translate), checkpoint)
        else:
            raise BadFileError(f"there is no {checkpoint}. Train first, or name its --folder.")
    except BadFileError as error:
        sys.exit(f"error: {error}")


if __name__ in ("__main__", "__mp_main__"):  # the second is this file in a spawned process
    for package in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
if __name__ == "__main__":
    main()
