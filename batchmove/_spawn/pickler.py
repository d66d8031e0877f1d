"""`Pickler`: cloudpickle, and also library objects and containers whose own methods get in pickle's way."""

from typing import Any

import cloudpickle

from batchmove._core import object_state
from batchmove._pickles import lasting
from batchmove._spawn import libraries, main_script

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    needed = False
    """Whether the standard pickler would have failed on something so far."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if libraries.needs_help(cls):
            return object_state.blank, (cls, {}), libraries.state_of(obj), None, None, set_state
        if _trips_the_default(cls):
            return _reduce_as_stored(obj)
        if issubclass(cls, type) and main_script.child_defines(obj):
            return NotImplemented  # by name: a copy would not be the class that the child's script makes
        reduced = super().reducer_override(obj)
        self.needed |= reduced is not NotImplemented
        return reduced


@object_state.per_class
def _trips_the_default(cls: Any) -> bool:
    """Whether `cls` has no pickling of its own, and the default would call code that does not expect it.

    Loading a defaultdict subclass calls its constructor with the wrong arguments, and loading an object with
    `__getattr__` calls that before the object has any attribute.
    """
    base = object_state.container_base(cls)
    if cls is base or not object_state.has_attributes(cls):
        return False
    if base is None and not (object_state.definer(cls, "__getattr__") and cls.__new__ is object.__new__):
        return False
    return all(object_state.definer(cls, hook) in (None, *(base or object).__mro__) for hook in _HOOKS)


def _reduce_as_stored(obj: Any) -> tuple[Any, ...]:
    cls, settings = type(obj), object_state.settings(obj)
    items, values = object_state.contents(obj), object_state.attributes(obj)
    if object_state.container_base(cls) in object_state.IMMUTABLE:
        return object_state.make, (cls, settings, items, values)
    return object_state.blank, (cls, settings), (items, values), None, None, _fill


@lasting("fill")
def _fill(obj: Any, state: tuple[Any, dict[str, Any]]) -> None:
    object_state.fill(obj, *state)


@lasting("set_state")
def set_state(obj: Any, state: Any) -> None:
    """What pickle does with a state, but without asking the object for `__setstate__` through `__getattr__`."""
    if object_state.definer(type(obj), "__setstate__"):
        type(obj).__setstate__(obj, state)
        return
    for values in state if isinstance(state, tuple) else (state,):  # with slots, a pair
        object_state.assign(obj, values or {})
