"""Have what is logged with `sync_dist=True` reduced by name, and not by position.

Lightning runs one collective for each logged name, in the order in which this rank first met them. If rank 0 logs
"cat" and rank 1 logs "dog", the two are averaged together, and a rank with fewer names leaves the others waiting.

So the ranks hold a *meeting* before Lightning would sync. Each says where it is in the loop, and which names it wants
reduced. Both then learn of "cat" and "dog", and work out the same two results. The rank that is furthest behind is
served first, and the others ask again. So ranks with unequal steps, or with no batch at all, do not wait in vain.

`_Schedule` says when they meet: whenever a loader or an epoch ends, whether or not they have logged anything; and
within a step, if a rank has a per-step value to sync. `_Meetings` says what happens then.
"""

import enum
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from batchmove._core.errors import BatchMoveError
from batchmove._epochs import ranks
from batchmove.lightning import _compat, _fillers, _logs_compat, _metrics
from batchmove.lightning._logs_compat import Entry
from batchmove.lightning._run import Run, overrides

_MOST_NAMES = 32
"""How many of a step's values fit on the *card* with which a rank opens a meeting."""
_CARD = 1 + 2 * _MOST_NAMES
"""It has a fingerprint of the rank's place and names, and then each value with its weight."""


def attach(run: Run) -> None:
    @functools.cache  # once
    def begin() -> None:
        # A Trainer on one device may run inside a process group, and under XLA there is none.
        world = ranks.world()
        if world.connected and world.world_size == run.trainer.world_size:
            run.require(_compat.LOGGED_VALUES)
            _Schedule(run, _Meetings(run, world._replace(device=run.trainer.strategy.root_device)))

    if run.trainer.world_size > 1 and run.trainer.state.fn != "predict":
        run.after_setup(begin)
        # `estimated_stepping_batches` sets the loaders up earlier, and `_fillers` must wrap the results after we have.
        run.loader_watchers.append(lambda loader: begin())


class _Stage(enum.IntEnum):
    """In the order in which meetings are served."""

    READING = enum.auto()
    """Some code reads an epoch's values early. It may run on this rank alone, as a progress bar does."""
    TRAINING = enum.auto()
    EVALUATING = enum.auto()
    EPOCH_HOOKS = enum.auto()
    EPOCH_END = enum.auto()


class _Moment(NamedTuple):
    """Where a rank asks for a meeting. No rank passes an epoch's end alone, so the epoch need not be named."""

    phase: _Stage
    dataloader_idx: int = 0
    step: float = math.inf
    moment: int = 0
    """Within the step."""

    @property
    def is_in_a_step(self) -> bool:
        return self.step != math.inf


class _Contribution(NamedTuple):
    """One rank's part of a logged value."""

    recipe: dict[str, Any]
    reduction: str
    members: tuple[int, ...] | None
    """The ranks of its process group, unless that is the default one."""
    total: float = 0.0
    weight: float = 0.0
    dtype: torch.dtype = torch.float32
    metric_path: str | None = None
    is_cached: bool = False


class _StepValue(NamedTuple):
    entry: Entry
    value: torch.Tensor
    weight: float
    """It is 0 for a filler's value, and otherwise 1."""


class _Request(NamedTuple):
    place: _Moment
    wanted: dict[str, _Contribution | None]
    """The keys to reduce. Those of a step come with their shares, which saves a second exchange."""
    metric_paths: frozenset[str] = frozenset()
    """The Metrics that this rank has. A step may make one when its data first calls for it, so the ranks may differ."""


