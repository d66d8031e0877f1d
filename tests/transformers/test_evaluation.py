import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, DistributedSampler
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Wav2Vec2Config,
    Wav2Vec2ForCTC,
)

import batchmove as bm
from batchmove.transformers import BatchMoveTrainerMixin
from tests.transformers import kit
from tests.transformers.kit import LOADERS, SIZE, TEXTS, assert_predicts_each_row_once, budget_loader, trainer


@pytest.mark.parametrize("kind", LOADERS)
def test_predictions_are_in_dataset_order_with_the_datasets_loss(kind, tmp_path):
    made = trainer(tmp_path, lambda: LOADERS[kind](False))
    assert_predicts_each_row_once(made.predict(TEXTS))
    assert made.evaluate()["eval_loss"] == pytest.approx(11)


class Patches(kit.RowModel):
    def forward(self, patches, input_ids, labels):
        return super().forward(input_ids, labels)


@pytest.mark.parametrize("batching", [{"batch_size": 5}, {"batch_sampler": [range(2), range(2, SIZE)]}])
def test_a_dataloader_of_the_users_is_exact_too_and_says_how_many_samples_a_batch_has(batching, tmp_path):
    loader = DataLoader(
        range(SIZE), collate_fn=lambda rows: {"patches": torch.ones(99)} | kit.collate(rows), **batching
    )
    assert_predicts_each_row_once(trainer(tmp_path, lambda: loader, Patches()).predict(TEXTS))


@pytest.mark.parametrize(
    "wrap", [lambda loader: loader, lambda loader: bm.Prefetcher(loader, "cpu"), bm.IterableLoader]
)
def test_skipped_rows_and_their_fillers_are_in_no_result(wrap, tmp_path):
    kit.assert_leaves_out_the_bad_rows(tmp_path, lambda: wrap(kit.skipping_loader()))


def test_a_sampler_chooses_the_rows(tmp_path):
    assert_predicts_each_row_once(
        trainer(tmp_path, lambda: kit.rows_loader(batch_sampler=kit.Varying())).predict(TEXTS)
    )
    made = trainer(tmp_path, lambda: kit.rows_loader(2, sampler=[7, 2, 9]))
    assert made.predict(TEXTS).label_ids.tolist() == made.evaluated_rows == [2, 7, 9]


def test_a_collate_function_may_sort(tmp_path):
    loader = kit.rows_loader(5, collate_fn=lambda rows: kit.collate(sorted(rows, key=kit.LENGTHS.__getitem__)))
    assert_predicts_each_row_once(trainer(tmp_path, lambda: loader).predict(TEXTS))


def test_a_shuffled_loader_may_be_used_again_and_again(tmp_path):
    loader = budget_loader(shuffle=True)
    made = trainer(tmp_path, lambda: loader, eval_accumulation_steps=2)
    for _ in range(3):
        assert_predicts_each_row_once(made.predict(TEXTS))


@pytest.mark.parametrize("max_tokens", [10, 24, 1000])
def test_a_language_models_loss_is_that_of_one_large_batch(max_tokens, tmp_path):
    loader = kit.rows_loader(max_tokens=max_tokens, lengths=kit.LENGTHS, collate_fn=kit.collate_for_language)
    model = kit.language_model()
    assert trainer(tmp_path, lambda: loader, model).evaluate()["eval_loss"] == pytest.approx(
        kit.loss_of_one_batch(model), rel=1e-5
    )


def test_a_loss_over_tokens_is_exact_although_the_model_takes_no_count_of_them(tmp_path):
    class Tagger(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask, labels):
            return {"loss": torch.nn.functional.cross_entropy(super().forward(input_ids).mT, labels)}

    model, loader = Tagger(12, 12), budget_loader(collate_fn=kit.collate_for_language)
    whole = model(**kit.collate_for_language(range(SIZE)))["loss"].item()
    assert trainer(tmp_path, lambda: loader, model).evaluate()["eval_loss"] == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize(("reduction", "divisor"), [("mean", 1), ("sum", SIZE)])
