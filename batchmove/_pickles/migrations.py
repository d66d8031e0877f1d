"""Bring the state that release 0.1 pickled for an object up to today's form."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, Self

from batchmove._pickles import lasting

_LOADER_CACHES = ("_prepared", "_digests", "_current", "_compared")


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
