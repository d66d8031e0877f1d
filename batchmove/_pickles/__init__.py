"""The names by which pickles refer to our classes and functions.

A pickle stores a module and a name, so moving a class to another file would break what users have saved.
Whatever can get into a pickle therefore takes a name that does not depend on its file:

- `@public` gives an exported class the name that users import, such as `batchmove.Mover`.
- `@lasting("name")` gives anything else a name in this module. Once released, that name must stay.

`old_paths.py` serves the pickles of release 0.1, which name private files.
"""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])

_LASTING: dict[str, Any] = {}


def public(cls: T) -> T:
    cls.__module__ = "batchmove"
    return cls


def lasting(name: str) -> Callable[[T], T]:
    def rename(thing: T) -> T:
        thing.__module__, thing.__qualname__ = __name__, name
        _LASTING[name] = thing
        return thing

    return rename


def __getattr__(name: str) -> Any:
    """Called by pickle. The package loads lazily, so the file that defines the name may not have run yet."""
    if name not in _LASTING and not name.startswith("_") and name not in ("old_paths", "migrations"):
        package = importlib.import_module("batchmove")
        for exported in [*package.__all__, "lightning"]:
            getattr(package, exported)
    if name not in _LASTING:
        raise AttributeError(f"this batchmove has no {name!r}. If a pickle asks for it, upgrade batchmove.")
    return _LASTING[name]