class _Schedule:
    """Holds the meetings at the right places in Lightning's loops."""

    def __init__(self, run: Run, meetings: "_Meetings") -> None:
        self._run, self._meetings, self._trainer = run, meetings, run.trainer
        self._steps = 0  # since a loader or an epoch last ended
        self._has_ended_epoch = False
        for loop in _compat.loops(run.trainer, _compat.LOGGING_LOOPS):
            results = _compat.results_of(loop)
            run.wrap(results, "update_metrics", functools.partial(self._log, results))
            run.wrap(results, "metrics", self._read)
            run.before(loop.batch_progress, "increment_processed", functools.partial(self._in_step, 0))
        connector = _compat.logger_connector(run.trainer)
        run.before(connector, "on_batch_end", self._end_step)
        run.before(connector, "on_epoch_end", self._end_epoch)
        self._watch_training()
        for loop in _compat.loops(run.trainer, _compat.EVALUATION_LOOPS):
            run.wrap(loop, "run", functools.partial(self._evaluate, loop))
            run.before(loop, "on_run_end", self._end_evaluation_steps)
            meetings.store_outputs[id(_compat.results_of(loop))] = getattr(loop, _compat.STORE_LOADER_OUTPUTS)
            run.wrap(loop, _compat.STORE_LOADER_OUTPUTS, lambda original: self._end_loader())

    def _watch_training(self) -> None:
        """Checkpoints and early stopping read the values after the other callbacks' hooks, and the module's."""

        def after_hook(original: Callable[[], None]) -> None:
            original()
            self._among_epoch_hooks()

        self._run.before(self._trainer.fit_loop, "on_advance_end", self._end_training_steps)
        hooks: dict[str, Callable[..., None]] = {"on_train_epoch_end": lambda *_: self._among_epoch_hooks()}
        if overrides(self._run.module, "on_train_batch_end"):  # the step then ends after the checkpoints' hooks
            hooks["on_train_batch_end"] = lambda *_: self._in_step(1)
        else:
            self._run.at_step_end.append(functools.partial(self._in_step, 1))
        self._run.add_callback(hooks)
        if overrides(self._run.module, "on_train_epoch_end"):
            self._run.wrap(self._run.module, "on_train_epoch_end", after_hook)

    def _log(self, results: Any, original: Callable[..., None], key: str, value: Any, weight: Any) -> None:
        entry = Entry(results[key])
        would_be_synced_now = isinstance(value, torch.Tensor) and entry.on_step and entry.is_synced
        if not would_be_synced_now:
            original(key, value, weight)
            return
        with entry.unsynced():
            original(key, value, weight)
        self._meetings.add_step_value(key, entry, counts=self._trainer.training or not _fillers.is_filler(self._run))

    def _read(self, original: Callable[[bool], Any], on_step: bool) -> Any:
        """Someone reads the epoch's values. The ranks meet for as long as that reduces more of this rank's."""
        waiting = math.inf
        while not on_step and 0 < len(unreduced := self._meetings.unreduced()) < waiting:
            waiting = len(unreduced)
            self._meetings.hold(_Moment(_Stage.READING))
        return original(on_step)

    def _in_step(self, moment: int) -> None:
        """The moments of a step are: 0 when it has returned, 1 after the callbacks' hooks, and 2 at its very end."""
        if self._meetings.step_values:
            phase = _Stage.TRAINING if self._trainer.training else _Stage.EVALUATING
            self._meetings.hold_for_step(_Moment(phase, self._dataloader_idx(), self._steps, moment))

    def _end_step(self) -> None:
        self._in_step(2)
        self._steps += 1

    def _dataloader_idx(self) -> int:
        return _compat.running_results(self._trainer).dataloader_idx or 0

    def _end_loader(self) -> None:
        self._in_step(2)  # a step that ran out of batches to draw has had no end
        self._steps = 0
        self._meetings.hold(_Moment(_Stage.EVALUATING, self._dataloader_idx()))
        _compat.end_steps(self._trainer)

    def _end_training_steps(self) -> None:
        self._in_step(2)
        self._among_epoch_hooks()

    def _end_evaluation_steps(self) -> None:
        _compat.running_results(self._trainer).dataloader_idx = None  # as Lightning is about to
        self._among_epoch_hooks()

    def _among_epoch_hooks(self) -> None:
        self._meetings.hold(_Moment(_Stage.EPOCH_HOOKS))

    def _end_epoch(self) -> None:
        self._steps, self._has_ended_epoch = 0, True
        self._meetings.hold(_Moment(_Stage.EPOCH_END))

    def _evaluate(self, loop: Any, original: Callable[[], Any]) -> Any:
        """Lightning skips the whole loop on a rank whose loaders have a length of 0. The others wait for that rank."""
        self._steps, self._has_ended_epoch = 0, False
        outputs = original()
        if not self._has_ended_epoch:
            self._end_epoch()
            _compat.results_of(loop).reset()
        return outputs