def test_a_ctc_loss_is_the_mean_over_the_samples(reduction, divisor, tmp_path):
    def collate(rows):
        return {"input_values": audio[rows], "labels": kit.collate_for_language(rows)["labels"]}

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    convolution = {"conv_dim": [4], "conv_stride": [1], "conv_kernel": [1], "num_conv_pos_embedding_groups": 1}
    model = Wav2Vec2ForCTC(Wav2Vec2Config(ctc_loss_reduction=reduction, **sizes, **convolution)).eval()
    audio = torch.randn(SIZE, 24)
    expected = model(**collate(list(range(SIZE)))).loss.item() / divisor
    made = trainer(tmp_path, lambda: budget_loader(collate_fn=collate), model)
    assert made.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("width", "batch_size"), [(1, 2), (2, 2), (2, 1)])
@pytest.mark.parametrize("finish", [lambda logits: logits, lambda logits: {"logits": logits.squeeze(0)}])
def test_a_batch_of_one_sample_may_lose_its_first_axis(finish, width, batch_size, tmp_path):
    class Unlabelled(torch.nn.Embedding):
        def forward(self, input_ids, **_):
            return finish(input_ids[:, :width])

    made = trainer(tmp_path, lambda: kit.rows_loader(batch_size), Unlabelled(1, 1))
    assert made.predict(TEXTS).predictions.tolist() == [text[:width] for text in TEXTS]


def test_outputs_that_differ_in_their_axes_are_refused(tmp_path):
    class Squeezing(torch.nn.Embedding):
        def forward(self, input_ids, **_):
            return {"logits": input_ids[:, 1:].squeeze()}

    with pytest.raises(bm.BatchMoveError, match=r"predictions: some have 1 axes and some 2.*squeeze"):
        trainer(tmp_path, lambda: kit.rows_loader(batch_sampler=[[0, 9], [1, 2]]), Squeezing(1, 1)).predict(TEXTS)


def test_compute_metrics_gets_what_it_gets_from_a_dataloader(tmp_path):
    def measured(make_loader):
        got = []
        given = {
            "compute_metrics": lambda prediction: got.append(prediction) or {"n": np.int64(len(prediction.inputs))},
            "preprocess_logits_for_metrics": lambda logits, labels: (logits.argmax(-1), logits.amax(-1)),
        }
        options = {"include_for_metrics": ["inputs", "loss"], "per_device_eval_batch_size": 1}
        metrics = trainer(tmp_path, make_loader, kit.language_model(), given=given, **options).evaluate(None, None, "v")
        return got[0], metrics

    options = {"collate_fn": kit.collate_for_language}
    ours, our_metrics = measured(lambda: kit.rows_loader(1, lengths=kit.LENGTHS, **options))
    theirs, their_metrics = measured(lambda: prepare_data_loader(DataLoader(range(SIZE), 1, **options)))
    assert our_metrics.keys() == their_metrics.keys() and type(our_metrics["v_n"]) is int
    assert type(ours.predictions) is tuple
    for name in ("predictions", "label_ids", "inputs", "losses"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)


def test_metrics_may_be_computed_batch_by_batch(tmp_path):
    made = trainer(tmp_path, budget_loader, given={"compute_metrics": kit.RunningMetric()}, batch_eval_metrics=True)
    metrics = made.evaluate()
    assert (metrics["eval_rows"], metrics["eval_results"]) == (list(range(SIZE)), 1)
    assert_predicts_each_row_once(made.predict(TEXTS))


class Detector(torch.nn.Linear):
    def forward(self, input_ids, labels):
        return {"loss": torch.tensor(1.0), "parts": {"box": torch.tensor(2.0)}, "logits": input_ids}


def test_outputs_that_are_not_concatenated_come_one_sample_at_a_time(tmp_path):
    def collate(rows):
        return kit.collate(rows) | {"labels": [{"boxes": torch.full([row, 4], row)} for row in rows]}

    made = trainer(tmp_path, lambda: budget_loader(collate_fn=collate), Detector(1, 1), eval_do_concat_batches=False)
    output = made.predict(TEXTS)
    assert [len(labels["boxes"]) for (labels,) in output.label_ids] == list(range(SIZE))
    assert [logits[logits > 0].tolist() for _, logits in output.predictions] == TEXTS
    made.args.eval_do_concat_batches = True
    with pytest.raises(bm.BatchMoveError, match="eval_do_concat_batches=False"):
        made.predict(TEXTS)


