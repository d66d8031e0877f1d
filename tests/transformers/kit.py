"""Models, loaders and Trainers for the tests of the mixin, on one rank and on several."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import batchmove as bm
from batchmove.transformers import BatchMoveTrainerMixin
from tests.helpers import bucket, text_dataset

SIZE = 23
TEXTS = [[1 + (row * place) % 11 for place in range(2 + row * 7 % 9)] for row in range(SIZE)]
LENGTHS = list(map(len, TEXTS))


def collate(rows):
    rows = list(map(int, rows))
    tokens = pad_sequence([torch.tensor(TEXTS[row]) for row in rows], batch_first=True)
    return {"input_ids": tokens, "labels": torch.tensor(rows)}


def collate_for_language(rows):
    tokens = collate(rows)["input_ids"]
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


class RowModel(torch.nn.Embedding):
    """The labels are the rows. In evaluation the loss is their mean, and the logits are the tokens."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(12, 3)
        self.seen = []

    def forward(self, input_ids, labels):
        if not self.training:
            return {"loss": labels.float().mean(), "logits": input_ids}
        self.seen.append(labels.tolist())
        return {"loss": torch.nn.functional.dropout(super().forward(input_ids)).square().mean()}


def language_model():
    torch.manual_seed(0)
    ids = {"vocab_size": 12, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(n_positions=16, n_embd=8, n_layer=1, n_head=1, initializer_range=1.0, **ids))


def rows_loader(*arguments, size=SIZE, **options):
    return bm.DatasetLoader(range(size), *arguments, **{"collate_fn": collate} | options)


def budget_loader(**options):
    return rows_loader(max_tokens=24, lengths=LENGTHS, **options)


class Varying:
    """A batch sampler whose epochs have 3, 8 and 2 batches."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(SIZE).chunk([3, 8, 2][self.epoch % 3]))


class Damaged:
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return SIZE

    def __getitem__(self, row):
        if row in self.bad:
            raise OSError("damaged")
        return row


BAD_ROWS = {0, 1, 2, 3, 9, 12, 13, 14}


def skipping_loader(**options):
    """In order, some of its batches have no good sample."""
    return bm.DatasetLoader(Damaged(BAD_ROWS), 3, on_error="skip", collate_fn=collate, **options)


def assert_leaves_out_the_bad_rows(folder, make_loader):
    good, made = sorted(set(range(SIZE)) - BAD_ROWS), trainer(folder, make_loader)
    with pytest.warns(bm.BatchMoveWarning, match="skipped"):
        output = made.predict(TEXTS)
    assert output.label_ids.tolist() == made.evaluated_rows == good
    assert [[token for token in row if token > 0] for row in output.predictions.tolist()] == [
        TEXTS[row] for row in good
    ]
    assert output.metrics["test_loss"] == pytest.approx(sum(good) / len(good))
    made = trainer(folder, make_loader, given={"compute_metrics": RunningMetric()}, batch_eval_metrics=True)
    with pytest.warns(bm.BatchMoveWarning, match="skipped"):
        assert made.evaluate()["eval_rows"] == good


def torchs_loader(**options):
    return DataLoader(range(SIZE), 3, collate_fn=collate, **options)


def torchtext_loader(shuffle):
    return bm.TorchtextLoader(bucket(text_dataset(SIZE), 3, train=shuffle), transform=lambda batch: collate(batch.row))


LOADERS = {
    "batch size": lambda shuffle: rows_loader(3, shuffle=shuffle),
    "token budget": lambda shuffle: budget_loader(shuffle=shuffle),
    "Prefetcher": lambda shuffle: bm.Prefetcher(budget_loader(shuffle=shuffle), "cpu"),
    "torchtext": torchtext_loader,
    "sized stream": lambda shuffle: bm.IterableLoader(torchs_loader(shuffle=shuffle)),
    "stream": lambda shuffle: bm.IterableLoader(lambda: iter(torchs_loader(shuffle=shuffle))),
    "stream around ours": lambda shuffle: bm.IterableLoader(budget_loader(shuffle=shuffle)),
}


class OurTrainer(BatchMoveTrainerMixin, Trainer):
    """Its datasets are functions that make loaders."""

    def get_train_dataloader(self):
        return self.make_loader()

    def get_eval_dataloader(self, eval_dataset=None):
        return self.make_eval_loader()

    get_test_dataloader = get_eval_dataloader


def arguments(folder, **options):
    defaults = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no", "learning_rate": 0.1}
    return TrainingArguments(str(folder), **defaults | options)


def trainer(folder, make_loader, model=None, *, make_eval_loader=None, given=None, cls=OurTrainer, **options):
    """`given` has further arguments of the Trainer, and `options` those of TrainingArguments."""
    made = cls(model or RowModel(), arguments(folder, **options), eval_dataset=TEXTS, **given or {})
    made.make_loader, made.make_eval_loader = make_loader, make_eval_loader or make_loader
    made.remove_callback(PrinterCallback)
    return made


class NoteSaves(TrainerCallback):
    def __init__(self):
        self.batches_before = {}

    def on_save(self, args, state, control, model, **kwargs):
        self.batches_before[state.global_step] = len(model.seen)


def fit(folder, make_loader, resume=None, callbacks=(), **options):
    """The Trainer after a fit, which saves after every update. Its `saves` has the batches before each checkpoint."""
    saves, defaults = NoteSaves(), {"save_steps": 1, "num_train_epochs": 2}
    made = trainer(folder, make_loader, given={"callbacks": [saves, *callbacks]}, **defaults | options)
    made.train(resume if resume is None or resume is True else str(resume))
    made.saves = saves.batches_before
    made.accelerator.wait_for_everyone()
    return made


def assert_resumes_exactly(folder, make_loader, updates=None, **options):
    """From the checkpoints after these updates, or from all of them."""
    whole = fit(folder / "whole", make_loader, **options)
    for update in updates or whole.saves:
        rest = fit(folder / "rest", make_loader, folder / f"whole/checkpoint-{update}", **options | {"save_steps": 99})
        assert rest.model.seen == whole.model.seen[whole.saves[update] :], update
        assert torch.equal(rest.model.weight, whole.model.weight), update
        assert rest.state.global_step == whole.state.global_step
    return whole


def assert_predicts_each_row_once(output, size=SIZE):
    assert output.label_ids.tolist() == list(range(size))
    assert [[token for token in row if token > 0] for row in output.predictions.tolist()] == TEXTS[:size]
    assert abs(output.metrics["test_loss"] - (size - 1) / 2) < 1e-5


def loss_of_one_batch(model, size=SIZE):
    with torch.no_grad():
        return model.eval()(**collate_for_language(range(size))).loss.item()


class RunningMetric:
    """A `compute_metrics` for `batch_eval_metrics`."""

    def __init__(self):
        self.rows, self.results = [], 0

    def __call__(self, prediction, compute_result):
        assert len(prediction.predictions) == len(prediction.label_ids)
        self.rows += prediction.label_ids.tolist()
        self.results += compute_result
        return {"rows": sorted(self.rows), "results": self.results} if compute_result else None