class _Meetings:
    """What the ranks tell each other in a meeting, and what each makes of it."""

    def __init__(self, run: Run, world: ranks.Ranks) -> None:
        self._run, self._world = run, world
        self.step_values: dict[Any, dict[str, _StepValue]] = {}
        """By process group and key, those that have yet to be synced."""
        self.store_outputs: dict[int, Callable[[], None]] = {}
        """By the id of an evaluation loop's results, its own method that takes the values of a finished loader."""

    @property
    def _results(self) -> Any:
        return _compat.running_results(self._run.trainer)

    def unreduced(self) -> dict[str, _Contribution | None]:
        entries = _logs_compat.entries_of_this_loader(self._results)
        return {key: None for key, entry in entries.items() if entry.needs_epoch_value and entry.is_synced}

    def add_step_value(self, key: str, entry: Entry, counts: bool) -> None:
        self.step_values.setdefault(entry.group, {})[key] = _StepValue(entry, entry.step_value(), float(counts))

    def hold_for_step(self, place: _Moment) -> None:
        by_group, self.step_values = self.step_values, {}
        for group, values in by_group.items():
            if group is None and self._reduce_if_alike(place, values):
                continue
            shares: dict[str, _Contribution | None] = {key: _tensor_share(*value) for key, value in values.items()}
            if group is None:
                self._meet(_Request(place, shares))
            else:  # the ranks outside it may never come
                members = self._world._replace(group=group, world_size=dist.get_world_size(group))
                self._reduce_step(members.exchange(shares))

    def _reduce_if_alike(self, place: _Moment, values: dict[str, _StepValue]) -> bool:
        """The usual step, in which all ranks log the same names, takes one small collective and no pickling."""
        keys = sorted(values)
        if len(keys) > _MOST_NAMES:
            self._compare_cards([])
            return False
        outline = repr([*place, *((key, values[key].entry.reduction) for key in keys)])
        fingerprint = 1 + int.from_bytes(hashlib.blake2b(outline.encode(), digest_size=6).digest())
        numbers = [number for key in keys for number in (values[key].value.item(), values[key].weight)]
        cards = self._compare_cards([fingerprint, *numbers])
        if any(card[0] != fingerprint for card in cards):
            return False
        for number, key in enumerate(keys):
            entry, value, _ = values[key]
            counted = [card[1 + 2 * number] for card in cards if card[2 + 2 * number]]
            reduced = _reduce(entry.reduction, counted, len(counted)) if counted else None
            entry.set_step_value(
                None if reduced is None else torch.tensor(reduced, dtype=value.dtype, device=value.device)
            )
        return True

    def _compare_cards(self, numbers: list[float]) -> list[list[float]]:
        """Every rank's numbers. Each meeting opens with this, since no rank knows what the others have come for."""
        card = torch.tensor(numbers + [0.0] * (_CARD - len(numbers)), dtype=torch.float64, device=self._world.device)
        cards = card.new_empty(self._world.world_size, _CARD)
        dist.all_gather(list(cards), card)
        return cards.tolist()

    def hold(self, place: _Moment) -> None:
        # In the sanity check, Lightning computes nothing when a loader ends.
        is_skipped = place.phase is _Stage.EVALUATING and self._run.trainer.sanity_checking
        metrics = _metrics.find_metrics(self._run) if self._run.has_fillers else {}
        self._compare_cards([])
        requests = self._meet(_Request(place, {} if is_skipped else self.unreduced(), frozenset(metrics)))
        if all(request.place == place for request in requests):
            on_every_rank = frozenset.intersection(*(request.metric_paths for request in requests))
            _metrics.allow_uneven_states(metrics[path] for path in on_every_rank)

    def _meet(self, mine: _Request) -> list[_Request]:
        """Serve the ranks that are behind this one, until its own place is due. Returns that meeting's requests."""
        while True:
            requests: list[_Request] = self._world.exchange(mine)
            due = min(request.place for request in requests)
            wanted = [request.wanted for request in requests if request.place == due]
            if not due.is_in_a_step:
                self._reduce_epoch(_keys_to_reduce(due, wanted))
                if due.phase is _Stage.EVALUATING:
                    self._store_outputs(due.dataloader_idx)
            elif due == mine.place:
                self._reduce_step(wanted)
            if due == mine.place:
                return requests
            self._compare_cards([])

    def _store_outputs(self, dataloader_idx: int) -> None:
        """A rank that had no batch of that loader does this too, so that all ranks return the same results."""
        results, combined = self._results, _compat.loaders_of(self._run.trainer)
        is_one_of_several = _compat.mode_of(combined) == "sequential" and len(combined.flattened) > 1
        with _compat.looking_at_loader(self._run.trainer, dataloader_idx if is_one_of_several else None):
            self.store_outputs[id(results)]()

    def _reduce_step(self, by_rank: Sequence[dict[str, Any]]) -> None:
        for key in _in_any(by_rank):
            entry, shares = self._entry_for(key, by_rank)
            if entry is not None:
                counted = [share for share in shares if share.weight]
                entry.set_step_value(self._reduced(counted) if counted else None)

    def _reduce_epoch(self, keys: list[str]) -> None:
        if not keys:
            return
        entries = {key: Entry(self._results[key]) for key in keys if key in self._results}
        entries = {key: entry for key, entry in entries.items() if entry.is_in_use and entry.is_synced}
        has_metrics = any(entry.metric is not None for entry in entries.values())
        paths = {id(metric): path for path, metric in _metrics.find_metrics(self._run).items()} if has_metrics else {}
        by_rank = self._world.exchange({key: _epoch_share(entry, paths) for key, entry in entries.items()})
        for key in keys:
            entry, shares = self._entry_for(key, by_rank)
            if entry is not None:
                entry.set_epoch_value(self._reduced(shares) if entry.metric is None else self._computed(entry, shares))

    def _entry_for(self, key: str, by_rank: Sequence[dict[str, Any]]) -> tuple[Entry | None, list[_Contribution]]:
        """This rank's entry, which is made if need be, and the shares from its process group.

        There is no entry if the value is not for this rank, or if only those who log it know its process group.
        """
        everyones: list[_Contribution] = [shares[key] for shares in by_rank if key in shares]
        shares = [share for share in everyones if share.members is None or self._world.rank in share.members]
        if not shares:
            return None, []
        self._check_agreement(shares)
        first = shares[0]
        if key in self._results and (entry := Entry(self._results[key])).is_in_use:
            return (entry if entry.is_synced else None), shares
        if first.reduction == "metric":
            value = self._same_metric(first)
        elif first.members is None:
            value = torch.zeros((), device=self._world.device)
        else:
            return None, []
        reduce = self._run.trainer.strategy.reduce
        return _logs_compat.add_empty_entry(self._results, key, first.recipe, value, reduce), shares

    def _same_metric(self, theirs: _Contribution) -> Any:
        """This rank's copy of a Metric that only other ranks have logged. They cannot compute it alone."""
        metric = _metrics.find_metrics(self._run).get(theirs.metric_path or "")
        if metric is None:
            raise BatchMoveError(
                f"cannot sync {theirs.recipe['name']!r}: another rank logs a Metric under that name, and rank "
                f"{self._world.rank} has no such Metric. Make every Metric on every rank, in the module's __init__."
            )
        return metric

    @staticmethod
    def _check_agreement(shares: list[_Contribution]) -> None:
        if len(reductions := sorted({share.reduction for share in shares})) > 1:
            raise BatchMoveError(
                f"cannot sync {shares[0].recipe['name']!r}: some ranks log it as a {reductions[0]}, and others as a "
                f"{reductions[1]}. Log it in the same way on every rank, or give each way its own name."
            )

    def _reduced(self, shares: list[_Contribution]) -> torch.Tensor:
        value = _reduce(shares[0].reduction, [share.total for share in shares], sum(share.weight for share in shares))
        dtype = functools.reduce(torch.promote_types, (share.dtype for share in shares))
        return torch.tensor(value, dtype=dtype, device=self._world.device)

    def _computed(self, entry: Entry, shares: list[_Contribution]) -> Any:
        """A Metric syncs by itself, so either every rank or none must answer from its cache."""
        group_size = len(shares[0].members or range(self._world.world_size))
        if sum(share.is_cached for share in shares) < group_size:
            _logs_compat.drop_cached_value(entry.metric)
        with _metrics.allowing_uneven_states(entry.metric):
            return entry.metric.compute()


