"""Keep a filler out of torchmetrics objects, and let them sync when the ranks have had unequal numbers of updates.

Only a Metric that is logged must be a submodule. One that is computed by hand may be anywhere: in a plain dict on the
module, on a callback, or in a global variable. So `find_metrics` goes a few levels into whatever those can reach.

A Metric adds each batch to its states, wherever it is called and whether or not it is logged. On a filler the call
must still run, since it may talk to the other ranks or return the loss. So it runs on copies of the states.

The ranks' states then differ in shape, and torchmetrics hangs or aborts on some of those differences: a list that is
empty on one rank, or a list of unequal length that it gathers item by item. We gather such states as objects instead.
"""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from batchmove._epochs import ranks
from batchmove._mover import PLAIN
from batchmove.lightning import _compat, _logs_compat
from batchmove.lightning._run import Replacement, Run

_MODULES_OWN = frozenset(vars(nn.Module()))
_LEAVES = frozenset({type(None), bool, int, float, str, torch.Tensor})
_DEPTH = 4
"""How many containers and plain objects may lie between a module or a callback and its Metric."""
_LONG = 64
"""A container with more items than this is taken for data, unless its first item holds a Metric."""


# Finding the Metrics.


def _torchmetrics() -> Any:
    return sys.modules["torchmetrics"]  # Lightning has imported it


def _is_metric(obj: object) -> bool:
    """Lightning keeps each logged value in a Metric of its own, which is none of the user's."""
    kinds = _torchmetrics().Metric, _torchmetrics().MetricCollection
    return issubclass(type(obj), kinds) and not _compat.is_lightnings(type(obj))


def find_metrics(run: Run) -> dict[str, Any]:
    """The Metrics and MetricCollections that the module, the DataModule and the callbacks can reach.

    Each is under a path that is the same on every rank.
    """
    search = _Search(run.trainer)
    owners = [("module", run.module), ("datamodule", run.datamodule)]
    owners += [(type(callback).__name__, callback) for callback in run.trainer.callbacks]
    for name, owner in owners:
        search.visit(name, owner, _DEPTH)
    for name, owner in owners:
        for variable, value in _named_in_code(type(owner)):
            search.visit(f"{name}:{variable}", value, _DEPTH)
    return search.found


class _Search:
    def __init__(self, trainer: Any) -> None:
        self.found: dict[str, Any] = {}
        self._seen = {id(trainer): _DEPTH}  # how deep each object has been searched

    def visit(self, path: str, obj: object, depth: int) -> None:
        is_new = id(obj) not in self._seen
        if self._seen.get(id(obj), -1) >= depth:
            return
        self._seen[id(obj)] = depth
        if is_new and _is_metric(obj):
            while path in self.found:  # two callbacks of one class
                path += "'"
            self.found[path] = obj
        is_module = issubclass(type(obj), nn.Module)
        found_before = len(self.found)
        for number, (key, member) in enumerate(_members(obj)):
            if number == 1 and _is_long(obj) and len(self.found) == found_before:
                return
            if type(member) not in _LEAVES:
                self.visit(f"{path}.{key}", member, _DEPTH if is_module else depth - 1)


def _is_long(obj: Any) -> bool:
    return issubclass(type(obj), dict | list | tuple) and len(obj) > _LONG


