"""Keep a filler out of torchmetrics objects, and let them sync when the ranks have had unequal numbers of updates.

A Metric adds each batch to its states, wherever it is called and whether or not it is logged. On a filler the call
must still run, since it may talk to the other ranks or return the loss. So it runs on copies of the states.

The ranks' states then differ in shape, and torchmetrics hangs or aborts on some of those differences: a list that is
empty on one rank, or a list of unequal length that it gathers item by item. We gather such states as objects instead.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from batchmove._epochs import ranks
from batchmove._mover import PLAIN
from batchmove.lightning import _logs_compat
from batchmove.lightning._metric_search import MODULES_OWN, find, is_metric, torchmetrics
from batchmove.lightning._replacing import Replacement
from batchmove.lightning._run import Run

# Fillers.


class FillerGuard:
    """Makes the metrics that it has found forget whatever they are given in a filler step."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._guarded: list[Any] = []
        self._undo = contextlib.ExitStack()
        self._is_on_copies = False
        run.on_end(self._undo.close)

    def guard_all(self) -> None:
        self._undo.close()
        self._guarded = list(find(self._run).values())
        for metric, method in itertools.product(self._guarded, ("update", "forward")):
            wrapper = torch.compiler.disable(functools.partial(self._call, metric))
            self._undo.callback(Replacement(metric, method, wrapper).undo)

    def guard_new_ones(self, reset: bool) -> None:
        """For those that a step has just made. If it was a filler, they hold nothing else, and are `reset`."""
        known = set(map(id, self._guarded))
        new = [metric for metric in find(self._run).values() if id(metric) not in known]
        for metric in new if reset else ():
            metric.reset()
        if new:
            self.guard_all()

    def _call(self, metric: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_on_copies or not self._run.is_filler():
            return original(*args, **kwargs)
        with contextlib.ExitStack() as scope:
            for part in filter(is_metric, metric.modules()):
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
    left_alone = {*MODULES_OWN, _logs_compat.LAST_BATCH_VALUE}
    before = {name: value for name, value in attributes.items() if name not in left_alone}
    attributes.update({name: _copy(value) for name, value in before.items()})
    try:
        yield
    finally:
        attributes.update(before)
        if isinstance(metric, torchmetrics().Metric):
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
        if dist_sync_fn is not torchmetrics().utilities.distributed.gather_all_tensors:  # the user's own way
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
    concatenate, reductions = torchmetrics().utilities.data.dim_zero_cat, _logs_compat.reductions_of(metric)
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
    has_own_states = isinstance(metric, torchmetrics().Metric) and bool(metric.metric_state)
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
