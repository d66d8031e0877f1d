"""The private names inside a logged value and inside a torchmetrics Metric, behind plain ones.

Each of Lightning's loops has a result collection, which holds one entry for each name that `self.log` was given.
`_compat.LOGGED_VALUES` lists the collection's own names. Those of an entry cannot be checked before one is logged.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchmove.lightning._run import Replacement

_ARGUMENTS = (
    *("name", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx"),
    *("enable_graph", "add_dataloader_idx", "metric_attribute"),
)


class Entry:
    """What has been logged under one name: a running total of tensors, or a Metric."""

    def __init__(self, entry: Any) -> None:
        self._entry, self._meta = entry, entry.meta
        self.on_step: bool = self._meta.on_step
        self.on_epoch: bool = self._meta.on_epoch

    @property
    def metric(self) -> Any:
        """The Metric, or `None` if tensors are logged."""
        return None if self._entry.is_tensor else self._entry.value

    @property
    def reduction(self) -> str:
        """One of "mean", "sum", "max" and "min"; or "metric", since a Metric reduces by itself."""
        return str(self._meta.reduce_fx.__name__) if self._entry.is_tensor else "metric"

    @property
    def is_synced(self) -> bool:
        if self.metric is not None:
            return bool(self.metric.sync_on_compute)
        return bool(self._meta.sync.should and not self._meta.sync.rank_zero_only)

    @property
    def group(self) -> Any:
        """The process group that it is synced in, or `None` for the default one."""
        group = self._meta.sync.group if self.metric is None else self.metric.process_group
        return None if group is torch.distributed.group.WORLD else group

    @property
    def is_in_use(self) -> bool:
        """Whether the name has been logged in this epoch. An entry outlives its epoch."""
        return not self._entry.has_reset

    @property
    def is_empty(self) -> bool:
        return not self._entry.update_called

    @property
    def needs_epoch_value(self) -> bool:
        return self.on_epoch and self._entry._computed is None

    def recipe(self) -> dict[str, Any]:
        """Plain data from which `add_empty_entry` makes the same entry on another rank."""
        arguments = {name: getattr(self._meta, name) for name in _ARGUMENTS}
        return arguments | {
            "fx": self._meta.fx.partition(".")[0],
            "sync_dist": self._meta.sync.should,
            "rank_zero_only": self._meta.sync.rank_zero_only,
            "dataloader_idx": self._meta.dataloader_idx,
        }

    def totals(self) -> tuple[torch.Tensor, float]:
        """The tensors reduced so far, and their weight. For a mean, the first is their weighted sum."""
        return self._entry.value, float(getattr(self._entry, "cumulated_batch_size", 1))

    def clear_totals(self) -> None:
        self._entry.reset()
        self._entry.has_reset = False

    def step_value(self) -> torch.Tensor:
        return self._entry._forward_cache  # type: ignore[no-any-return]

    def set_step_value(self, value: torch.Tensor | None) -> None:
        self._entry._forward_cache = value

    def set_epoch_value(self, value: torch.Tensor) -> None:
        """Lightning then neither computes nor syncs it."""
        self._entry._computed = value

    @contextlib.contextmanager
    def unsynced(self) -> Iterator[None]:
        """A tensor that is logged inside is not sent to the other ranks."""
        self._meta.sync.should = False
        try:
            yield
        finally:
            self._meta.sync.should = True

    @contextlib.contextmanager
    def keeping_totals(self) -> Iterator[None]:
        """A tensor that is logged inside does not count for the epoch."""
        before = self._entry.metric_state
        yield
        for name, total in before.items():
            # Where Lightning does the syncing, every rank's totals must have the same dtype.
            setattr(self._entry, name, total.to(getattr(self._entry, name)))


def entries_of_this_loader(results: Any) -> dict[str, Entry]:
    """By key, those that Lightning would report now."""
    return {key: Entry(entry) for key, entry in results.valid_items()}


def add_empty_entry(results: Any, key: str, recipe: dict[str, Any], value: Any, reduce: Callable[..., Any]) -> Entry:
    """Put a name into use without logging anything. `value` is its Metric, or any tensor on the right device."""
    if key not in results:
        arguments, loader_in_use = dict(recipe), results.dataloader_idx
        results.dataloader_idx = arguments.pop("dataloader_idx")
        muted = Replacement(results, "update_metrics", lambda *_: None)
        try:
            results.log(value=value, batch_size=1, sync_dist_fn=reduce, **arguments)
        finally:
            muted.undo()
            results.dataloader_idx = loader_in_use
    if not results[key].is_tensor:
        results[key].value = value
    results[key].has_reset = False
    return Entry(results[key])


GATHER_STATES = "_sync_dist"
"""The method that replaces a Metric's states by those of all ranks, after they have been put aside."""
LAST_BATCH_VALUE = "_forward_cache"
"""Where a Metric keeps what its last call returned, which is what Lightning logs for a step."""


def reductions_of(metric: Any) -> dict[str, Callable[[Any], Any] | None]:
    """For each state, the function that joins the ranks' values."""
    return metric._reductions  # type: ignore[no-any-return]


def is_untouched(metric: Any) -> bool:
    """Whether it has had no update, and was given no states in another way."""
    if metric.update_called:
        return False
    return all(
        torch.equal(state.cpu(), metric._defaults[name].cpu()) if isinstance(state, torch.Tensor) else not state
        for name, state in metric.metric_state.items()
    )


def has_cached_value(metric: Any) -> bool:
    """Then `compute` returns at once, and does not meet the other ranks."""
    return metric._computed is not None


def drop_cached_value(metric: Any) -> None:
    metric._computed = None
