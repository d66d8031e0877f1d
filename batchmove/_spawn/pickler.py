"""`Pickler`: pickle what a training script really holds, or name the member that cannot be pickled.

The standard pickler fails on a lambda, on a torchtext dataset, and on a subclass of `defaultdict` with a constructor of
its own. `Pickler` is cloudpickle, which takes the first, with help for the others.

When even that fails, pickle says only what type it failed on, which may lie deep inside a large module. `unpicklable`
follows the members that fail too, down to a path that the user can act on, such as `model.log_file`.
"""

import ast
import functools
import io
import sys
import tokenize
from collections.abc import Iterator
from types import FunctionType, GeneratorType
from typing import Any

import cloudpickle
import torch

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.integration import PicklingHelp, Resumption
from batchmove._core.paths import Path, dotted, escape, type_name
from batchmove._integrations import INTEGRATIONS
from batchmove._pickles import lasting

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_DO_NOT_UNPICKLE = ("torch.uint16", "torch.uint32", "torch.uint64", "torch.float8", "torch.float4", "torch.complex32")
"""Tensors of these dtypes travel as views with an integer dtype of the same size."""
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, and also library objects and containers whose own methods get in pickle's way."""

    needed = False
    """Whether the standard pickler would have failed on something so far."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if needs_help(cls):
            return object_state.blank, (cls, {}), state_of(obj), None, None, set_state
        if cls is torch.Tensor and str(obj.dtype).startswith(_DO_NOT_UNPICKLE):
            return torch.Tensor.view, (obj.view(_INTEGER_OF_SIZE[obj.itemsize]), obj.dtype)
        if trips_the_default(cls):
            return _reduce_as_stored(obj)
        if issubclass(cls, type) and child_defines(obj):
            return NotImplemented  # by name: a copy would not be the class that the child's script makes
        reduced = super().reducer_override(obj)
        self.needed |= reduced is not NotImplemented
        return reduced


def dumps(obj: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(obj)
    return file.getvalue()


@object_state.per_class
def trips_the_default(cls: Any) -> bool:
    """Whether `cls` has no pickling of its own, and the default would call code that does not expect it.

    Loading a defaultdict subclass calls its constructor with the wrong arguments, and loading an object with
    `__getattr__` calls that before the object has any attribute.
    """
    base = object_state.container_base(cls)
    if cls is base or not object_state.has_attributes(cls):
        return False
    forwards_attributes = object_state.definer(cls, "__getattr__") and cls.__new__ is object.__new__
    if base is None and not forwards_attributes:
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


# What the integrations know of their libraries' objects


_HELP = [integration.pickling for integration in INTEGRATIONS if integration.pickling]


@object_state.per_class
def _help_for(cls: type) -> PicklingHelp | None:
    return next((library for library in _HELP if library.needs_help(cls)), None)


def needs_help(cls: type) -> bool:
    """Whether some library's integration has to give the state of this class's instances."""
    return _help_for(cls) is not None


def is_shared(cls: type) -> bool:
    """Whether an instance must stay one object for all its owners, as a vocabulary must."""
    return any(library.is_shared(cls) for library in _HELP)


def state_of(obj: Any) -> Any:
    """The attributes to pickle."""
    library = _help_for(type(obj))
    return object_state.attributes(obj) if library is None else library.state_of(obj)


def resumption(obj: Any) -> Resumption | None:
    """How to copy `obj`, if it is a running generator that some library knows."""
    if type(obj) is not GeneratorType:
        return None
    return next(filter(None, (library.resumption(obj) for library in _HELP)), None)


# Classes of the main script


def child_defines(cls: type | FunctionType) -> bool:
    """Whether a spawned child makes this class or function too, when it runs the main script again.

    cloudpickle sends a class of the main script as a copy, and `isinstance` would then fail in the child.
    """
    main = sys.modules["__main__"]
    if cls.__module__ != "__main__" or getattr(main, cls.__qualname__, None) is not cls:
        return False
    if main.__spec__ is not None and main.__spec__.name.endswith("__main__"):
        return False  # spawning does not run a package's __main__ again
    return cls.__qualname__ in _unguarded_names(getattr(main, "__file__", None))


@functools.lru_cache(maxsize=4)
def _unguarded_names(script: str | None) -> frozenset[str]:
    """The names that a script binds outside `if __name__ == "__main__"`."""
    try:
        with tokenize.open(script or "") as source:
            return frozenset(_bound_names(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError):
        return frozenset()


def _bound_names(node: ast.AST) -> Iterator[str]:
    is_guard = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not is_guard:
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


# Naming the member that cannot be pickled

_MOST_STEPS = 16
"""Each step pickles the rest again, and a chain of linked samples may be thousands long."""


def unpicklable(value: Any, owner: str, error: Exception) -> BatchMoveError:
    """`owner` is what the message calls `value`, such as "the batch"."""
    path: Path = ()
    seen = {id(value)}
    for _ in range(_MOST_STEPS):
        found = next(
            ((key, member) for key, member in members(value) if id(member) not in seen and _fails(member)), None
        )
        if found is None:
            break
        path, value = (*path, found[0]), found[1]
        seen.add(id(value))
    where = f"its member '{dotted(path)}' is" if path else "it is"
    return BatchMoveError(
        f"cannot pickle {owner}: {where} a {type_name(value)} ({escape(str(error))}).\n"
        "Create it where it is used, or leave it out in __getstate__."
    )


def _fails(value: Any) -> bool:
    try:
        dumps(value)
    except Exception:
        return True
    return False


def pickled(obj: Any, what: str) -> bytes:
    """For another rank. If it cannot be pickled, the error calls it `what` and names the member at fault."""
    try:
        return dumps(obj)
    except Exception as error:
        raise unpicklable(obj, what, error) from error


def members(value: Any) -> list[tuple[Any, Any]]:
    """What pickling `value` would pickle next, by key: items, attributes, or a function's outside variables."""
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        used = ((name, value.__globals__[name]) for name in value.__code__.co_names if name in value.__globals__)
        return [*((name, cell.cell_contents) for name, cell in cells), *used]
    if isinstance(value, type):
        return []
    items = object_state.contents(value) or {}
    return [*(items.items() if isinstance(items, dict) else enumerate(items)), *state_of(value).items()]
