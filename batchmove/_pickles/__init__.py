"""The names by which pickles refer to our classes and functions.

A pickle stores a module and a name, so moving a class to another file would break what users have saved.
Whatever can get into a pickle therefore takes a name that does not depend on its file:

- `@public` gives an exported class or function the name that users import, such as `batchmove.Mover`.
- `@lasting("name")` gives anything else a name in this module. Once released, that name must stay.

The price is that `inspect.getsource` finds such a class's methods, but not the class as a whole.
`old_paths.py` serves the pickles of release 0.1, which name private files.
"""

import importlib
import importlib.util
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])

LASTING: dict[str, Any] = {}


def public(thing: T) -> T:
    """Decorate an exported class or function, so that pickles call it `batchmove.NAME`."""
    return _moved(thing, "batchmove")


def public_in(subpackage: str) -> Callable[[T], T]:
    """As `public`, for a name such as `batchmove.lightning.BatchMoveMixin`."""
    return lambda thing: _moved(thing, f"batchmove.{subpackage}")


def _moved(thing: T, module: str) -> T:
    """Methods move with their class, since `Registry.default` is pickled by the module that it names itself."""
    for member in vars(thing).values() if isinstance(thing, type) else ():
        method = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if isinstance(method, FunctionType) and method.__module__ == thing.__module__:
            method.__module__ = module
    thing.__module__ = module
    return thing


def lasting(name: str) -> Callable[[T], T]:
    """Decorate a private class or function, so that pickles call it `batchmove._pickles.NAME`."""

    def register(thing: T) -> T:
        LASTING[name] = thing
        named: Any = thing
        if isinstance(thing, type) and issubclass(thing, BaseException):
            # Users read this name in tracebacks, so it stays, and the instances pickle by the lasting one.
            named.__reduce__ = lambda error: (_make_error, (name, error.args), vars(error) or None)
        else:
            named.__module__, named.__qualname__ = __name__, name
        return thing

    return register


@lasting("make_error")
def _make_error(name: str, args: tuple[Any, ...]) -> Any:
    return __getattr__(name)(*args)


def load_all() -> None:
    """The package loads lazily, so the file that defines a lasting name may not have run yet."""
    package = importlib.import_module("batchmove")
    for exported in [*package.__all__, "lightning", "testing"]:
        getattr(package, exported)


def __getattr__(name: str) -> Any:
    """Called by pickle, and by `import` before it looks for a file of this package."""
    if name not in LASTING and not name.startswith("_") and not importlib.util.find_spec(f"{__name__}.{name}"):
        load_all()
    if name not in LASTING:
        raise AttributeError(f"this batchmove has no {name!r}. If a pickle asks for it, upgrade batchmove.")
    return LASTING[name]
