"""Users' handlers, functions and `.to` methods, adapted to what the traversals call.

A mistake in such code, like a `rebuild` that returns nothing, would show up far from its cause. So what it returns is
checked here, where the message can name it.

`Fields` is the one handler that we write for users. A batch class may point at much that is no part of the batch, such
as its corpus, and `Fields("audio", "lengths")` says which attributes are.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal, UsageError, brief
from batchmove._core.handler import FIRST_AXIS, Along, Children, ExtendedHandler, Handler, Samples, Traits, defines
from batchmove._core.paths import type_name
from batchmove._core.patterns import PatternLike, Rule, compile_rule, parse_dims, parse_keep
from batchmove._core.ragged import Ragged
from batchmove._handlers.plain_objects import rebuild_through_properties
from batchmove._pickles import public

Call = Callable[[Any, torch.device, bool], Any]


class UserHandler(ExtendedHandler):
    """Adapts a user's `Handler`, and checks what it returns."""

    traits = Traits(rebuild_reads_values=True)

    def __init__(self, handler: Handler[Any]) -> None:
        self.handler = handler
        self.name = f"{type_name(handler)} handler"
        self._samples = Samples.OWN if defines(handler, "size") else Samples.IN_CHILDREN

    def flatten(self, obj: Any) -> Children:
        children = self.handler.flatten(obj)
        if not isinstance(children, Mapping):
            raise Refusal(f"flatten of its {self.name} must return a dict, not a {type_name(children)}.")
        return children

    def rebuild(self, obj: Any, children: Children) -> Any:
        new = self.handler.rebuild(obj, children)
        if new is None or new is obj:
            raise Refusal(f"rebuild of its {self.name} must return a new object, and leave the old one alone.")
        return new

    def samples(self, obj: Any, along: Along) -> Samples:
        return self._samples

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        return int(self.handler.size(obj))

    def take(self, obj: Any, start: int, stop: int, along: Along = FIRST_AXIS) -> Any:
        return self.handler.take(obj, start, stop)

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        return self.handler.concat(shards)


def call_function(function: Callable[[Any, Any], Any]) -> Call:
    """Call a registered function, which is not told whether the copy may be asynchronous."""

    def call(obj: Any, device: torch.device, non_blocking: bool) -> Any:
        moved = function(obj, device)
        if moved is None:
            raise Refusal(f"the function registered for {type_name(obj)} returned None. Return the moved object.")
        return moved

    return call


def owner_of_to(cls: type) -> type | None:
    """The class that gives `cls` a method `to`. A field that happens to have the name does not count."""
    owner = object_state.definer(cls, "to")
    return owner if callable(getattr(owner, "to", None)) else None


def call_own_to(cls: Any) -> Call:
    """Call `.to` in the way that its signature accepts."""
    try:
        parameters = object_state.parameters_of(cls.to)
    except (TypeError, ValueError):
        parameters = {}
    by_name = "device" in parameters and parameters["device"].kind is not inspect.Parameter.POSITIONAL_ONLY
    takes_flag = "non_blocking" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def call(obj: Any, device: torch.device, non_blocking: bool) -> Any:
        flag = {"non_blocking": True} if non_blocking and takes_flag else {}
        moved = obj.to(device=device, **flag) if by_name else obj.to(device, **flag)
        return obj if moved is None else moved

    return call


# Fields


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
            raise UsageError(f'Fields takes attribute names, as in Fields("audio", "lengths"), not {brief(names)}.')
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
        behind = {}  # the names that are not stored, and so are properties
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
        names_a_property = any(isinstance(getattr(cls, name, None), property) for name in fields._names)
        runs_users_code = names_a_property or type(fields) is not Fields
        self.traits = Traits(keep=compile_rule(fields._keep), rebuild_reads_values=runs_users_code)

    def own_dims(self, obj: Any) -> Rule | None:
        return self._own_dims