class Router(kit.RowModel):
    def forward(self, input_ids, labels):
        return super().forward(input_ids, labels) | {"router": input_ids.flatten()}


def test_an_output_without_a_row_for_each_sample_is_refused_with_a_cure_that_works(tmp_path):
    made = trainer(tmp_path, budget_loader, Router())
    with pytest.raises(bm.BatchMoveError, match=r"predictions\[1\].*ignore_keys"):
        made.predict(TEXTS)
    assert_predicts_each_row_once(made.predict(TEXTS, ignore_keys=["router"]))


def test_without_labels_there_are_predictions_and_no_loss(tmp_path):
    loader = budget_loader(collate_fn=lambda rows: {"input_ids": kit.collate(rows)["input_ids"]})
    output = trainer(tmp_path, lambda: loader, kit.language_model()).predict(TEXTS)
    assert output.predictions.shape == (SIZE, 10, 12) and output.label_ids is None and "test_loss" not in output.metrics


def test_a_batch_with_no_label_to_count_leaves_the_loss_alone(tmp_path):
    def collate(rows):
        batch = kit.collate_for_language(rows)
        batch["labels"][torch.tensor(rows) >= 20] = -100
        return batch

    model = kit.language_model()
    made = trainer(tmp_path, lambda: kit.rows_loader(4, collate_fn=collate), model, logging_nan_inf_filter=False)
    assert made.evaluate()["eval_loss"] == pytest.approx(kit.loss_of_one_batch(model, 20), rel=1e-5)


def test_a_source_may_fill_one_buffer_again_and_again(tmp_path):
    def batches():
        batch = {"input_ids": torch.zeros(1, 10, dtype=torch.long), "labels": torch.zeros(1, dtype=torch.long)}
        for row, text in enumerate(TEXTS):
            batch["input_ids"].zero_()[0, : len(text)] = torch.tensor(text)
            yield batch | {"labels": batch["labels"].fill_(row)}

    assert_predicts_each_row_once(trainer(tmp_path, lambda: bm.IterableLoader(batches)).predict(TEXTS))


def test_a_seq2seq_trainer_generates_in_dataset_order(tmp_path):
    class Generating(BatchMoveTrainerMixin, Seq2SeqTrainer):
        def get_test_dataloader(self, test_dataset):
            return test_dataset

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes))
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "generation_max_length": 10}
    made = Generating(model, Seq2SeqTrainingArguments(str(tmp_path), predict_with_generate=True, **options))
    ours = made.predict(budget_loader(collate_fn=kit.collate_for_language))
    theirs = made.predict(prepare_data_loader(DataLoader(range(SIZE), SIZE, collate_fn=kit.collate_for_language)))
    np.testing.assert_array_equal(ours.predictions, theirs.predictions)
    assert [[token for token in row if token > 0] for row in ours.label_ids.tolist()] == TEXTS
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=1e-5)


def test_an_error_leaves_the_trainer_as_it_was(tmp_path):
    made = trainer(tmp_path, lambda: budget_loader(collate_fn=lambda rows: 1 / 0), include_for_metrics=["loss"])
    with pytest.raises(ZeroDivisionError):
        made.evaluate()
    assert made.args.include_for_metrics == ["loss"] and "prediction_step" not in vars(made)


@pytest.mark.parametrize(
    ("make_loader", "message"),
    [
        (lambda: bm.IterableLoader(kit.torchs_loader(sampler=DistributedSampler(TEXTS, 2, 0))), "DistributedSampler"),
        (lambda: kit.rows_loader(3, rank=0, world_size=2), "cannot reach the others"),
    ],
)
def test_what_would_miss_or_repeat_samples_is_refused(make_loader, message, tmp_path):
    with pytest.raises(bm.BatchMoveError, match=message):
        trainer(tmp_path, make_loader).evaluate()


def test_ranks_that_must_share_their_batches_are_refused(tmp_path):
    model = kit.RowModel()
    made = trainer(tmp_path, budget_loader, model)
    model._tp_size = 2
    with pytest.raises(bm.BatchMoveError, match="tensor, context or sequence parallelism"):
        made.evaluate()
