"""Pickle what the standard pickler cannot: lambdas, local classes and legacy torchtext objects.

Spawning uses a pickler that we do not choose. So the hard parts of an object are pickled here, into
bytes, and everything whose identity or transport matters (tensors, modules, queues, vocabularies) is
handed back to the outer pickler by reference.
"""

import ast
import copy
import functools
import io
import pickle
import sys
import tokenize
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, ClassVar, Self, SupportsIndex

import cloudpickle
import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import Path, dotted, type_name
from batchmove._integrations.torchtext import pickling as torchtext_pickling
from batchmove._integrations.torchtext.classes import torchtext_kind
from batchmove._pickles import lasting

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, and also torchtext objects and containers whose constructors get in pickle's way."""

    needed = False
    """Whether the standard pickler would have failed on something so far."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if torchtext_pickling.needs_help(cls):
            return object_state.blank, (cls, {}), torchtext_pickling.state_of(obj), None, None, _set_state
        if _is_bare(cls):
            options, items, values = (
                object_state.settings(obj),
                object_state.contents(obj),
                object_state.attributes(obj),
            )
            if object_state.container_base(cls) in object_state.IMMUTABLE:
                return object_state.make, (cls, options, items, values)
            return object_state.blank, (cls, options), (items, values), None, None, _fill
        if issubclass(cls, type) and _script_defines(obj):
            return NotImplemented  # by name: a copy would not be the class that the child's script makes
        reduced = super().reducer_override(obj)
        self.needed |= reduced is not NotImplemented
        return reduced


@object_state.per_class
def _is_bare(cls: Any) -> bool:
    """Whether `cls` leaves pickling to its built-in base, which would call its constructor or `__getattr__`."""
    base = object_state.container_base(cls)
    if cls is base or not object_state.has_attributes(cls):
        return False
    if base is None and not (object_state.definer(cls, "__getattr__") and cls.__new__ is object.__new__):
        return False
    return all(object_state.definer(cls, hook) in (None, *(base or object).__mro__) for hook in _HOOKS)


@lasting("fill")
def _fill(obj: Any, state: tuple[Any, dict[str, Any]]) -> None:
    object_state.fill(obj, *state)


@lasting("set_state")
def _set_state(obj: Any, state: Any) -> None:
    if object_state.definer(type(obj), "__setstate__"):
        type(obj).__setstate__(obj, state)
        return
    for values in state if isinstance(state, tuple) else (state,):  # with slots, a pair
        object_state.assign(obj, values or {})


def _script_defines(cls: type) -> bool:
    main = sys.modules["__main__"]
    if cls.__module__ != "__main__" or getattr(main, cls.__qualname__, None) is not cls:
        return False
    if main.__spec__ is not None and main.__spec__.name.endswith("__main__"):
        return False  # spawning does not run a package's __main__ again
    return cls.__qualname__ in _unguarded_names(getattr(main, "__file__", None))


@functools.lru_cache(maxsize=4)
def _unguarded_names(script: str | None) -> frozenset[str]:
    """The names that a script binds outside `if __name__ == "__main__"`, and so binds in a spawned child too."""

    def bound(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, ast.FunctionDef) and not (
            isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
        ):
            for child in ast.iter_child_nodes(node):
                yield from bound(child)

    try:
        with tokenize.open(script or "") as source:
            return frozenset(bound(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError):
        return frozenset()


class _InnerPickler(Pickler):
    def __init__(self, file: io.BytesIO, shared: Iterable[Any], root: "Sealed") -> None:
        super().__init__(file)
        self._root = root
        self._shared = {id(obj) for obj in shared}
        self._indices: dict[int, int] = {}
        self.outside: list[Any] = []

    def persistent_id(self, obj: Any) -> int | None:
        cls = type(obj)
        if cls is str or not (id(obj) in self._shared or _belongs_outside(cls) or torchtext_pickling.is_pass(obj)):
            return None
        if id(obj) not in self._indices:
            helped = (
                torchtext_pickling.needs_help(cls)
                or torchtext_pickling.is_pass(obj)
                or (isinstance(obj, torch.nn.Module) and _holds_legacy(obj))
            )
            self.needed |= helped
            self._indices[id(obj)] = len(self.outside)
            self.outside.append(_StandIn.of(obj, self._root) if helped else obj)
        return self._indices[id(obj)]


@object_state.per_class
def _belongs_outside(cls: type) -> bool:
    return (
        issubclass(cls, torch.Tensor | torch.nn.Module | torch.optim.Optimizer | np.ndarray | Portable)
        or torchtext_pickling.needs_help(cls)
        or "Vocab" in torchtext_kind(cls)
        or any(
            str(base.__module__).startswith("multiprocessing.") or str(base.__module__).endswith(".trainer.trainer")
            for base in cls.__mro__
        )
    )


def _holds_legacy(module: torch.nn.Module) -> bool:
    """Whether a torchtext object is among the attributes of the module or its submodules, or a few levels down."""
    level: list[Any] = [] if isinstance(module, Portable) else list(module.modules())
    for _ in range(6):
        level = [member for obj in level for _, member in _members(obj) if _may_hold_legacy(type(member))]
        level = list({id(obj): obj for obj in level}.values())
        if any(torchtext_pickling.needs_help(type(obj)) for obj in level):
            return True
    return False


@object_state.per_class
def _may_hold_legacy(cls: type) -> bool:
    if issubclass(cls, type | FunctionType | ModuleType) or (
        _belongs_outside(cls) and not torchtext_pickling.needs_help(cls)
    ):
        return False
    return object_state.has_attributes(cls) or object_state.container_base(cls) is not None


@lasting("unseal")
def _unseal(data: bytes, outside: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return outside[index]

    return Unpickler(io.BytesIO(data)).load()


class Sealed:
    """Under any pickler, and under `deepcopy`, this turns into a copy of `value`."""

    def __init__(self, value: Any, owner: str, shared: Iterable[Any] = (), within: "Sealed | None" = None) -> None:
        self._value, self._owner, self._shared = value, owner, list(shared)
        self._within = within  # where the path in an error starts

    def _dump(self) -> tuple[bytes, _InnerPickler]:
        file, root = io.BytesIO(), self._within or self
        pickler = _InnerPickler(file, self._shared, root)
        try:
            pickler.dump(self._value)
        except Exception as error:
            raise unpicklable(root._value, root._owner, error) from error
        return file.getvalue(), pickler

    def check(self) -> Self:
        self._dump()
        return self

    def is_needed(self) -> bool:
        return self._dump()[1].needed

    def __reduce__(self) -> tuple[Any, ...]:
        data, pickler = self._dump()
        return _unseal, (data, pickler.outside)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        for part in self._dump()[1].outside:
            if isinstance(part, _StandIn):
                copy.deepcopy(part, memo)  # leaves the copy in the memo, where the next line finds it
        return copy.deepcopy(self._value, memo)


class _StandIn:
    """Turns into a copy of one torchtext object. There is one per object, so all its owners share the copy."""

    _live: ClassVar["weakref.WeakValueDictionary[int, _StandIn]"] = weakref.WeakValueDictionary()

    def __init__(self, obj: Any, root: Sealed) -> None:
        self._obj, self._root = obj, root

    @classmethod
    def of(cls, obj: Any, root: Sealed) -> "_StandIn":
        return cls._live.setdefault(id(obj), (_Pass if torchtext_pickling.is_pass(obj) else cls)(obj, root))

    def _state(self) -> Sealed:
        return Sealed(torchtext_pickling.state_of(self._obj), "", within=self._root)

    def __reduce__(self) -> tuple[Any, ...]:
        return object_state.blank, (Sealed(type(self._obj), "a class"), {}), self._state(), None, None, _set_state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self._obj) not in memo:
            memo[id(self._obj)] = new = object_state.blank(type(self._obj), {})
            _set_state(new, copy.deepcopy(self._state(), memo))
        return memo[id(self._obj)]


class _Pass(_StandIn):
    """Turns into a generator over a copy of a torchtext iterator, at the same place."""

    def _state(self) -> Sealed:
        return Sealed(torchtext_pickling.state_of_pass(self._obj), "", within=self._root)

    def __reduce__(self) -> tuple[Any, ...]:
        return _resume_pass, (self._state(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self._obj) not in memo:
            memo[id(self._obj)] = _resume_pass(copy.deepcopy(self._state(), memo))
        return memo[id(self._obj)]


@lasting("resume_pass")
def _resume_pass(state: Any) -> Iterator[Any]:
    return torchtext_pickling.resume_pass(*state)


class _Merged:
    """Turns into the union of two dicts, after `extra` has been loaded for its effect."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _merge, self._parts


