"""Read, copy and compare what Python stores for an object, without relying on its class.

A constructor may want arguments that are long gone, and a frozen class refuses `setattr`. So a copy is made as an empty
instance, whose items, `__dict__` and slots are filled in directly. An object is three things here: the `contents` of
the built-in container that it inherits from, if any; that container's `settings`; and its `attributes`.
"""

import contextlib
import copy
import inspect
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

from batchmove._core.class_caches import ClassCache
from batchmove._pickles import lasting

T = TypeVar("T")

CONTAINERS = (OrderedDict, defaultdict, dict, MappingProxyType, deque, list, tuple, set, frozenset)
IMMUTABLE = (tuple, frozenset, MappingProxyType)


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a fact about a class."""
    return ClassCache(function).__getitem__


def full_name(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__  # a spawned child's script
    return f"{module}.{cls.__qualname__}"


def definer(cls: type, name: str) -> type | None:
    """The class in the MRO that defines `name`. Unlike `hasattr`, no `__getattr__` can fool it."""
    return next((base for base in cls.__mro__ if name in vars(base)), None)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """From Python 3.14, `inspect.signature` evaluates annotations, which may name what only type checkers import."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters
    return inspect.signature(function).parameters


@per_class
def container_base(cls: type) -> Any:
    """The built-in container whose storage instances of `cls` have, if any."""
    return next((base for base in CONTAINERS if issubclass(cls, base)), None)


@per_class
def slots(cls: type) -> dict[str, MemberDescriptorType]:
    """The `__slots__` of the class and its bases, by their mangled names."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def has_attributes(cls: type) -> bool:
    return bool(cls.__dictoffset__ or slots(cls))


def attributes(obj: object) -> dict[str, Any]:
    """A new dict of the instance's `__dict__` and filled slots."""
    cls = type(obj)
    found = dict(obj.__dict__) if cls.__dictoffset__ and obj.__dict__ is not obj else {}
    for name, member in slots(cls).items():
        try:
            found[name] = member.__get__(obj)
        except AttributeError:
            continue
    return found


def assign(obj: T, values: Mapping[Any, Any]) -> T:
    """Set attributes, past any `__setattr__`. It returns `obj`."""
    members = slots(type(obj))
    for name, value in values.items():
        if name in members:
            members[name].__set__(obj, value)
        else:
            obj.__dict__[name] = value
    return obj


def contents(obj: Any) -> Any:
    """A container's items as a plain dict or list; `None` for any other object."""
    base = container_base(type(obj))
    if base is None:
        return None
    return dict(base.items(obj)) if issubclass(base, Mapping) else list(base.__iter__(obj))


def settings(obj: Any) -> dict[str, Any]:
    """What a container holds besides items and attributes."""
    found: dict[str, Any] = {}
    if isinstance(obj, defaultdict):
        found["default_factory"] = obj.default_factory
    if isinstance(obj, deque):
        found["maxlen"] = obj.maxlen
    if isinstance(obj, dict) and type(obj).__dictoffset__ and obj.__dict__ is obj:
        found["own_dict"] = True  # the `self.__dict__ = self` recipe
    return found


@lasting("blank")
def blank(cls: Any, options: Mapping[str, Any]) -> Any:
    """An empty instance of a mutable class. Raises `TypeError` for one with state hidden in C."""
    base = container_base(cls) or (SimpleNamespace if issubclass(cls, SimpleNamespace) else object)
    new = base.__new__(cls)
    if base is deque:
        deque.__init__(new, (), options.get("maxlen"))
    if "default_factory" in options:
        vars(defaultdict)["default_factory"].__set__(new, options["default_factory"])
    if options.get("own_dict"):
        object.__setattr__(new, "__dict__", new)
    return new


def fill(new: Any, items: Any, values: Mapping[Any, Any]) -> Any:
    """Give a blank instance its items and attributes."""
    base = container_base(type(new))
    if base is OrderedDict:
        for key, value in items.items():
            base.__setitem__(new, key, value)
    elif base in (list, deque):
        base.extend(new, items)
    elif base is not None:
        base.update(new, items)
    return assign(new, values)


@lasting("make")
def make(cls: Any, options: Mapping[str, Any], items: Any, values: Mapping[Any, Any]) -> Any:
    """An instance of any container class, from its settings, its items and its attributes."""
    base = container_base(cls)
    if base not in IMMUTABLE:
        return fill(blank(cls, options), items, values)
    if base is MappingProxyType or definer(cls, "n_sequence_fields"):  # C types, such as torch.return_types
        return cls(items)
    return assign(base.__new__(cls, items), values)


def remake(obj: T, items: Any, values: Mapping[Any, Any] | None = None) -> T:
    """A container like `obj` with these items. It has the attributes of `obj`, unless `values` gives others."""
    return make(type(obj), settings(obj), items, attributes(obj) if values is None else values)  # type: ignore[no-any-return]


def shell(obj: T) -> T:
    """An instance like `obj`, to be filled."""
    try:
        new: T = blank(type(obj), settings(obj))
    except TypeError:
        new = copy.copy(obj)  # only the class knows how to copy its C state
        if new is obj:
            raise
    return new


def clone(obj: T, **changes: Any) -> T:
    """A shallow copy of an object that is no container, with some attributes replaced."""
    return assign(shell(obj), attributes(obj) | changes)


# Comparing


def all_equal(values: Sequence[Any]) -> bool:
    """Whether keeping only one of the values loses nothing, as `concat` keeps one `"rate": 0.5` for all the shards.

    Python's `==` cannot say: it gives no plain answer for tensors, denies that NaN is NaN, and compares most objects by
    identity.
    """
    return all(_equal(values[0], value) for value in values[1:])


def _equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        has_no_values = a.is_meta or b.is_meta
        return a.shape == b.shape and (has_no_values or _same_values(a.to_dense().cpu(), b.to_dense().cpu()))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and _same_values(a, b)
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    try:
        compares_by_identity = type(a) is type(b) and definer(type(a), "__eq__") is object
        if compares_by_identity and not callable(a):
            return bool(attributes(a)) and _equal(attributes(a), attributes(b))
        return bool(a.equals(b) if hasattr(type(a), "equals") else a == b or (a != a and b != b))
    except Exception:  # its `==` gives something that is neither true nor false
        return False


def _same_values(a: Any, b: Any) -> bool:
    """NaN equals NaN here."""
    return bool(((a == b) | ((a != a) & (b != b))).all())


@contextlib.contextmanager
def with_attribute(obj: Any, name: str, value: Any) -> Iterator[None]:
    """The attribute has this value until the end of the `with`."""
    before = getattr(obj, name)
    setattr(obj, name, value)
    try:
        yield
    finally:
        setattr(obj, name, before)
