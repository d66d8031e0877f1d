"""The public handler protocol."""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from batchmove._core import object_state
from batchmove._core.errors import Refusal, UsageError
from batchmove._core.paths import type_name
from batchmove._core.patterns import PatternLike, parse_dims, parse_keep
from batchmove._pickles import public

T = TypeVar("T")


@public
class Handler(Generic[T]):
    """Says how one type comes apart and goes back together.

    Define `flatten` and `rebuild`. A type whose samples are not the rows of its tensors also defines
    `size`, `take` and `concat`: all three, or none.
    """

    def flatten(self, obj: T) -> Mapping[Hashable, Any]:
        """One level of children, by key."""
        raise NotImplementedError

    def rebuild(self, obj: T, children: Mapping[Hashable, Any]) -> T:
        """A new object like `obj` that holds `children`. It must leave `obj` as it is."""
        raise NotImplementedError

    def size(self, obj: T) -> int:
        """The number of samples."""
        raise NotImplementedError

    def take(self, obj: T, start: int, stop: int) -> T:
        """The samples from `start` up to `stop`."""
        raise NotImplementedError

    def concat(self, shards: Sequence[T]) -> T:
        """The samples of all the shards, in order."""
        raise NotImplementedError


@public
class Fields(Handler[Any]):
    """Walks the named attributes and carries the others over by reference.

    `keep` and `dims` are the options of `Mover`, with patterns that start at the object.
    """

    def __init__(
        self, *names: str, keep: Iterable[PatternLike] = (), dims: Mapping[Any, int | None] | None = None
    ) -> None:
        if not names or not all(isinstance(name, str) for name in names):
            raise UsageError(f'Fields takes attribute names, as in Fields("audio", "lengths"), not {names!r}.')
        self._names = tuple(dict.fromkeys(names))
        self._keep, self._dims = parse_keep(keep), parse_dims(dims)
        for pattern in self._keep + self._dims:
            if pattern.steps and pattern.steps[0] not in (*names, "*", "**"):
                raise UsageError(
                    f"the {pattern.option} pattern starts at {pattern.steps[0]!r}, which is not one of the "
                    f"fields {names!r}. Add it to them, or correct the pattern."
                )

    def flatten(self, obj: Any) -> Mapping[Hashable, Any]:
        children: dict[Hashable, Any] = {}
        for name in self._names:
            try:
                children[name] = getattr(obj, name)
            except AttributeError as error:
                if name not in object_state.slots(type(obj)):
                    raise Refusal(
                        f"its Fields handler names {name!r}, but this {type_name(obj)} has only "
                        f"{list(object_state.attributes(obj))}. Correct the name, or set the attribute to None."
                    ) from error
        return children

    def rebuild(self, obj: Any, children: Mapping[Hashable, Any]) -> Any:
        stored, items = object_state.attributes(obj), object_state.contents(obj)
        behind = {}
        for name, child in children.items():
            if name in stored:
                if isinstance(items, dict) and name in items and items[name] is stored[str(name)]:
                    items[name] = child  # an item that mirrors the attribute
                stored[str(name)] = child
            elif isinstance(items, dict) and name in items:
                items[name] = child
            elif isinstance(obj, tuple) and name in getattr(obj, "_fields", ()):
                items[obj._fields.index(name)] = child  # type: ignore[attr-defined]
            else:
                behind[str(name)] = child
        new, stuck = rebuild_through_properties(obj, items, stored, behind)
        if stuck:
            raise Refusal(
                f"{stuck[0]!r} is a read-only property of {type_name(obj)}. "
                "In Fields, name the attribute that stores it."
            )
        return new

    def __repr__(self) -> str:
        return f"Fields({', '.join(map(repr, self._names))})"


def _swapped(value: Any, swaps: Mapping[int, Any], depth: int) -> Any:
    """What a property reads is usually stored in an attribute, or a little way down in one."""
    if id(value) in swaps:
        return swaps[id(value)]
    cls = type(value)
    if not depth or callable(value) or object_state.definer(cls, "__del__"):
        return value
    items, values = object_state.contents(value), object_state.attributes(value)
    keyed: dict[Any, Any] = dict(enumerate(items)) if isinstance(items, list) else items or {}
    new_items, new_values = ({k: _swapped(v, swaps, depth - 1) for k, v in part.items()} for part in (keyed, values))
    if all(new[key] is old[key] for new, old in ((new_items, keyed), (new_values, values)) for key in old):
        return value
    if items is None:
        return object_state.clone(value, **new_values)
    return object_state.make(
        cls, object_state.settings(value), new_items if keyed is items else list(new_items.values()), new_values
    )


def rebuild_through_properties(
    obj: Any, items: Any, stored: dict[str, Any], properties: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    """A copy of `obj` in which each property gives its new value, and the names for which that failed."""
    changed = {name: (getattr(obj, name), child) for name, child in properties.items()}
    swaps = {id(old): child for old, child in changed.values() if old is not child}
    if swaps:
        ours = set(map(id, object_state.attributes(obj).values()))
        stored = {name: _swapped(value, swaps, 4) for name, value in stored.items()}
        # A setter may write into an attribute that held no old value, and must not reach the original's.
        stored |= {
            name: copy.copy(value) for name, value in stored.items() if type(value) is dict and id(value) in ours
        }
    if items is None:
        new = object_state.assign(object_state.shell(obj), stored)
    else:
        new = object_state.make(type(obj), object_state.settings(obj), items, stored)
    stuck = []
    for name, (old, child) in changed.items():
        if old is not child and getattr(new, name) is not child:
            try:
                object.__setattr__(new, name, child)
            except AttributeError:
                stuck.append(name)
    return new, stuck