def _reduce(reduction: str, totals: list[float], weight: float) -> float:
    if any(map(math.isnan, totals)):  # `max` and `min` would lose it
        return math.nan
    if reduction == "mean":
        return sum(totals) / weight if weight else math.nan
    reduce: Any = {"sum": sum, "max": max, "min": min}[reduction]
    return float(reduce(totals))


def _tensor_share(entry: Entry, total: torch.Tensor, weight: float) -> _Contribution:
    return _Contribution(entry.recipe(), entry.reduction, _members(entry), total.item(), weight, total.dtype)


def _epoch_share(entry: Entry, metric_paths: dict[int, str]) -> _Contribution:
    if entry.metric is None:
        return _tensor_share(entry, *entry.totals())
    path, is_cached = metric_paths.get(id(entry.metric)), _logs_compat.has_cached_value(entry.metric)
    return _Contribution(entry.recipe(), entry.reduction, _members(entry), metric_path=path, is_cached=is_cached)


def _members(entry: Entry) -> tuple[int, ...] | None:
    return None if entry.group is None else tuple(dist.get_process_group_ranks(entry.group))


def _in_any(by_rank: Sequence[dict[str, Any]]) -> list[str]:
    """The keys, in an order that is the same on every rank."""
    return list(dict.fromkeys(key for keys in by_rank for key in keys))


def _keys_to_reduce(place: _Moment, wanted: list[dict[str, Any]]) -> list[str]:
    """Ranks may read at different moments. A name that only one of them has yet must wait for the others' shares."""
    keys = _in_any(wanted)
    common = [key for key in keys if all(key in theirs for theirs in wanted)]
    return common if place.phase is _Stage.READING and common else keys
