"""Give `self.log` the true size of the batch, which is a logged value's weight in its epoch's mean."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError
from batchmove.lightning import _compat
from batchmove.lightning._run import Run

# The arguments of `LightningModule.log`, in their order, up to the one that we supply.
_ARGUMENTS = (
    *("name", "value", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph"),
    *("sync_dist", "sync_dist_group", "add_dataloader_idx", "batch_size"),
)


def attach(run: Run) -> None:
    def log(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if (weight := weigh(dict(zip(_ARGUMENTS, args, strict=False), **kwargs))) is None:
            original(*args, **kwargs)
        elif len(args) < len(_ARGUMENTS):
            original(*args, **kwargs | {"batch_size": weight})
        else:
            original(*args[: len(_ARGUMENTS) - 1], weight, *args[len(_ARGUMENTS) :], **kwargs)

    def wrap_the_others() -> None:
        """What logs without passing through the mixin's own `log`."""
        for module in run.module.modules():
            if isinstance(module, package.LightningModule) and module is not run.owners[-1]:
                run.wrap(module, "log", log)
        for callback in run.trainer.callbacks if run.module is not run.owners[-1] else ():
            if hasattr(callback, "log"):
                run.wrap(callback, "log", log)

    package = _compat.package_of(run.trainer)
    weigh = torch.compiler.disable(_Weights(run).weigh)  # a compiled step must not trace the counting
    run.wrap(run, "log", lambda original, *args, **kwargs: log(*args, **kwargs))
    run.after_setup(wrap_the_others)


class _Weights:
    def __init__(self, run: Run) -> None:
        self._run, self._finds_parts = run, run.can(_compat.SEVERAL_LOADERS)
        # Such a step draws its own batches, and Lightning insists on being told their size.
        self._draws_itself = "dataloader_iter" in inspect.signature(run.module.training_step).parameters

    def weigh(self, arguments: Mapping[str, Any]) -> int | torch.Tensor | None:
        """The `batch_size` for a call of `log`, or `None` to leave the call as it is."""
        if not self._is_averaged(arguments):
            return None
        weight: int | torch.Tensor | None = arguments.get("batch_size")
        if weight is None:
            weight = self._size()
        if isinstance(weight, int) and arguments.get("sync_dist"):
            # Lightning averages the ranks' counts, and would round an integer mean down. A Python float would
            # not do: it takes the default dtype, which is bfloat16 under bf16-true.
            return torch.tensor(weight, dtype=torch.float32)
        return weight

    def _is_averaged(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the value goes into a mean over the epoch. In training, Lightning keeps none unless asked."""
        on_epoch, reduction = arguments.get("on_epoch"), arguments.get("reduce_fx", "mean")
        is_mean = reduction.lower() in ("mean", "avg") if isinstance(reduction, str) else reduction is torch.mean
        is_metric = isinstance(arguments.get("value"), torch.nn.Module)  # torchmetrics does its own averaging
        return is_mean and not is_metric and bool(not self._run.trainer.training if on_epoch is None else on_epoch)

    def _size(self) -> int | None:
        step = self._run.step
        if step is None or step.batch is None or (self._draws_itself and self._run.trainer.training):
            return None
        if step.size is None:
            step.size = self._count(step.batch)
        return step.size

    def _count(self, batch: Any) -> int:
        try:
            return self._run.rules().splitting.batch_size(self._first_part(batch))
        except BatchMoveError:
            return int(_compat.package_of(self._run.trainer).utilities.data.extract_batch_size(batch))

    def _first_part(self, batch: Any) -> Any:
        """Of a batch from several loaders, the first one's part, at the same path so that the patterns still fit."""
        with contextlib.suppress(LookupError, TypeError):  # a hook has given the batch another structure
            for path, _ in _compat.batch_parts(self._run.trainer) if self._finds_parts else ():
                if (part := functools.reduce(lambda inner, key: inner[key], path, batch)) is not None:
                    return functools.reduce(lambda inner, key: {key: inner}, reversed(path), part)
        return batch
