"""Decide how a type is handled: the one place where that is done, for every operation.

A dataclass may have a registration, a `.to` of its own, and fields, and only one of them can be used. `_Dispatch.route`
asks in the order that docs/custom-types.md lists, and the first answer is the type's `Route`. It is asked once for each
type, since `Routes` caches the answer. Registering makes new `Routes`, so no stale answer is ever read.
"""

import sys
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.handler import ExtendedHandler, Handler
from batchmove._core.integration import ClassTest, Integration, library_of, passes
from batchmove._core.routes import ARRAY, SHARED, TENSOR, VALUE, Kind, Route, Routes, opened_by
from batchmove._handlers import containers, custom_collections, plain_objects, records, user
from batchmove._handlers.splitter import Closed, Sliceable
from batchmove._handlers.storage import SHARED_TYPES, TEXT_AND_NUMBERS, VALUE_TYPES
from batchmove._handlers.tensors import TENSOR_ROWS
from batchmove._handlers.user import Fields, FieldsHandler

Registered = Handler[Any] | Callable[[Any, Any], Any]
ClassOrName = type | str


class Registrations(dict[ClassOrName, Registered]):
    """Those of one registry at one moment. Registering makes a new one."""

    def find(self, cls: type) -> Registered | None:
        """The registration for exactly this class."""
        return next((handler for key, handler in self.items() if same_class(key, cls)), None)


def same_class(a: ClassOrName, b: ClassOrName) -> bool:
    """Whether two keys of registrations, each a class or a dotted name, mean the same class."""
    if isinstance(a, str) == isinstance(b, str):
        return a == b
    name, cls = (a, b) if isinstance(a, str) else (b, a)
    assert isinstance(name, str) and isinstance(cls, type)
    if name == object_state.full_name(cls):
        return True
    # A public alias, such as "my_package.Batch" for "my_package.data.Batch". The class exists, so nothing is imported.
    module, _, last = name.rpartition(".")
    return last == cls.__name__ and getattr(sys.modules.get(module), last, None) is cls


def make_routes(registrations: Registrations, integrations: Sequence[Integration]) -> Routes:
    """The routes for moving. Those for every other operation are its `.opening`."""
    opening = Routes(_Dispatch(registrations, integrations, moving=False).route)
    return Routes(_Dispatch(registrations, integrations, moving=True).route, opening)


