"""`Fields`: a handler for the attributes that the user names.

A batch class may point at much that is no part of the batch, such as its corpus. `Fields("audio", "lengths")` says
which attributes are, and spares the user writing a `Handler`.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from batchmove._core import object_state
from batchmove._core.errors import Refusal, UsageError
from batchmove._core.handler import Handler, Traits
from batchmove._core.paths import type_name
from batchmove._core.patterns import PatternLike, Rule, compile_rule, parse_dims, parse_keep
from batchmove._core.ragged import Ragged
from batchmove._handlers.properties import rebuild_through_properties
from batchmove._handlers.user import UserHandler
from batchmove._pickles import public


@public
class Fields(Handler[Any]):
    """A handler that walks the named attributes, and carries the others over by reference.

    Args:
        *names: The attributes that hold the batch's data.
        keep: Patterns for parts that stay where they are, as in `Mover`. They start at the object.
        dims: `{pattern: axis, None or Ragged}`, as in `Mover`. The patterns start at the object.

    Raises:
        BatchMoveError: If there is no name, or if a pattern starts at an attribute that is not named.
    """

    def __init__(
        self, *names: str, keep: Iterable[PatternLike] = (), dims: Mapping[Any, int | Ragged | None] | None = None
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
        if object_state.definer(type(obj), "__del__"):
            raise Refusal(
                f"{type_name(obj)} has __del__, so a copy of it would release what the original still uses. "
                "Register a function or a Handler for it, in place of Fields."
            )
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


class FieldsHandler(UserHandler):
    """Adapts a `Fields`, whose rules the traversals apply."""

    def __init__(self, fields: Fields, cls: type) -> None:
        super().__init__(fields)
        self._own_dims = compile_rule(fields._dims)
        runs_users_code = type(fields) is not Fields or any(
            isinstance(getattr(cls, name, None), property) for name in fields._names
        )
        self.traits = Traits(keep=compile_rule(fields._keep), rebuild_reads_values=runs_users_code)

    def own_dims(self, obj: Any) -> Rule | None:
        return self._own_dims
