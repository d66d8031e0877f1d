"""Give `self.log` the number of samples in the step, which is a value's weight in its epoch's mean.

Lightning takes the first tensor's rows for that number. But a batch can mislead: time-major tokens of `(5, 8)` look
like 5 samples, and are 8. So the loader is asked first. The batch overrules it only if it clearly holds fewer, which
`_dropped_samples` decides. If the loader does not know, the batch is counted as `bm.batch_size` would count it. If that
raises too, the user must give the count.
"""

import collections
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import places_in
from batchmove._core.paths import Path, show
from batchmove._core.routes import Kind, Routes
from batchmove._loaders import counts
from batchmove._loaders.base import Loader, tracker_of
from batchmove._loaders.planned import PlannedLoader, samples_before, samples_in_step
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.stream.loader import IterableLoader, sharing_of
from batchmove._loaders.stream.sharing import Sharing
from batchmove._mover import routes_of
from batchmove._torch_compat import hidden_from_dynamo
from batchmove.lightning import _compat, _fillers, _steps
from batchmove.lightning._dropped_samples import RowEvidence, arrays_in
from batchmove.lightning._run import Replacement, Run, Step
from batchmove.lightning._steps import Origin

# The arguments of `LightningModule.log` in their order, up to the one that we supply.
_ARGUMENTS = (
    *("name", "value", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph"),
    *("sync_dist", "sync_dist_group", "add_dataloader_idx", "batch_size"),
)
_PASS_IT = "Pass batch_size to self.log"
_LOST: Any = object()


class LoggedMeans:
    def __init__(self, run: Run) -> None:
        self._run, self._counter = run, _Counter(run)
        # Such a step draws its own batches, and Lightning insists on being told their size.
        self._draws_itself = run.hands_over_iterator("train")
        self._takes_batch_size = functools.cache(_takes_batch_size)
        run.after_setup(self._wrap_other_loggers)

    def _wrap_other_loggers(self) -> None:
        """What logs without the mixin's own `log`: a nested module, or any module if only the DataModule has it."""
        run, base = self._run, _compat.package_of(self._run.trainer).LightningModule
        loggers = [module for module in run.module.modules() if isinstance(module, base)]
        if run.module is not run.owners[-1]:
            loggers += [callback for callback in run.trainer.callbacks if hasattr(callback, "log")]
        for logger in loggers:
            if logger is not run.owners[-1]:
                run.wrap(logger, "log", self.log)

    def log(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Call Lightning's `log`, with the weight filled in where one is needed."""
        step = self._run.step
        in_training_step = step is not None and step.stage == "train"
        is_for_one_step = in_training_step and len(args) <= 2 and not kwargs.get("on_epoch")  # the usual call
        weight = None if is_for_one_step else self._weight(original, args, kwargs, in_training_step)
        if weight is not None and len(args) < len(_ARGUMENTS):
            kwargs["batch_size"] = weight
        elif weight is not None:
            args = (*args[: len(_ARGUMENTS) - 1], weight, *args[len(_ARGUMENTS) :])
        original(*args, **kwargs)

    @hidden_from_dynamo
    def _weight(self, log: Any, args: tuple[Any, ...], kwargs: dict[str, Any], in_training_step: bool) -> Any:
        """The `batch_size` for a call of `log`, or `None` to leave the call as it is."""
        arguments = dict(zip(_ARGUMENTS, args, strict=False), **kwargs)
        if not _is_averaged(arguments, in_training_step) or not self._takes_batch_size(getattr(log, "__func__", log)):
            return None
        weight, is_synced = arguments.get("batch_size"), arguments.get("sync_dist")
        if weight is None and self._draws_itself and self._run.trainer.training:
            return None
        if weight is None:
            weight = self._samples_in_step()
        if not is_synced:
            return weight
        # Lightning averages the ranks' counts, and would round an integer mean down. So all must have one floating
        # dtype. A Python float would not do: it takes the default dtype, which is bfloat16 under bf16-true.
        return torch.as_tensor(1 if weight is None else weight, dtype=torch.float32)

    def _samples_in_step(self) -> int | None:
        step = _steps.current(self._run)
        if step is None or (step.batch is None and step.batches == 1):
            return None
        if step.size is None:
            step.size = 1 if _fillers.is_filler(self._run) else self._counter.samples_in(step)  # a filler's is unused
        return step.size


def _is_averaged(arguments: dict[str, Any], in_training_step: bool) -> bool:
    """Whether the value goes into a mean over the epoch. In a training step, Lightning keeps none unless asked."""
    on_epoch, reduction = arguments.get("on_epoch"), arguments.get("reduce_fx", "mean")
    is_for_the_epoch = not in_training_step if on_epoch is None else on_epoch
    is_mean = reduction.lower() in ("mean", "avg") if isinstance(reduction, str) else reduction is torch.mean
    is_metric = isinstance(arguments.get("value"), torch.nn.Module)  # it averages by itself
    return is_for_the_epoch and is_mean and not is_metric


def _takes_batch_size(log: Callable[..., None]) -> bool:
    """A base class of the user's may have given `log` another meaning."""
    parameters = object_state.parameters_of(log).values()
    return any(parameter.name == "batch_size" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


@dataclasses.dataclass
class _History:
    """What is kept about one loader."""

    sources: collections.deque[Any] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=2))
    """An IterableLoader's, newest first. Its function may have made another while a batch was still on its way."""
    rows: RowEvidence = dataclasses.field(default_factory=RowEvidence)


class _Counter:
    """Counts the samples of a step."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._histories: dict[int, _History] = {}  # by the id of the loader
        self._tallied: weakref.WeakSet[Any] = weakref.WeakSet()
        if run.trainer.state.fn != "predict":
            run.loader_watchers.append(self._watch)
            run.on_end(self._stop_tallies)

    def _watch(self, wrapped: Any) -> None:
        loader = innermost(wrapped)
        if not isinstance(loader, Loader | DataLoader):
            return
        if id(loader) not in self._histories:
            sharing = sharing_of(loader) if isinstance(loader, IterableLoader) else None
            self._run.stay_in(self._keeping_history(id(loader), sharing), loader)
        self._tally(loader)

    @contextlib.contextmanager
    def _keeping_history(self, key: int, sharing: Sharing | None) -> Iterator[None]:
        history = self._histories[key] = _History()

        def prepare(original: Callable[..., None], source: Any, *args: Any, **kwargs: Any) -> None:
            history.sources.appendleft(innermost(source))
            self._tally(innermost(source))
            original(source, *args, **kwargs)

        with contextlib.ExitStack() as scope:
            scope.callback(self._histories.pop, key)
            if sharing is not None:
                scope.callback(Replacement(sharing, "prepare", prepare).undo)
            yield

    def _tally(self, loader: Any) -> None:
        if counts.start_tally(loader):
            self._tallied.add(loader)

    def _stop_tallies(self) -> None:
        for loader in list(self._tallied):
            counts.stop_tally(loader)

    def samples_in(self, step: Step) -> int:
        """Raises BatchMoveError if nobody knows, or if combined evaluation loaders differ."""
        assert step.batch_idx is not None
        if step.batches != 1:
            raise BatchMoveError(
                f"self.log cannot weigh this value: the step has drawn {step.batches} batches from dataloader_iter, "
                f"and it is not known which the value is for. {_PASS_IT}."
            )
        self._run.require(_compat.STEP_ORIGINS)
        origins = _steps.origins_of(self._run.trainer, step.stage, step.dataloader_idx, step.batch_idx)
        by_path: dict[Path, int] = {}
        for origin in origins:
            if (count := self._count_part(origin, step.batch)) is not None:
                if len(origins) == 1 or step.stage == "train":
                    return count
                by_path[origin.path] = count
        if len(set(by_path.values())) > 1:
            sizes = ", ".join(f"{count} in {show(path)}" for path, count in by_path.items())
            raise BatchMoveError(
                f"self.log cannot weigh this value: the combined loaders gave different numbers of samples ({sizes}), "
                f"and it is not known which the value is for. {_PASS_IT}."
            )
        return next(iter(by_path.values())) if by_path else self._count_unaided(step.batch)

    def _count_part(self, origin: Origin, batch: Any) -> int | None:
        """`None` if the loader has no part in the batch, or if nothing is known of it."""
        part = _part_at(origin.path, batch) if origin.path else batch
        if part is None:
            return None
        history = self._histories.get(id(origin.loader))
        if part is _LOST:
            return None if history is None else _loaders_count(origin, history)
        for key in reversed(origin.path):  # it stays at its path, so that the patterns of the rules still fit
            part = {key: part}
        if history is None:
            return self._count_unaided(part)
        try:
            rows = self._run.rules().splitting.batch_size(part)
        except BatchMoveError:
            rows = None
        if rows is not None and rows == history.rows.full_size:
            return rows
        if (given := _loaders_count(origin, history)) is None:
            return self._count_unaided(part) if rows is None else rows
        return history.rows.count(given, rows, lambda: arrays_in(part, self._routes()))

    def _count_unaided(self, batch: Any) -> int:
        try:
            return self._run.rules().splitting.batch_size(batch)
        except BatchMoveError as doubt:
            if _is_one_sample(batch, self._routes()):
                return 1
            raise BatchMoveError(
                f"self.log needs the number of samples in this batch for the epoch's mean, and neither the loader nor "
                f"the batch tells it. {_PASS_IT}, or put a dims rule in batch_mover.\n{doubt}"
            ) from None

    def _routes(self) -> Routes:
        return routes_of(self._run.rules().mover)


def _loaders_count(origin: Origin, history: _History) -> int | None:
    loader, batch_idx = origin.loader, origin.batch_idx
    if batch_idx is None:
        return None
    if not isinstance(loader, Loader):
        return counts.count_in_pass(loader, batch_idx)
    cursor = tracker_of(loader).epochs.in_hand(batch_idx, 0)
    if isinstance(loader, PlannedLoader):
        return samples_before(loader, cursor)
    assert isinstance(loader, IterableLoader)
    index = sharing_of(loader).index_before(cursor)
    for source in history.sources:
        if isinstance(source, PlannedLoader):
            return samples_in_step(source, index)
        if (count := counts.count_in_epoch(source, index)) is not None:
            return count
    return None


def _part_at(path: Path, batch: Any) -> Any:
    try:
        return functools.reduce(lambda inner, key: inner[key], path, batch)
    except (LookupError, TypeError):  # a hook has given the batch another structure
        return _LOST


def _is_one_sample(batch: Any, routes: Routes) -> bool:
    """Whether it holds only numbers and strings, as an item of a DataLoader with `batch_size=None` may."""
    with contextlib.suppress(BatchMoveError):
        for place in places_in(batch, routes):
            is_record = place.route.kind is Kind.OPEN and not isinstance(place.obj, list)
            is_scalar = isinstance(place.obj, str | float | int | None) or getattr(place.obj, "ndim", 1) == 0
            if not (is_record or is_scalar):
                return False
        return True
    return False
