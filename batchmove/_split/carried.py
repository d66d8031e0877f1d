"""The state that a user's `Fields` or `Handler` does not name, and that joining takes from the first shard."""

from collections.abc import Iterator
from typing import Any

from batchmove._core import object_state
from batchmove._core.equality import all_equal
from batchmove._core.paths import Path, show, type_name
from batchmove._core.routes import SHARED, Routes
from batchmove._split.tree import Container


def lost_state(parts: list[Container], joined: Any, routes: Routes) -> Iterator[tuple[Path, str]]:
    """A warning for each attribute that `joined` has of the first shard, though another shard's differs."""
    first, result = parts[0], _state(joined)
    states = [_state(part.obj) for part in parts]
    for name in dict.fromkeys(name for state in states for name in state if name not in first.children):
        values = [state.get(name) for state in states]
        if result.get(name) is not values[0] or routes.opening[type(values[0])] is SHARED:
            continue
        if not all_equal(values) and not _backs_a_child(parts, values):
            path = (*first.path, name)
            message = (
                f"the shards differ in {show(path)}, and only the first one's is kept, since the handler of "
                f"{type_name(joined)} does not name it. Name it there too."
            )
            yield path, message


def _state(obj: Any) -> dict[Any, Any]:
    items = object_state.contents(obj)
    return (items if isinstance(items, dict) else {}) | object_state.attributes(obj)


def _backs_a_child(parts: list[Container], values: list[Any]) -> bool:
    """Whether the handler names it after all, as `rate` does the `_rate` behind that property."""
    return any(
        all(part.children[key] is value for part, value in zip(parts, values, strict=True)) for key in parts[0].children
    )
