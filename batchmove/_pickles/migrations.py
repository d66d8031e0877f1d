"""Bring what earlier releases stored up to today's form.

Users keep loader states and pickled loaders for longer than they keep a release. Each function here takes one old
form and gives the next, so that the loaders themselves read only the newest.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from batchmove._pickles import lasting

_LOADER_CACHES = ("_prepared", "_digests", "_current", "_compared", "_reported")


@lasting("OldPosition")
class OldPosition:
    """Holds the attributes of a `Position`, a `Cursor` or a loader's sampler."""

    def announce(self, label: int) -> None:
        """A pickled sampler names this method. It had no loader to act on."""


@lasting("OldIteration")
class OldIteration:
    """What `iter(loader)` returned. It could be pickled only before its first batch."""

    _loader: Iterable[Any]

    @functools.cached_property
    def _begun(self) -> Iterator[Any]:
        return iter(self._loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._begun)


def loader(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a loader's pickled state, in which an `OldPosition` has become plain data."""
    state = {name: value for name, value in state.items() if name not in _LOADER_CACHES}
    if "_generator_seeds" in state:
        state["_progress"] = state["_progress"] | {"generator seeds": state.pop("_generator_seeds")}
    if "_progress" in state:
        return state
    position = vars(state.pop("_position"))
    cursor = vars(position["cursor"])
    step = cursor["step"] - (position["reads_ahead"] and cursor["drawn"] > 0 and not cursor["exhausted"])
    if cursor["used"]:
        reads_next = "next epoch"
    elif not cursor["resumed"]:
        reads_next = "this epoch"
    elif position["_asked"] == position["_label"]:
        reads_next = "the rest"
    else:
        reads_next = "the rest, or the next epoch if there is none"
    state["_progress"] = {name: cursor[name] for name in ("epoch", "world_size", "earlier")} | {
        "step": step,
        "finished": bool(cursor["exhausted"] or step == cursor["steps"]),
        "label": position["_label"],
        "lag": position["_lag"],
        "next": reads_next,
    }
    return state


def iterable_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """An `IterableLoader`'s state in version 2. In version 1, it held notes on one rank's source at most."""
    if state["version"] != 1:
        return state
    position, source = state["position"], state.get("source")
    world_size = position["world_size"]
    is_one_source = world_size == 1 or (source is not None and source["rank"] is None)

    def told(own: Mapping[str, Any]) -> dict[str, Any]:
        places: list[Any] = [[own["read"], [], None, own["state"]]] if "state" in own else []
        notes = {"epoch": position["epoch"], "stretch": 0, "passes_before": 0, "length": None, "total": None}
        notes |= {
            "first_batch": own.get("first batch", []),
            "first_state": None,
            "batches_to_check": 1,
            "places": places,
        }
        notes |= {"seeds_dataloaders_only": not state["shard"], "is_seeded_alike": False}
        seeds = {"generator seeds": own.get("generator seeds", []), "global seeds": []}
        return seeds | {"pass": None if position["finished"] else notes}

    owner = None if source is None else source["rank"] or 0
    ranks = [told(source or {}) if rank == owner else told({}) for rank in range(1 if is_one_source else world_size)]
    dealt = True if is_one_source and world_size > 1 else None
    return {**state, "sampler": None, "source": {"dealt": dealt, "world size": world_size, "used": 0, "ranks": ranks}}
