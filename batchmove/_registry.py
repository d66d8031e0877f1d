"""`Registry` and `register`: where users say how their own types are handled.

A registration may come at any time and from any thread, while a `Mover` that was made earlier is in use. So a registry
makes new `Routes` on each change, and swaps them into the one `CurrentRoutes` that its Movers hold.

A spawned rank starts with an empty default registry, and lacks what the script registered under its main guard.
`SpawnRegistrations` takes those along.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar, overload

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError, Refusal, UsageError, brief
from batchmove._core.handler import Handler, defines
from batchmove._core.routes import CurrentRoutes
from batchmove._handlers.dispatch import ClassOrName, Registered, Registrations, make_routes, same_class
from batchmove._integrations import INTEGRATIONS
from batchmove._pickles import lasting, public
from batchmove._spawn import Sealed

H = TypeVar("H")


@public
class Registry:
    """A set of registrations, on top of the built-in handlers. A new one is empty.

    Pass one as `Mover(registry=...)` to handle a type in one place differently from the rest of the program.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = Registrations()
        self._current = CurrentRoutes(make_routes(self._entries, INTEGRATIONS))
        self._inherited: set[ClassOrName] = set()

    @staticmethod
    def default() -> "Registry":
        """The registry that `batchmove.register` writes to.

        Returns:
            The one registry that every operation uses unless it is given another.
        """
        return DEFAULT

    def copy(self) -> "Registry":
        """Copy this registry.

        Returns:
            A registry with the same registrations. Later ones in either do not reach the other.
        """
        return _from_entries(self._entries)

    __copy__ = copy

    @overload
    def register(self, type_or_dotted_name: ClassOrName, *, replace: bool = False) -> Callable[[H], H]: ...
    @overload
    def register(self, type_or_dotted_name: ClassOrName, handler: H, *, replace: bool = False) -> H: ...
    def register(self, type_or_dotted_name: ClassOrName, handler: Any = None, *, replace: bool = False) -> Any:
        """Say how a class and its subclasses are handled.

        Args:
            type_or_dotted_name: The class, or a name such as "my_package.Batch", which imports nothing.
            handler: A `Handler` or a subclass of it, a `Fields`, or a function `(obj, device) -> moved`. A function
                serves only for moving. Leave it out to use `register` as a decorator.
            replace: Whether to replace an earlier registration for the same class.

        Returns:
            `handler` itself; or, without one, a decorator that registers what it is given.

        Raises:
            BatchMoveError: If the class is already registered and `replace` is false, or if the handler lacks a method
                that it needs.
        """
        key = _checked_key(type_or_dotted_name)
        if handler is None:
            return lambda decorated: self.register(key, decorated, replace=replace)
        checked = _checked_handler(handler)
        with self._lock:
            entries = self._entries
            taken = [old for old in entries if same_class(old, key)]
            is_free = all(isinstance(entries[old], _LeftBehind) for old in taken)
            if not is_free and not replace:
                if self._inherited.issuperset(taken):
                    # A spawned process runs its imports again, and the parent has had the last word.
                    self._inherited.difference_update(taken)
                    return handler
                raise BatchMoveError(
                    f"{_name(key)} is already registered, with {entries[taken[0]]!r}. "
                    "Pass replace=True to replace that."
                )
            self._replace({k: v for k, v in entries.items() if k not in taken} | {key: checked})
        return handler

    def _replace(self, entries: dict[ClassOrName, Registered]) -> None:
        self._entries = Registrations(entries)
        self._current.routes = make_routes(self._entries, INTEGRATIONS)

    def __reduce__(self) -> tuple[Any, ...]:
        if self is DEFAULT:
            return Registry.default, ()
        return _from_entries, (Sealed(dict(self._entries), "the registry"),)

    def __repr__(self) -> str:
        return f"<Registry of {[_name(key) for key in self._entries]}>"


def current_routes(registry: Registry | None) -> CurrentRoutes:
    """Always holds the routes for what is registered now."""
    return (registry or DEFAULT)._current


@lasting("make_registry")
def _from_entries(entries: dict[ClassOrName, Registered]) -> Registry:
    registry = Registry()
    registry._replace(entries)
    return registry


def _name(key: ClassOrName) -> str:
    return key if isinstance(key, str) else object_state.full_name(key)


def _checked_key(key: object) -> ClassOrName:
    if isinstance(key, type):
        return key
    if isinstance(key, str) and "." in key and all(key.split(".")):
        return key
    raise UsageError(f'register takes a class, or a dotted name such as "my_package.Batch", not {brief(key)}.')


def _checked_handler(handler: Any) -> Registered:
    if isinstance(handler, type) and issubclass(handler, Handler):
        handler = handler()
    if not isinstance(handler, Handler):
        if isinstance(handler, type) or not callable(handler):
            raise UsageError(
                f"a handler is a Handler, a Fields or a function (obj, device) -> moved, not {brief(handler)}."
            )
        return handler  # type: ignore[no-any-return]
    sampling = ("size", "take", "concat")
    needed = ("flatten", "rebuild", *(sampling if any(defines(handler, name) for name in sampling) else ()))
    if missing := [name for name in needed if not defines(handler, name)]:
        raise UsageError(
            f"{type(handler).__name__} does not define {' or '.join(missing)}. A handler needs flatten and "
            "rebuild, and either all of size, take and concat or none."
        )
    return handler


DEFAULT = Registry()
register = DEFAULT.register


class SpawnRegistrations:
    """Pickles into the default registry of the process that loads it."""

    def __reduce__(self) -> tuple[Any, ...]:
        sealed, left_behind = [], []
        for key, handler in DEFAULT._entries.items():
            try:
                Sealed(handler, "the handler").check()  # alone, so that the path in the error starts at the handler
                sealed.append(Sealed((key, handler), "the handler").check())
            except BatchMoveError as error:
                left_behind.append((_name(key), _source_of(handler), str(error)))
        return _inherit, (sealed, left_behind)


def _source_of(handler: Any) -> tuple[str, int]:
    """Where a handler is defined, which is the same in a process that has run the same registration."""
    code = getattr(handler, "__code__", None)
    return (type(handler).__qualname__, 0) if code is None else (code.co_qualname, code.co_firstlineno)


@lasting("LeftBehind")
class _LeftBehind(Handler[Any]):
    """Stands for a handler that could not be sent to this process. It is no error until a batch needs it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def flatten(self, obj: Any) -> NoReturn:
        raise Refusal(
            f"its handler could not be sent to this spawned process: {self._reason} Or register it in each process: "
            "at the top level of a module, or in setup()."
        )

    def rebuild(self, obj: Any, children: Any) -> NoReturn:
        self.flatten(obj)


@lasting("inherit_registrations")
def _inherit(entries: list[tuple[ClassOrName, Registered]], left_behind: Iterable[tuple[str, Any, str]] = ()) -> None:
    for key, handler in entries:
        DEFAULT.register(key, handler, replace=True)
        DEFAULT._inherited.add(key)
    for name, source, reason in left_behind:
        # This process has run the script's imports again, and those may have registered the very same handler.
        own = [handler for key, handler in DEFAULT._entries.items() if same_class(key, name)]
        if [*map(_source_of, own)] != [source]:
            DEFAULT.register(name, _LeftBehind(reason), replace=True)
