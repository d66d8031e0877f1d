"""The part of an `IterableLoader`'s state that is about its source: `{"dealt", "world size", "used", "ranks"}`.

`ranks` has one entry if all ranks read one source. If each has its own, it has one for each: trainers save only rank
0's state, so the ranks tell each other their entries every few steps.
"""

import collections
import copy
import math
from collections.abc import Mapping
from typing import Any

from batchmove._core.errors import require_int
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._loaders.stream.notes import PassNotes
from batchmove._loaders.stream.seeds import SourceSeeds

_KEPT = 32


class SourceLog:
    def __init__(self, seeds: SourceSeeds) -> None:
        self.seeds = seeds
        self.latest: tuple[PassNotes, Cursor] | None = None
        """The last pass that was no peek."""
        self.loaded: dict[str, Any] | None = None
        """From a state, until the next iteration. A spawned process learns its rank only then."""
        self.were_own_sources = False
        """Whether each of several ranks had a source of its own, in the state that was loaded."""
        self._told: collections.deque[tuple[tuple[int, int], list[Any]]] = collections.deque(maxlen=_KEPT)
        """All ranks' entries, each with its epoch and step."""

    def exchange(self, notes: PassNotes, used: int, ranks: Ranks, is_peek: bool) -> None:
        entries = ranks.exchange(self._entry(notes, used))
        if not is_peek:
            self._told.append(((notes.epoch, used), entries))

    def _entry(self, notes: PassNotes | None, used: int) -> dict[str, Any]:
        seeds = {"generator seeds": list(self.seeds.of_generators), "global seeds": list(self.seeds.of_globals)}
        return seeds | {"pass": None if notes is None else notes.saved(used)}

    def saved(self, notes: PassNotes | None, used: int, ranks: Ranks, is_dealt: bool | None) -> dict[str, Any]:
        """`is_dealt` is `None` where that is not known yet, or where there is one rank."""
        if self.loaded is not None:
            return copy.deepcopy(self.loaded)
        entries: list[Any] = [self._entry(notes, used)]
        if ranks.world_size > 1 and not is_dealt:
            place = (math.inf, 0) if notes is None else (notes.epoch, used)
            so_far = [told for when, told in self._told if when <= place and len(told) == ranks.world_size]
            others = copy.deepcopy(so_far[-1]) if so_far else [None] * ranks.world_size
            entries = [*others[: ranks.rank], *entries, *others[ranks.rank + 1 :]]
        return {"dealt": is_dealt, "world size": ranks.world_size, "used": used, "ranks": entries}

    def load(self, saved: Mapping[str, Any]) -> None:
        """It raises, and changes nothing, if that is damaged."""
        counts = {name: require_int(name, saved[name], 0) for name in ("world size", "used")}
        if len(saved["ranks"]) not in (1, counts["world size"]):
            raise ValueError(f"it has {len(saved['ranks'])} sources for {counts['world size']} ranks")
        for entry in saved["ranks"]:
            if entry is not None:
                _read_entry(entry)
        self.loaded = counts | {"dealt": saved["dealt"], "ranks": copy.deepcopy(list(saved["ranks"]))}
        self.were_own_sources = len(saved["ranks"]) > 1

    def take_up(self, ranks: Ranks) -> None:
        """Take this rank's entry of the loaded state, if it has one."""
        saved, self.loaded, self.latest = self.loaded, None, None
        assert saved is not None
        is_same_world = saved["world size"] == ranks.world_size
        self._told.clear()
        self._told.append(((-1, 0), saved["ranks"]))
        if self.were_own_sources and not is_same_world:
            return
        if (entry := saved["ranks"][ranks.rank if self.were_own_sources else 0]) is None:
            return
        seeds, notes = _read_entry(entry)
        self.seeds.of_generators = seeds.of_generators or self.seeds.of_generators
        self.seeds.of_globals = seeds.of_globals
        if notes is not None:
            self.latest = notes, Cursor(notes.epoch, saved["used"])

    def inherit(self, saved: Mapping[str, Any], ranks: Ranks) -> None:
        """Seed the source as that of the loader which this one replaces."""
        if len(saved["ranks"]) == ranks.world_size and (entry := saved["ranks"][ranks.rank]) is not None:
            self.seeds.of_globals = _read_entry(entry)[0].of_globals

    def forget_passes(self) -> None:
        self.latest, self.were_own_sources = None, False
        if self.loaded is not None:
            self.loaded["ranks"] = [None]


def _read_entry(entry: Mapping[str, Any]) -> tuple[SourceSeeds, PassNotes | None]:
    lists = ([require_int(name, seed, 0) for seed in entry[name]] for name in ("generator seeds", "global seeds"))
    seeds = SourceSeeds(*lists)
    if len(seeds.of_globals) not in (0, 3):
        raise ValueError(f"it has {len(seeds.of_globals)} seeds for the three global generators")
    return seeds, None if entry["pass"] is None else PassNotes.loaded(entry["pass"])
