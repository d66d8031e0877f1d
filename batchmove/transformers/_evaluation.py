"""`evaluate` and `predict` over one of our loaders: each sample once, in dataset order, with the loss of all of them.

The Trainer's loop takes every batch to be of `per_device_eval_batch_size`, on all ranks. Under a token budget it would
weigh a batch of 2 long texts as it does one of 50 short ones, and its gather of the two would abort.

That loop still runs, since it prepares the model and calls the callbacks. But each step's results are taken out of its
hands, and kept on this rank's host. The ranks exchange them once, at the end.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader
from transformers import EvalPrediction
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from batchmove._core.errors import BatchMoveError
from batchmove._loaders import counts
from batchmove._loaders.base import Loader, is_filler, source_of, tracker_of
from batchmove._loaders.collect import collect
from batchmove._loaders.planned import PlannedLoader, has_rows, samples_in_step
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.sources import has_distributed_sampler
from batchmove._loaders.stream.loader import IterableLoader, sharing_of, with_agreed_length
from batchmove._mover import PLAIN
from batchmove.transformers import _outputs
from batchmove.transformers._moving import mover_of


class _StepResult(NamedTuple):
    number: int
    rank: int
    samples: int
    loss: float | None
    weight: float
    """The number of tokens or samples that `loss` is the mean of."""
    outputs: dict[str, Any]
    """The arguments of an `EvalPrediction`, on the host."""


def evaluate(
    trainer: Any,
    stock: Any,
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> EvalLoopOutput:
    """`Trainer.evaluation_loop`, with its arguments. `stock` has the methods that the trainer has without the mixin."""
    dataloader = _unwrapped(dataloader)
    loader = innermost(dataloader)
    evaluation = _Evaluation(trainer, stock, loader, is_prediction=description == "Prediction")
    with contextlib.ExitStack() as scope:
        if isinstance(loader, IterableLoader):
            scope.enter_context(with_agreed_length(loader))  # for the progress bar
            if counts.start_tally(loader.source):
                scope.callback(counts.stop_tally, cast(Any, loader.source))
        scope.enter_context(_replaced(trainer, "prediction_step", evaluation.step))
        # With these, the loop would gather the inputs, and divide this rank's loss by the tokens of all ranks.
        scope.enter_context(_replaced(trainer.args, "include_for_metrics", []))
        if trainer.args.world_size > 1:
            scope.enter_context(_replaced(trainer.args, "average_tokens_across_devices", False))
        timings = stock.evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
    output = evaluation.finish()
    prefix = f"{metric_key_prefix}_"
    metrics = {prefix + name.removeprefix(prefix): value for name, value in output.metrics.items()}
    return output._replace(metrics=metrics | timings.metrics)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)


def with_own_dataloader_wrapped(dataloader: Any) -> Any:
    """A DataLoader that accelerate has not prepared fares no better in the Trainer's loop, so it becomes one of ours.

    Its short last batch would count as a full one, and every rank would evaluate all of it.
    """
    is_unprepared = isinstance(dataloader, DataLoader) and not isinstance(dataloader, DataLoaderStateMixin)
    return (
        IterableLoader(dataloader, seed=0) if is_unprepared and not has_distributed_sampler(dataloader) else dataloader
    )


def _unwrapped(dataloader: Any) -> Any:
    """An `IterableLoader` around a loader that shards itself adds nothing here, and hides the rows."""
    loader = innermost(dataloader)
    source, ranks = source_of(loader), tracker_of(loader).find_ranks()
    if isinstance(innermost(source), PlannedLoader) and tracker_of(innermost(source)).find_ranks() == ranks:
        return source
    if isinstance(loader, IterableLoader) and has_distributed_sampler(source):
        raise BatchMoveError(
            "cannot evaluate exactly: a DistributedSampler interleaves the samples, and repeats some. Leave it out, "
            "since the IterableLoader deals the batches to the ranks; or use a DatasetLoader."
        )
    return dataloader


class _Evaluation:
    def __init__(self, trainer: Any, stock: Any, loader: Loader, is_prediction: bool) -> None:
        self._trainer, self._stock, self._loader = trainer, stock, loader
        self._predict = trainer.prediction_step
        self._wanted = list(trainer.args.include_for_metrics)
        self._ranks = tracker_of(loader).find_ranks()
        if self._ranks.world_size > 1 and not self._ranks.connected:
            raise BatchMoveError(
                f"cannot evaluate: the loader is rank {self._ranks.rank} of {self._ranks.world_size}, and cannot reach "
                "the others for their results. Leave out its rank and world_size."
            )
        self._steps = 0
        self._results: list[_StepResult] = []
        self._keeps_outputs = is_prediction or not trainer.args.batch_eval_metrics
        self._is_measured_by_batch = trainer.args.batch_eval_metrics and trainer.compute_metrics is not None
        self._unmeasured: list[dict[str, Any]] = []

    def step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[None, None, None]:
        """In place of `prediction_step`. A filler runs too, since a sharded model needs every rank."""
        number, self._steps = self._steps, self._steps + 1
        loss, logits, labels = self._predict(model, inputs, *args, **kwargs)
        if logits is not None and self._trainer.preprocess_logits_for_metrics is not None:
            logits = self._trainer.preprocess_logits_for_metrics(logits, labels)
        results = [] if is_filler(self._loader, number) else [self._result(number, inputs, loss, logits, labels)]
        if self._is_measured_by_batch:
            self._measure([_for_batch_metrics(result, inputs, self._wanted) for result in results])
        self._results += [result if self._keeps_outputs else result._replace(outputs={}) for result in results]
        return None, None, None

    def _result(self, number: int, inputs: Any, loss: Any, logits: Any, labels: Any) -> _StepResult:
        samples = _loaders_count(self._loader, number)
        samples = mover_of(self._trainer).batch_size(inputs) if samples is None else samples
        outputs = {"predictions": logits, "label_ids": labels}
        if logits is not None and loss is not None and "loss" in self._wanted:
            outputs["losses"] = loss.repeat(samples)
        if logits is not None and "inputs" in self._wanted:
            outputs["inputs"] = inputs[getattr(self._trainer.model, "main_input_name", "input_ids")]
        # A copy even on the CPU, since the labels may lie in a buffer that the source fills again.
        on_host = recursively_apply(lambda tensor: tensor.detach().to("cpu", copy=True), outputs)
        if loss is None:
            return _StepResult(number, self._ranks.rank, samples, None, 0, on_host)
        mean, weight = self._mean_and_weight(float(loss), inputs, samples)
        return _StepResult(number, self._ranks.rank, samples, mean, weight, on_host)

    def _mean_and_weight(self, loss: float, inputs: Any, samples: int) -> tuple[float, float]:
        """A loss is the mean over the labels that are not -100, or over the samples if it has none or is CTC's."""
        trainer = self._trainer
        if getattr(trainer.model, "loss_type", None) == "ForCTC":
            is_sum = getattr(trainer.model.config, "ctc_loss_reduction", None) == "sum"
            return loss / samples if is_sum else loss, samples
        with _replaced(trainer, "model_accepts_loss_kwargs", True):  # or the Trainer would not count the labels
            labels = self._stock.get_batch_samples(iter([inputs]), 1, trainer.args.device)[1]
        return loss, samples if labels is None else float(torch.as_tensor(labels).sum())

    # With `batch_eval_metrics`.

    def _measure(self, batches: list[dict[str, Any]] | None) -> bool:
        """Give every rank's batch of this step to `compute_metrics`. One is held back, as it may be the last of all.

        Args:
            batches: This rank's batch, or none for a filler. `None` says that this rank has finished.

        Returns:
            Whether any rank had a step.
        """
        shares = self._ranks.exchange(batches)
        self._unmeasured += [batch for share in shares for batch in share or () if _has_both(batch)]
        while len(self._unmeasured) > 1:
            self._compute_on_batch(is_last=False)
        return any(share is not None for share in shares)

    def _compute_on_batch(self, is_last: bool) -> Any:
        batch = recursively_apply(lambda tensor: tensor.to(self._trainer.args.device), self._unmeasured.pop(0))
        return self._trainer.compute_metrics(EvalPrediction(**batch), compute_result=is_last)

    # The end.

    def finish(self) -> EvalLoopOutput:
        metrics: dict[str, Any] = {}
        if self._is_measured_by_batch:
            while self._measure(None):
                pass  # with uneven="allow", the other ranks may have more steps
            metrics = self._compute_on_batch(is_last=True) if self._unmeasured else {}
        results = [result for share in self._ranks.exchange(self._results) for result in share]
        results.sort(key=lambda result: (result.number, result.rank))
        outputs = self._joined(results)
        if self._trainer.compute_metrics is not None and not self._is_measured_by_batch and _has_both(outputs):
            metrics = self._trainer.compute_metrics(EvalPrediction(**outputs))
        metrics = denumpify_detensorize(metrics or {}) | self._loss(results)
        samples = sum(result.samples for result in results)
        return EvalLoopOutput(outputs.get("predictions"), outputs.get("label_ids"), metrics, samples)

    def _loss(self, results: list[_StepResult]) -> dict[str, float]:
        """What one batch of all the samples would have given."""
        pairs = [(result.loss, result.weight) for result in results if result.loss is not None]
        if not pairs:
            return {}
        finite = [(loss, weight) for loss, weight in pairs if math.isfinite(loss)]
        if finite and self._trainer.args.logging_nan_inf_filter:
            pairs = finite
        total = sum(weight for _, weight in pairs)
        return {"loss": math.fsum(loss * weight for loss, weight in pairs if weight) / total if total else math.nan}

    def _joined(self, results: list[_StepResult]) -> dict[str, Any]:
        if not any(output is not None for result in results for output in result.outputs.values()):
            return {}
        sizes = [result.samples for result in results]
        join = _outputs.concatenated if self._trainer.args.eval_do_concat_batches else _outputs.one_by_one
        order = self._order(results)
        return {
            name: join(name, [result.outputs[name] for result in results], sizes, order) for name in results[0].outputs
        }

    def _order(self, results: list[_StepResult]) -> list[int]:
        """For each sample in dataset order, its place among those of `results`. A stream's are in order already."""
        places, total = {}, 0
        for result in results:
            places[result.number, result.rank] = torch.arange(total, total + result.samples)
            total += result.samples
        if not (isinstance(self._loader, PlannedLoader) and has_rows(self._loader)):
            return list(range(total))
        # `collect` knows the rows, so it is given the places as if they were the outputs.
        mine = [step for (_, rank), step in places.items() if rank == self._ranks.rank]
        order, self._trainer.evaluated_rows = collect(mine, self._loader, return_rows=True)
        return order.tolist()  # type: ignore[no-any-return]


def _loaders_count(loader: Loader, step: int) -> int | None:
    if isinstance(loader, PlannedLoader):
        return samples_in_step(loader, step)
    assert isinstance(loader, IterableLoader)
    index = sharing_of(loader).index_before(tracker_of(loader).epochs.in_hand(step, 0))
    return counts.count_in_epoch(loader.source, index)


def _has_both(outputs: dict[str, Any]) -> bool:
    return outputs.get("predictions") is not None and outputs.get("label_ids") is not None


def _for_batch_metrics(result: _StepResult, inputs: Any, wanted: list[str]) -> dict[str, Any]:
    """Batch by batch, the Trainer passes all the inputs, and not just the main one."""
    return result.outputs | {"inputs": PLAIN.move(inputs, "cpu")} if "inputs" in wanted else result.outputs
