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
from typing import Any, ClassVar, Self

from batchmove._core import object_state
from batchmove._pickles import lasting
from batchmove._spawn import by_reference, libraries
from batchmove._spawn.errors import unpicklable
from batchmove._spawn.pickler import Pickler, set_state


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
            if libraries.resumption(obj):
                part = _GeneratorStandIn.of(obj, self._root)
            elif id(obj) in self._shared or by_reference.stays_outside(type(obj)):
                part = _StandIn.of(obj, self._root) if by_reference.needs_stand_in(obj) else obj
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
        helped = libraries.needs_help(type(self._obj))
        state = libraries.state_of(self._obj) if helped else self._obj.__getstate__()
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
        resumption = libraries.resumption(self._obj)
        assert resumption is not None
        resume, place = resumption
        return resume, (Sealed(place, "", within=self._root),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self._obj) not in memo:
            resume, (place,) = self.__reduce__()
            memo[id(self._obj)] = resume(copy.deepcopy(place, memo))
        return memo[id(self._obj)]
