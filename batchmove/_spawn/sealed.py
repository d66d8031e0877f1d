"""`Sealed`: carry a value through a pickler that we do not choose, such as the one that spawning uses.

The value is pickled here, into bytes, which any pickler can carry. Parts whose identity or transport matters are
left out of the bytes and handed to the outer pickler in a list. For `{"weight": parameter, "key": lambda x: x}`,
the lambda is in the bytes and the parameter is in the list.
"""

import copy
import io
import pickle
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, ClassVar, Self

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._pickles import lasting
from batchmove._spawn.pickler import (
    Pickler,
    is_shared,
    members,
    needs_help,
    resumption,
    set_state,
    state_of,
    unpicklable,
)


class Sealed:
    """Under any pickler, and under `deepcopy`, this turns into a copy of `value`.

    Args:
        owner: What an error calls the value.
        shared: More objects to leave to the outer pickler, because it meets them elsewhere too.
        within: The sealed value that this is a part of. The path in an error starts there.
    """

    def __init__(self, value: Any, owner: str, shared: Iterable[Any] = (), within: "Sealed | None" = None) -> None:
        self._value, self._owner, self._shared, self._within = value, owner, list(shared), within

    def _dump(self) -> tuple[bytes, "_InnerPickler"]:
        file, root = io.BytesIO(), self._within or self
        pickler = _InnerPickler(file, self._shared, root)
        try:
            pickler.dump(self._value)
        except Exception as error:
            raise unpicklable(root._value, root._owner, error) from error
        return file.getvalue(), pickler

    def check(self) -> Self:
        """Raise now if the value cannot be pickled."""
        self._dump()
        return self

    def is_needed(self) -> bool:
        """Whether the standard pickler would fail on the value."""
        return self._dump()[1].needed

    def __reduce__(self) -> tuple[Any, ...]:
        data, pickler = self._dump()
        return _unseal, (data, pickler.outside)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        for part in self._dump()[1].outside:
            if isinstance(part, _StandIn):
                copy.deepcopy(part, memo)  # leaves the copy in the memo, where the next line finds it
        return copy.deepcopy(self._value, memo)


@lasting("unseal")
def _unseal(data: bytes, outside: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return outside[index]

    return Unpickler(io.BytesIO(data)).load()


class _InnerPickler(Pickler):
    """Writes a place in `outside` for each part that it leaves to the outer pickler."""

    def __init__(self, file: io.BytesIO, shared: Iterable[Any], root: Sealed) -> None:
        super().__init__(file)
        self._root = root
        self._shared = {id(obj) for obj in shared}
        self._indices: dict[int, int] = {}
        self.outside: list[Any] = []

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) is str:
            return None
        if id(obj) not in self._indices:
            if resumption(obj):
                part = _GeneratorStandIn.of(obj, self._root)
            elif id(obj) in self._shared or stays_outside(type(obj)):
                part = _StandIn.of(obj, self._root) if _needs_stand_in(obj) else obj
            else:
                return None
            self.needed |= part is not obj
            self._indices[id(obj)] = len(self.outside)
            self.outside.append(part)
        return self._indices[id(obj)]


class _StandIn:
    """Goes to the outer pickler for an object that it would fail on, and turns into a copy of that object.

    There is one for each object, so that a module and a loader that hold the same dataset go on sharing it.
    """

    _live: ClassVar["weakref.WeakValueDictionary[int, _StandIn]"] = weakref.WeakValueDictionary()

    def __init__(self, obj: Any, root: Sealed) -> None:
        self._obj, self._root = obj, root

    @classmethod
    def of(cls, obj: Any, root: Sealed) -> "_StandIn":
        return cls._live.setdefault(id(obj), cls(obj, root))

    def _state(self) -> Sealed:
        helped = needs_help(type(self._obj))
        state = state_of(self._obj) if helped else self._obj.__getstate__()
        return Sealed(state, "", within=self._root)

    def __reduce__(self) -> tuple[Any, ...]:
        return object_state.blank, (Sealed(type(self._obj), "a class"), {}), self._state(), None, None, set_state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self._obj) not in memo:
            memo[id(self._obj)] = new = object_state.blank(type(self._obj), {})
            set_state(new, copy.deepcopy(self._state(), memo))
        return memo[id(self._obj)]


class _GeneratorStandIn(_StandIn):
    """Turns into a generator that goes on from where the original is."""

    def __reduce__(self) -> tuple[Any, ...]:
        found = resumption(self._obj)
        assert found is not None
        resume, place = found
        return resume, (Sealed(place, "", within=self._root),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self._obj) not in memo:
            resume, (place,) = self.__reduce__()
            memo[id(self._obj)] = resume(copy.deepcopy(place, memo))
        return memo[id(self._obj)]


# Which parts stay outside the bytes


_SEARCH_DEPTH = 6
"""How many levels below a module's attributes to look for an object that needs help."""


class SealsItself:
    """Marks a class whose instances seal their own attributes, under any pickler."""


@object_state.per_class
def stays_outside(cls: type) -> bool:
    """Whether a copy inside the bytes would be wrong.

    A parameter must stay the one that the model and its optimizer hold, and only multiprocessing's own pickler
    can send a queue or shared memory.
    """
    if issubclass(cls, torch.Tensor | torch.nn.Module | torch.optim.Optimizer | np.ndarray | SealsItself):
        return True
    homes = [str(base.__module__) for base in cls.__mro__]
    is_queue_or_trainer = any(h.startswith("multiprocessing.") or h.endswith(".trainer.trainer") for h in homes)
    return is_queue_or_trainer or needs_help(cls) or is_shared(cls)


def _needs_stand_in(obj: Any) -> bool:
    """Whether the outer pickler would fail on a part that stays outside."""
    return needs_help(type(obj)) or (isinstance(obj, torch.nn.Module) and _holds_helped_object(obj))


def _holds_helped_object(module: torch.nn.Module) -> bool:
    """Look among the attributes of the module and its submodules, and a few levels below those."""
    level: list[Any] = [] if isinstance(module, SealsItself) else list(module.modules())
    for _ in range(_SEARCH_DEPTH):
        level = [member for obj in level for _, member in members(obj) if _is_worth_searching(type(member))]
        level = list({id(obj): obj for obj in level}.values())
        if any(needs_help(type(obj)) for obj in level):
            return True
    return False


@object_state.per_class
def _is_worth_searching(cls: type) -> bool:
    is_code = issubclass(cls, type | FunctionType | ModuleType)
    pickles_well = stays_outside(cls) and not needs_help(cls)
    if is_code or pickles_well:
        return False
    return object_state.has_attributes(cls) or object_state.container_base(cls) is not None
