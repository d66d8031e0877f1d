"""Users' registrations."""

import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, overload

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, UsageError, warn
from batchmove._core.handler import Handler
from batchmove._core.routes import Routes
from batchmove._spawn import pickling

Registered = Handler[Any] | Callable[[Any, Any], Any]
Key = type | str
H = TypeVar("H")


class Snapshot:
    """The registrations at one moment. Registering replaces it whole, so readers need no lock."""

    __slots__ = ("entries", "routes")

    def __init__(self, entries: dict[Key, Registered]) -> None:
        self.entries = entries
        self.routes: Routes | None = None

    def find(self, cls: type) -> Registered | None:
        """The registration for exactly this class."""
        return next((handler for key, handler in self.entries.items() if _same(key, cls)), None)


def _same(a: Key, b: Key) -> bool:
    if isinstance(a, str) == isinstance(b, str):
        return a == b
    name, cls = (a, b) if isinstance(a, str) else (b, a)
    assert isinstance(name, str) and isinstance(cls, type)
    if name == object_state.full_name(cls):
        return True
    # A public alias, such as "torch_geometric.data.Data". The class exists, so nothing is imported.
    module, _, last = name.rpartition(".")
    return last == cls.__name__ and getattr(sys.modules.get(module), last, None) is cls


class Registry:
    """A set of registrations, on top of the built-in handlers. A new one is empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._snapshot = Snapshot({})
        self._inherited: set[Key] = set()

    @staticmethod
    def default() -> "Registry":
        """The registry that `batchmove.register` writes to."""
        return DEFAULT

    def copy(self) -> "Registry":
        """An independent registry with the same registrations."""
        return _from_entries(self._snapshot.entries)

    __copy__ = copy

    @overload
    def register(self, type_or_dotted_name: Key, *, replace: bool = False) -> Callable[[H], H]: ...
    @overload
    def register(self, type_or_dotted_name: Key, handler: H, *, replace: bool = False) -> H: ...
    def register(self, type_or_dotted_name: Key, handler: Any = None, *, replace: bool = False) -> Any:
        """Register a `Handler`, or a function `(obj, device) -> moved`, for a class and its subclasses.

        Without `handler` it is a decorator. A dotted name imports nothing.
        """
        key = _checked_key(type_or_dotted_name)
        if handler is None:
            return lambda decorated: self.register(key, decorated, replace=replace)
        checked = _checked_handler(handler)
        with self._lock:
            entries = self._snapshot.entries
            taken = [old for old in entries if _same(old, key)]
            if taken and not replace:
                if self._inherited.issuperset(taken):
                    # A spawned process runs its imports again, and the parent has had the last word.
                    self._inherited.difference_update(taken)
                    return handler
                raise BatchMoveError(
                    f"{_name(key)} is already registered, with {entries[taken[0]]!r}. "
                    "Pass replace=True to replace that."
                )
            self._snapshot = Snapshot({k: v for k, v in entries.items() if k not in taken} | {key: checked})
        return handler

    def __reduce__(self) -> tuple[Any, ...]:
        if self is DEFAULT:
            return Registry.default, ()
        return _from_entries, (pickling.Sealed(self._snapshot.entries, "the registry"),)

    def __repr__(self) -> str:
        return f"<Registry of {[_name(key) for key in self._snapshot.entries]}>"


def _from_entries(entries: dict[Key, Registered]) -> Registry:
    registry = Registry()
    registry._snapshot = Snapshot(dict(entries))
    return registry


def _name(key: Key) -> str:
    return key if isinstance(key, str) else object_state.full_name(key)


def _checked_key(key: object) -> Key:
    if isinstance(key, type):
        return key
    if isinstance(key, str) and "." in key and all(key.split(".")):
        return key
    raise UsageError(f'register takes a class, or a dotted name such as "my_package.Batch", not {key!r}.')


def _checked_handler(handler: Any) -> Registered:
    if isinstance(handler, type) and issubclass(handler, Handler):
        handler = handler()
    if not isinstance(handler, Handler):
        if isinstance(handler, type) or not callable(handler):
            raise UsageError(f"a handler is a Handler, a Fields or a function (obj, device) -> moved, not {handler!r}.")
        return handler  # type: ignore[no-any-return]
    sampling = ("size", "take", "concat")
    needed = ("flatten", "rebuild", *(sampling if any(defines(handler, name) for name in sampling) else ()))
    if missing := [name for name in needed if not defines(handler, name)]:
        raise UsageError(
            f"{type(handler).__name__} does not define {' or '.join(missing)}. A handler needs flatten and "
            "rebuild, and either all of size, take and concat or none."
        )
    return handler


def defines(handler: Handler[Any], method: str) -> bool:
    return object_state.definer(type(handler), method) is not Handler or method in object_state.attributes(handler)


DEFAULT = Registry()
register = DEFAULT.register


class Bequest:
    """Pickles into the default registry of the process that loads it."""

    def __reduce__(self) -> tuple[Any, ...]:
        sealed = []
        for key, handler in DEFAULT._snapshot.entries.items():
            try:
                sealed.append(pickling.Sealed((key, handler), "the handler").check())
            except BatchMoveError as error:
                warn(f"the handler for {_name(key)} does not reach spawned processes: {error}")
        return _inherit, (sealed,)


def _inherit(entries: list[tuple[Key, Registered]]) -> None:
    for key, handler in entries:
        DEFAULT.register(key, handler, replace=True)
        DEFAULT._inherited.add(key)