def _members(obj: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(obj)
    if issubclass(kind, nn.Module):
        attributes = [(name, value) for name, value in vars(obj).items() if name not in _MODULES_OWN]
        return [*obj.named_children(), *attributes]
    if issubclass(kind, dict):
        return dict.items(obj) if _is_long(obj) else list(dict.items(obj))
    if issubclass(kind, list | tuple):
        return enumerate(obj)
    if issubclass(kind, type | torch.Tensor | Replacement) or kind is type(sys):
        return ()
    try:
        return list(object.__getattribute__(obj, "__dict__").items())
    except AttributeError:
        return ()


def _named_in_code(cls: type) -> Iterator[tuple[str, Any]]:
    """A user's class attributes, and the global and enclosing variables that the methods mention."""
    for base in cls.__mro__:
        if _compat.is_lightnings(base) or base.__module__.partition(".")[0] in ("torch", "batchmove", "builtins"):
            continue
        for name, member in vars(base).items():
            yield name, member
            if inspect.isfunction(member):
                with contextlib.suppress(ValueError, TypeError):  # an enclosing variable has no value yet
                    variables = inspect.getclosurevars(inspect.unwrap(member))
                    yield from (*variables.nonlocals.items(), *variables.globals.items())


# Fillers.


class FillerGuard:
    """Makes the metrics that it has found forget whatever they are given in a filler step."""

    def __init__(self, run: Run, is_filler: Callable[[], bool]) -> None:
        self._run, self._is_filler = run, is_filler
        self._guarded: list[Any] = []
        self._undo = contextlib.ExitStack()
        self._is_on_copies = False
        run.on_end(self._undo.close)

    def guard_all(self) -> None:
        self._undo.close()
        self._guarded = list(find_metrics(self._run).values())
        for metric, method in itertools.product(self._guarded, ("update", "forward")):
            wrapper = torch.compiler.disable(functools.partial(self._call, metric))
            self._undo.callback(Replacement(metric, method, wrapper).undo)

    def guard_new_ones(self, reset: bool) -> None:
        """For those that a step has just made. If it was a filler, they hold nothing else, and are `reset`."""
        known = set(map(id, self._guarded))
        new = [metric for metric in find_metrics(self._run).values() if id(metric) not in known]
        for metric in new if reset else ():
            metric.reset()
        if new:
            self.guard_all()

    def _call(self, metric: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_on_copies or not self._is_filler():
            return original(*args, **kwargs)
        with contextlib.ExitStack() as scope:
            for part in filter(_is_metric, metric.modules()):
                scope.enter_context(_on_copies(part))
                if (gatherer := _gatherer_of(part)) is not None and not self._run.trainer.training:
                    scope.enter_context(gatherer.abstaining())
            scope.callback(setattr, self, "_is_on_copies", False)
            self._is_on_copies = True
            return original(*args, **kwargs)


@contextlib.contextmanager
def _on_copies(metric: Any) -> Iterator[None]:
    """Not only the states are put back: a wrapper may count batches, and a collection groups metrics by theirs."""
    attributes = vars(metric)
    left_alone = {*_MODULES_OWN, _logs_compat.LAST_BATCH_VALUE}
    before = {name: value for name, value in attributes.items() if name not in left_alone}
    attributes.update({name: _copy(value) for name, value in before.items()})
    try:
        yield
    finally:
        attributes.update(before)
        if isinstance(metric, _torchmetrics().Metric):
            _logs_compat.drop_cached_value(metric)  # as the update did on the other ranks


def _copy(value: Any) -> Any:
    """Deep enough for an update, which changes tensors in place and appends to lists."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) is dict:
        return {key: _copy(member) for key, member in value.items()}
    return list(value) if type(value) is list else value


# Syncing.


class _Gatherer(Replacement):
    """Stands in for the method by which one Metric gathers its states. Every rank's copy must have one, or none."""

    def __init__(self, metric: Any) -> None:
        super().__init__(metric, _logs_compat.GATHER_STATES, self._gather)
        self._metric, self._abstains = metric, False

    @contextlib.contextmanager
    def abstaining(self) -> Iterator[None]:
        """Inside, this rank adds nothing to the value that `dist_sync_on_step` gives."""
        self._abstains = True
        try:
            yield
        finally:
            self._abstains = False

    def _gather(self, original: Callable[..., None], dist_sync_fn: Any, process_group: Any = None) -> None:
        metric = self._metric
        if dist_sync_fn is not _torchmetrics().utilities.distributed.gather_all_tensors:  # the user's own way
            original(dist_sync_fn, process_group=process_group)
            return
        group = process_group or metric.process_group
        members = ranks.Ranks(dist.get_rank(group), dist.get_world_size(group), True, group, metric.device)
        has_states = not (self._abstains or _logs_compat.is_untouched(metric))
        outlines = members.exchange(_outline(metric) if has_states else None)
        if all(outline == outlines[0] for outline in outlines):
            original(dist_sync_fn, process_group=process_group)
            return
        everyones = members.exchange(PLAIN.move(metric.metric_state, "cpu") if has_states else None)
        everyones[members.rank] = metric.metric_state if has_states else None  # with its gradients
        _join_states(metric, [PLAIN.move(states, metric.device) for states in everyones if states is not None])


def _outline(metric: Any) -> dict[str, int]:
    """What must be equal on all ranks for torchmetrics to gather the lists. Some it concatenates beforehand."""
    concatenate, reductions = _torchmetrics().utilities.data.dim_zero_cat, _logs_compat.reductions_of(metric)
    lengths = {name: len(state) for name, state in metric.metric_state.items() if isinstance(state, list)}
    return {name: min(length, 1) if reductions[name] is concatenate else length for name, length in lengths.items()}


def _join_states(metric: Any, by_rank: list[dict[str, Any]]) -> None:
    for name, reduce in _logs_compat.reductions_of(metric).items():
        parts = [states[name] for states in by_rank]
        joined = list(itertools.chain(*parts)) if isinstance(parts[0], list) else torch.stack(parts)
        setattr(metric, name, reduce(joined) if reduce is not None and len(joined) else joined)


def _gatherer_of(metric: Any) -> _Gatherer | None:
    method = vars(metric).get(_logs_compat.GATHER_STATES)
    return method if isinstance(method, _Gatherer) else None


def _needs_gatherer(metric: Any) -> bool:
    has_own_states = isinstance(metric, _torchmetrics().Metric) and bool(metric.metric_state)
    return has_own_states and _gatherer_of(metric) is None


def allow_uneven_states(metrics: Iterable[Any]) -> None:
    """Every rank must have these. It outlasts the run, as their states do: the user may compute them afterwards."""
    for metric in filter(_needs_gatherer, metrics):
        _Gatherer(metric)


@contextlib.contextmanager
def allowing_uneven_states(metric: Any) -> Iterator[None]:
    """For one Metric and those inside it, while all ranks compute it."""
    with contextlib.ExitStack() as scope:
        for part in filter(_needs_gatherer, metric.modules()):
            scope.callback(_Gatherer(part).undo)
        yield
