"""Send a class that has no importable name, such as one that was defined in a function, from a worker to the loop.

A copy of the class would do for its methods, but `isinstance` and `except` would not know it. A forked worker has the
very classes of its parent, at the same addresses, so the loop's process first looks for its own.
"""

import functools
import pickle
import sys
import weakref
from typing import Any

from batchmove._core.errors import BatchMoveError
from batchmove._spawn.pickler import Pickler, dumps

_COPIES: "weakref.WeakKeyDictionary[type, bytes | None]" = weakref.WeakKeyDictionary()
"""Held weakly, since a class that is made for each batch may hold that batch."""


class LocalClassPickler(Pickler):
    """Our cloudpickle, for what the parent of this process is to load."""

    def reducer_override(self, obj: Any) -> Any:
        if not issubclass(type(obj), type):
            return super().reducer_override(obj)
        if _is_found_by_name(obj):
            return NotImplemented
        return _find_class, (obj.__bases__[-1], _identity(obj), _copy_of(obj))


def _is_found_by_name(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), cls.__qualname__.split("."), module)
    return found is cls  # type: ignore[comparison-overlap]


def _identity(cls: type) -> tuple[Any, ...]:
    """One address is not enough: after a fork, both processes can each make a new class at the same one."""
    return cls.__qualname__, id(cls), id(cls.__mro__), id(cls.__bases__), id(weakref.ref(cls))


def _copy_of(cls: type) -> bytes | None:
    """`None` if it cannot be pickled, which does no harm if the parent has it."""
    if cls not in _COPIES:
        try:
            _COPIES[cls] = dumps(cls)
        except Exception:
            _COPIES[cls] = None
    return _COPIES[cls]


def _find_class(base: type, identity: tuple[Any, ...], copy: bytes | None) -> Any:
    name, address = identity[:2]
    subclasses: list[type] = type.__subclasses__(base)
    for cls in subclasses:
        if id(cls) == address and _identity(cls) == identity:
            return cls
    if copy is None:
        raise BatchMoveError(f"cannot get the class {name} out of a worker. Define it at the top level of a module.")
    return pickle.loads(copy)
