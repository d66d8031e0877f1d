"""Cut and join PyG's `TemporalData`, whose samples are events.

`src`, `dst` and `t` have one row for each event. But the loader also adds `neg_dst`, which may have several, and
`n_id`, which lists the nodes that the events touch and so must be worked out again for each shard.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from batchmove._core.errors import Refusal
from batchmove._core.object_state import all_equal
from batchmove._core.paths import as_pattern
from batchmove._core.patterns import Rule
from batchmove._handlers.tensors import TENSOR_ROWS
from batchmove._integrations.pyg.stores import items_of

_NODES = ("src", "dst", "neg_dst")


def count(events: Any) -> int:
    """The number of events."""
    items = items_of(events.stores[0])
    return len(items["src"] if "src" in items else next(iter(items.values()), ()))


def take(events: Any, start: int, stop: int, rule: Rule | None) -> Any:
    """The events from `start` to `stop`."""
    shares = _rows_per_event(events, rule)
    items = items_of(events.stores[0])
    return _with(events, {name: items[name][start * rows : stop * rows] for name, rows in shares.items()})


def concat(shards: Sequence[Any], rule: Rule | None) -> Any:
    """Undo `take`."""
    names = [_rows_per_event(shard, rule).keys() for shard in shards]
    columns = {
        name: [items_of(shard.stores[0]).get(name) for shard in shards] for name in items_of(shards[0].stores[0])
    }
    others = [name for name in columns if name not in (*names[0], "n_id") and not _is_shared(name, rule)]
    if any(own != names[0] for own in names) or not all(all_equal(columns[name]) for name in others):
        raise Refusal("the shards differ in an attribute that is not per event. Give each the same ones.")
    return _with(shards[0], {name: _joined(columns[name]) for name in names[0]})


def _joined(values: list[Any]) -> Any:
    return [item for value in values for item in value] if isinstance(values[0], list) else TENSOR_ROWS.concat(values)


def _is_shared(name: str, rule: Rule | None) -> bool:
    below = rule and rule.step(name)
    return below is not None and below.axis is None


def _rows_per_event(events: Any, rule: Rule | None) -> dict[str, int]:
    """For each attribute that is cut. The loader may draw several negative destinations for each event."""
    size, shares = count(events), {}
    for name, value in items_of(events.stores[0]).items():
        has_rows = isinstance(value, list) or getattr(value, "ndim", 0) > 0
        if not has_rows or name == "n_id" or _is_shared(name, rule):
            continue
        if len(value) == size or (name == "neg_dst" and len(value) % size == 0):
            shares[name] = len(value) // max(1, size)
        elif not isinstance(value, list):
            raise Refusal(
                f"its {name!r} has {len(value)} rows for {size} events. Make each shard with the loader itself; "
                f"or, if all events share it, set {as_pattern(('**', name))} to None in dims."
            )
    return shares


def _with(events: Any, changes: dict[str, Any]) -> Any:
    new = copy.copy(events)
    items = items_of(new.stores[0])
    items.update(changes)
    if "n_id" in items:  # the loader lists the nodes that the events touch
        items["n_id"] = torch.cat([items[name] for name in _NODES if name in items]).unique()
    return new
