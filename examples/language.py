"""Fine-tune a language model on your own text under the Hugging Face Trainer, with a token budget.

    torchrun --nproc-per-node 2 examples/language.py --text notes.txt

Stop it at any time: the same command goes on from the last checkpoint. It also takes every option of TrainingArguments.
"""

import copy
import hashlib
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

import batchmove as bm
from batchmove.transformers import BatchMoveTrainerMixin

FEWEST_TEXTS = 10


class BudgetTrainer(BatchMoveTrainerMixin, Trainer):
    max_tokens = 1024

    def loader(self, dataset: Dataset, shuffle: bool = False) -> bm.DatasetLoader:
        budget = {"max_tokens": self.max_tokens, "lengths": dataset["length"]}
        return bm.DatasetLoader(
            dataset.remove_columns("length"), shuffle=shuffle, collate_fn=self.data_collator, **budget
        )

    def get_train_dataloader(self) -> bm.DatasetLoader:
        return self.loader(self.train_dataset, shuffle=True)

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> bm.DatasetLoader:
        return self.loader(self.eval_dataset if eval_dataset is None else eval_dataset)


def read_texts(path: Path) -> list[str]:
    """Each line that is not blank."""
    try:
        content = path.read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        content = None
    if content is None or "\0" in content:
        sys.exit(f"cannot read {path}: it is not UTF-8 text. Save it as plain text in that encoding.")
    texts = [text for line in content.split("\n") if (text := line.strip())]
    if len(texts) < FEWEST_TEXTS:
        sys.exit(f"{path} has {len(texts)} line(s) of text, and {FEWEST_TEXTS} are needed. Put each text on its own.")
    return texts


def pythons_manual() -> list[str]:
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return list(dict.fromkeys(text for text in paragraphs if text.endswith(".")))[:200]


def tokenized(texts: list[str], tokenizer: PreTrainedTokenizerBase, longest: int) -> Dataset:
    """A long text is cut into pieces. They overlap by a token, since a piece's first one is not predicted."""
    pieces = []
    for ids in tokenizer(texts, split_special_tokens=True, verbose=False)["input_ids"]:
        ended = [*ids, tokenizer.eos_token_id]
        pieces += [ended[start : start + longest] for start in range(0, len(ids), longest - 1)]
    return Dataset.from_dict({"input_ids": pieces, "labels": pieces, "length": list(map(len, pieces))})


def last_checkpoint(folder: Path, run: object) -> str | None:
    """The last that was saved whole. `run` says what is trained on what, and must be the same as it was then."""
    saved = sorted(folder.glob("checkpoint-*/trainer_state.json"), key=lambda path: int(path.parent.name.split("-")[1]))
    note, digest = folder / "run.sha256", hashlib.sha256(repr(run).encode()).hexdigest()
    if not saved:
        folder.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
        return None
    if note.exists() and note.read_text() != digest:
        sys.exit(f"{folder} holds a run with another text or model. Choose another --output_dir.")
    return str(saved[-1].parent)


def make_parser() -> HfArgumentParser:
    parser = HfArgumentParser(TrainingArguments, description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file with one text on each line; else Python's manual")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--max-tokens", type=int, default=1024, help="the most in a batch, padding included")
    parser.add_argument("--longest", type=int, default=256, help="the most tokens in one piece of a text")
    parser.add_argument("--stock", action="store_true", help="to compare: the stock Trainer, within the same budget")
    parser.set_defaults(output_dir="language-model", num_train_epochs=1, save_steps=50, save_total_limit=2)
    parser.set_defaults(use_cpu=not torch.accelerator.is_available())
    return parser


def main() -> None:
    parser = make_parser()
    arguments, options = parser.parse_args_into_dataclasses()
    if not 2 <= options.longest <= options.max_tokens:
        parser.error("--longest must be at least 2, and at most --max-tokens.")
    arguments.include_num_input_tokens_seen = "all"
    texts = pythons_manual() if options.text is None else read_texts(options.text)
    checkpoint = last_checkpoint(Path(arguments.output_dir), (options.model, texts))

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model)
    longest = min(options.longest, getattr(model.config, "max_position_embeddings", options.longest))
    train = tokenized([text for number, text in enumerate(texts) if number % 10], tokenizer, longest)
    held_out = tokenized(texts[::10], tokenizer, longest)

    if options.stock:
        batch_size = options.max_tokens // max(train["length"])
        arguments.per_device_train_batch_size = arguments.per_device_eval_batch_size = batch_size
    collator = DataCollatorForSeq2Seq(tokenizer)  # it pads the labels with -100, and so keeps those that end a text
    BudgetTrainer.max_tokens = options.max_tokens

    def trainer_of(model: torch.nn.Module) -> Trainer:
        kind = Trainer if options.stock else BudgetTrainer
        return kind(model, arguments, collator, train, held_out, processing_class=tokenizer)

    # On a copy, since the stock Trainer does not sync the gradients of a model that it has evaluated first.
    before = trainer_of(copy.deepcopy(model)).evaluate()["eval_loss"]
    trainer = trainer_of(model)
    trainer.train(resume_from_checkpoint=checkpoint)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"an epoch has {sum(train['length']):,} tokens")
        print(f"{trainer.state.global_step} steps took {trainer.state.num_input_tokens_seen:,}, padding included")
        print(f"held-out perplexity: {math.exp(before):.2f} before, {math.exp(after):.2f} after")
        print(f"the model is in {arguments.output_dir}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