class _Dispatch:
    """Unless it is for `moving`, it passes over functions and `.to` methods, which can do nothing else."""

    def __init__(self, registrations: Registrations, integrations: Sequence[Integration], moving: bool) -> None:
        self._registrations, self._integrations, self._moving = registrations, integrations, moving

    def route(self, cls: type) -> Route:
        route = (
            self._registration(cls)
            or self._shared_state(cls)
            or self._own_to(cls)
            or self._pytree(cls)
            or self._host_only(cls)
            or _shape(cls)
            or self._any_object(cls)
        )
        return route if self._moving else self._with_splitter(cls, route)

    def _with_splitter(self, cls: type, route: Route) -> Route:
        """Add a way of cutting, for a type whose samples are not simply the rows of its children."""
        if route is SHARED or isinstance(route.handler, user.UserHandler):
            return route
        splitters = [pair for integration in self._integrations for pair in integration.splitters.items()]
        wrap = next((wrap for base in cls.__mro__ for test, wrap in splitters if passes(base, test)), None)
        if wrap is None:
            return opened_by(Sliceable(route.handler)) if self._may_slice(cls, route) else route
        if route is TENSOR:
            return Route(Kind.TENSOR, route.name, wrap(TENSOR_ROWS))
        return opened_by(wrap(route.handler if route.kind is Kind.OPEN else Closed()))

    def _may_slice(self, cls: type, route: Route) -> bool:
        if route.kind is not Kind.OPEN or self._registration(cls) or issubclass(cls, Mapping | Sequence | Set):
            return False
        return object_state.definer(cls, "__getitem__") is not None

    def _registration(self, cls: type) -> Route | None:
        """The user's or a built-in one, for the nearest class in the MRO, unless a nearer class defines `.to`."""
        to_owner = user.owner_of_to(cls) if self._moving else None
        nearer_to = None
        for base in cls.__mro__:
            registered = self._registrations.find(base)
            if isinstance(registered, Handler):
                return _by_own_to(cls) if nearer_to else opened_by(_adapted(registered, cls))
            if registered is not None and self._moving and not nearer_to:
                return Route(Kind.FUNCTION, "registered function", call=user.call_function(registered))
            if route := self._built_in(cls, base):
                # A library's `.to` does not outrank our handler for that same library.
                return _by_own_to(cls) if nearer_to and library_of(nearer_to) != library_of(base) else route
            if base is to_owner:
                nearer_to = base
        return None

    def _built_in(self, cls: type, base: type) -> Route | None:
        if base is torch.Tensor or base is np.ndarray:
            return TENSOR if base is torch.Tensor else ARRAY
        if self._moving and passes(base, "torch.fx.proxy.Proxy"):  # what `symbolic_trace` passes for a tensor
            return TENSOR
        for integration in self._integrations:
            for test, make_handler in integration.handlers.items():
                if passes(base, test):
                    return opened_by(make_handler(cls))
        return None

    def _shared_state(self, cls: type) -> Route | None:
        tests = [test for integration in self._integrations for test in integration.shared]
        return SHARED if issubclass(cls, SHARED_TYPES) or _inherits_any(cls, tests) else None

    def _host_only(self, cls: type) -> Route | None:
        tests = [test for integration in self._integrations for test in integration.host_only]
        return VALUE if self._moving and _inherits_any(cls, tests) else None

    def _own_to(self, cls: type) -> Route | None:
        # A `.to` runs on a copy, and an object with `__del__` must not be copied.
        owns_resource = object_state.definer(cls, "__del__") and object_state.has_attributes(cls)
        return _by_own_to(cls) if self._moving and user.owner_of_to(cls) and not owns_resource else None

    def _pytree(self, cls: type) -> Route | None:
        found = (integration.pytree(cls) for integration in self._integrations if integration.pytree)
        return _opened_with_care(cls, next(filter(None, found), None))

    def _any_object(self, cls: type) -> Route:
        if issubclass(cls, VALUE_TYPES) or (issubclass(cls, TEXT_AND_NUMBERS) and not cls.__dictoffset__):
            return VALUE
        handler = plain_objects.PlainObject(cls) if object_state.has_attributes(cls) else None
        if route := _opened_with_care(cls, handler):
            return route
        can_move = user.owner_of_to(cls) or any(self._registrations.find(base) for base in cls.__mro__)
        return Route(Kind.OPAQUE, "opaque") if can_move else VALUE


def _inherits_any(cls: type, tests: Sequence[ClassTest]) -> bool:
    return any(passes(base, test) for base in cls.__mro__ for test in tests)


def _shape(cls: type) -> Route | None:
    if issubclass(cls, VALUE_TYPES + TEXT_AND_NUMBERS):
        return None
    handler = containers.container_handler(cls) or custom_collections.collection_handler(cls)
    return _opened_with_care(cls, handler or records.record_handler(cls))


def _opened_with_care(cls: type, handler: ExtendedHandler | None) -> Route | None:
    """The route for a handler that the user did not ask for, and that must not copy the owner of a resource."""
    if handler is None:
        return None
    return opened_by(plain_objects.Resource(handler) if object_state.definer(cls, "__del__") else handler)


def _adapted(handler: Handler[Any], cls: type) -> ExtendedHandler:
    return FieldsHandler(handler, cls) if isinstance(handler, Fields) else user.UserHandler(handler)


def _by_own_to(cls: type) -> Route:
    return Route(Kind.OWN_TO, "its own .to", call=user.call_own_to(cls))
