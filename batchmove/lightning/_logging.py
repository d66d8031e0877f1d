"""Give `self.log` the true size of the batch, which is a logged value's weight in its epoch's mean."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from batchmove.lightning import _compat, _steps
from batchmove.lightning._counting import Counter
from batchmove.lightning._run import Run

# The arguments of `LightningModule.log` in their order, up to the one that we supply.
_ARGUMENTS = (
    *("name", "value", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph"),
    *("sync_dist", "sync_dist_group", "add_dataloader_idx", "batch_size"),
)


def attach(run: Run) -> None:
    weigh = torch.compiler.disable(_Weights(run).weigh)  # a compiled step must not trace the counting

    def log(lightnings: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        in_training_step = run.step is not None and run.step.stage == "train"
        is_for_one_step = in_training_step and len(args) <= 2 and not kwargs.get("on_epoch")  # the usual call
        weight = None if is_for_one_step else weigh(lightnings, args, kwargs)
        if weight is not None and len(args) < len(_ARGUMENTS):
            kwargs["batch_size"] = weight
        elif weight is not None:
            args = (*args[: len(_ARGUMENTS) - 1], weight, *args[len(_ARGUMENTS) :])
        lightnings(*args, **kwargs)

    def wrap_the_others() -> None:
        """What logs without the mixin's own `log`: a nested module, or any module if only the DataModule has it."""
        base = _compat.package_of(run.trainer).LightningModule
        loggers = [module for module in run.module.modules() if isinstance(module, base)]
        if run.module is not run.owners[-1]:
            loggers += [callback for callback in run.trainer.callbacks if hasattr(callback, "log")]
        for logger in loggers:
            if logger is not run.owners[-1]:
                run.wrap(logger, "log", log)

    run.log = log  # type: ignore[method-assign]
    run.after_setup(wrap_the_others)


class _Weights:
    def __init__(self, run: Run) -> None:
        self._run, self._counter = run, Counter(run)
        # Such a step draws its own batches, and Lightning insists on being told their size.
        self._draws_itself = run.hands_over_iterator("train")
        self._takes_batch_size = functools.cache(_takes_batch_size)

    def weigh(self, log: Callable[..., None], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """The `batch_size` for a call of `log`, or `None` to leave the call as it is."""
        arguments = dict(zip(_ARGUMENTS, args, strict=False), **kwargs)
        if not self._is_averaged(arguments) or not self._takes_batch_size(getattr(log, "__func__", log)):
            return None
        weight = arguments.get("batch_size")
        if weight is None and not (self._draws_itself and self._run.trainer.training):
            weight = self._size()
            if weight is None and arguments.get("sync_dist"):
                weight = 1  # as Lightning would; but all ranks' counts must have one dtype
        if weight is not None and arguments.get("sync_dist"):
            # Lightning averages the ranks' counts, and would round an integer mean down. A Python float would
            # not do: it takes the default dtype, which is bfloat16 under bf16-true.
            return torch.as_tensor(weight, dtype=torch.float32)
        return weight

    def _is_averaged(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the value goes into a mean over the epoch. In a training step, Lightning keeps none unless asked."""
        on_epoch, reduction = arguments.get("on_epoch"), arguments.get("reduce_fx", "mean")
        if on_epoch is None:
            on_epoch = self._run.step is None or self._run.step.stage != "train"
        if not on_epoch:
            return False
        is_mean = reduction.lower() in ("mean", "avg") if isinstance(reduction, str) else reduction is torch.mean
        return is_mean and not isinstance(arguments.get("value"), torch.nn.Module)  # a Metric averages by itself

    def _size(self) -> int | None:
        step = _steps.current(self._run)
        if step is None or (step.batch is None and step.batches == 1):
            return None
        if step.size is None:
            step.size = 1 if self._run.is_filler() else self._counter.samples_in(step)  # a filler's is not used
        return step.size


def _takes_batch_size(log: Callable[..., None]) -> bool:
    """A base class of the user's may have given `log` another meaning."""
    parameters = inspect.signature(log).parameters.values()
    return any(parameter.name == "batch_size" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