@lasting("merge")
def _merge(extra: Any, plain: dict[str, Any], sealed: dict[str, Any]) -> dict[str, Any]:
    return plain | sealed


class Portable:
    """Makes a class survive `pickle`, spawning and `deepcopy`, whatever torchtext objects and lambdas it holds."""

    def _batchmove_check_state(self, state: dict[str, Any]) -> None:
        """Called with the attributes that could not be pickled. If it returns, they go to the outer pickler."""
        Sealed(state, f"this {type_name(self)}").check()

    def _batchmove_baggage(self) -> Any:
        """An object to be pickled along, for what loading it does."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        reduced = super().__reduce_ex__(max(2, int(protocol)))
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        owner, failed = f"this {type_name(self)}", {}
        hard: dict[str, Any] = {}
        plain: dict[str, Any] = {}
        for name, value in reduced[2].items():
            try:
                (hard if Sealed(value, owner).is_needed() else plain)[name] = value
            except BatchMoveError:
                failed[name] = value
        if failed:
            self._batchmove_check_state(failed)
        baggage = self._batchmove_baggage()
        if not hard and baggage is None:
            return reduced
        mutable = [value for value in plain.values() if type(value) in (list, dict) or hasattr(value, "__dict__")]
        return (*reduced[:2], _Merged(baggage, plain | failed, Sealed(hard, owner, mutable)), *reduced[3:])

    def __copy__(self) -> Self:
        new = object_state.blank(type(self), {})
        _set_state(new, self.__getstate__())
        return new  # type: ignore[no-any-return]


def unpicklable(value: Any, owner: str, error: Exception) -> BatchMoveError:
    """The error for a value that cannot be pickled, with the path of the member at fault."""
    path: Path = ()
    seen = {id(value)}
    while found := next(((k, v) for k, v in _members(value) if id(v) not in seen and _fails(v)), None):
        path, value = (*path, found[0]), found[1]
        seen.add(id(value))
    where = f"its member '{dotted(path)}' is" if path else "it is"
    return BatchMoveError(
        f"cannot pickle {owner}: {where} a {type_name(value)} ({error}).\n"
        "Create it where it is used, or leave it out in __getstate__."
    )


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        used = ((name, value.__globals__[name]) for name in value.__code__.co_names if name in value.__globals__)
        return [*((name, cell.cell_contents) for name, cell in cells), *used]
    if isinstance(value, type):
        return ()
    items = object_state.contents(value) or {}
    state = (
        torchtext_pickling.state_of(value)
        if torchtext_pickling.needs_help(type(value))
        else object_state.attributes(value)
    )
    return [*(items.items() if isinstance(items, dict) else enumerate(items)), *state.items()]


def _fails(value: Any) -> bool:
    try:
        Pickler(io.BytesIO()).dump(value)
    except Exception:
        return True
    return False
