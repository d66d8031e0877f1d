"""For each class, how its instances refer to other objects, and how to copy one exactly.

Handlers are no use here: they show the data of a batch, and a `.to` may read any state. So an object is taken as
Python stores it, and none of its methods runs, unless it has state in C that only `copy.copy` can reach.
"""

import weakref
from collections.abc import Callable, Container, Sequence
from types import MethodType
from typing import Any

from batchmove._core import object_state
from batchmove._core.class_caches import ClassCache
from batchmove._core.routes import Kind
from batchmove._handlers.storage import STORAGE_ROUTES
from batchmove._integrations import BUILT_IN_ROUTES
from batchmove._move.own_to.tripwire import Tripwire

Swap = Callable[[Any], Any]
"""Gives what should stand in place of a part, which may be the part itself."""

LEAVES: set[type] = set()
"""The classes seen so far that are never copied: tensors, values and shared state."""
only_leaves = LEAVES.issuperset


class ClassLayout:
    """The general case: any mix of a built-in container, `__dict__` and slots."""

    is_leaf = False
    is_frozen = False
    """Whether the items can be replaced only by making a new instance."""
    is_pointer = False
    """Whether its one part is something that it points at, and does not own."""
    may_move_unseen = False
    """Whether it has a `.to` and state in C, so that looking at its parts does not show whether it has moved."""

    def __init__(self, base: Any = None) -> None:
        self.base = base
        """The built-in container that it is, if any."""
        if base in object_state.IMMUTABLE:
            self.is_frozen = True

    def parts(self, obj: Any) -> Sequence[Any]:
        """All that it refers to, keys and attribute names included."""
        items, values = object_state.contents(obj) or [], object_state.attributes(obj)
        return [*items, *(items.values() if isinstance(items, dict) else ()), *values, *values.values()]

    def copy(self, obj: Any) -> Any:
        """A shallow copy, or `obj` itself if there can be none."""
        if self.base is not None:
            return _with_items(obj, object_state.contents(obj))
        try:
            return object_state.clone(obj)
        except Exception:
            return obj

    def remade(self, obj: Any, swap: Swap, fixed: Container[type] = LEAVES) -> Any:
        """For a frozen object: one with its items swapped, or `obj` itself if none changes."""
        items = _swapped(object_state.contents(obj), swap, fixed)
        return obj if items is None else _with_items(obj, items)

    def swap_in_place(self, obj: Any, swap: Swap, fixed: Container[type] = LEAVES) -> None:
        if (
            self.base is not None
            and not self.is_frozen
            and (items := _swapped(object_state.contents(obj), swap, fixed))
        ):
            self.base.clear(obj)
            object_state.fill(obj, items, {})
        if values := _swapped(object_state.attributes(obj), swap, fixed):
            object_state.assign(obj, values)


def _with_items(obj: Any, items: Any) -> Any:
    return object_state.make(type(obj), object_state.settings(obj), items, object_state.attributes(obj))


def _swapped(items: Any, swap: Swap, fixed: Container[type]) -> Any:
    """A plain list or dict with its parts swapped, but for those of `fixed` types; or `None` if none changes."""
    old = [*items, *items.values()] if isinstance(items, dict) else items
    new = [part if type(part) in fixed else swap(part) for part in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return None
    return dict(zip(new[: len(items)], new[len(items) :], strict=True)) if isinstance(items, dict) else new


class _PlainLayout(ClassLayout):
    """A list, a dict or a tuple, and no subclass."""

    def parts(self, obj: Any) -> Sequence[Any]:
        return [*obj, *obj.values()] if self.base is dict else obj

    def copy(self, obj: Any) -> Any:
        return self.base(obj)


class _PlainObjectLayout(ClassLayout):
    """Nothing but its `__dict__`."""

    def parts(self, obj: Any) -> Sequence[Any]:
        return [*obj.__dict__, *obj.__dict__.values()]


class _Uncopied(ClassLayout):
    """Never copied, and never looked into."""

    def parts(self, obj: Any) -> Sequence[Any]:
        return ()

    def copy(self, obj: Any) -> Any:
        return obj

    def swap_in_place(self, obj: Any, swap: Swap, fixed: Container[type] = LEAVES) -> None:
        pass


class _Leaf(_Uncopied):
    is_leaf = True


class _Pointer(_Uncopied):
    """A weak reference or a bound method. In the copy of `self.callback = self.move`, it must point at the copy."""

    is_pointer = is_frozen = True

    def parts(self, obj: Any) -> Sequence[Any]:
        return [obj.__self__ if type(obj) is MethodType else obj()]

    def remade(self, obj: Any, swap: Swap, fixed: Container[type] = LEAVES) -> Any:
        (old,) = self.parts(obj)
        if (new := swap(old)) is old:
            return obj
        return MethodType(obj.__func__, new) if type(obj) is MethodType else weakref.ref(new)


PLAIN_OBJECT = _PlainObjectLayout()
_FIXED: dict[type, ClassLayout] = {cls: _PlainLayout(cls) for cls in (list, dict, tuple)}
_FIXED |= {Tripwire: _Uncopied(), MethodType: _Pointer(), weakref.ref: _Pointer()}


def _layout_of(cls: Any) -> ClassLayout:
    if cls in _FIXED:
        return _FIXED[cls]
    if STORAGE_ROUTES[cls].kind is not Kind.OPEN or BUILT_IN_ROUTES[cls].kind is Kind.SHARED:
        return _Leaf()
    layout = ClassLayout(object_state.container_base(cls))
    if layout.base is not None:
        return layout
    try:
        object_state.blank(cls, {})
    except TypeError:
        layout.may_move_unseen = object_state.definer(cls, "to") is not None
        return layout
    is_plain = cls.__new__ is object.__new__ and not object_state.slots(cls)
    return PLAIN_OBJECT if is_plain else layout


class _Layouts(ClassCache[ClassLayout]):
    def __missing__(self, cls: type) -> ClassLayout:
        layout = super().__missing__(cls)
        if layout.is_leaf:
            LEAVES.add(cls)
        return layout

    def forget(self, cls: type) -> None:
        super().forget(cls)
        LEAVES.discard(cls)


LAYOUTS = _Layouts(_layout_of)
