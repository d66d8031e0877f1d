"""A `.to` may change anything that its object refers to, so it gets a `Shield`: a copy of all that it can reach.

`copy.deepcopy` would copy the tensors too, and run the class's code. This copies only containers and objects.
"""

from collections.abc import Mapping
from typing import Any

from batchmove._core.walk import HUGE
from batchmove._move.own_to.layouts import LAYOUTS, LEAVES, PLAIN_OBJECT, ClassLayout, only_leaves
from batchmove._move.own_to.tripwire import Alarm, Tripwire

_FEW = 1000
"""A container with no more items than this is always copied."""
_ITEMS_PER_OBJECT = 16
"""A larger one is left out if it has this many times more items than the budget has objects."""

_new, _set = object.__new__, object.__setattr__


class Shield(Alarm):
    """`make` copies containers and objects, around the same tensors, values and shared state.

    The nearest objects are copied first, and at most `budget` of them, so a sample that points at the next one
    does not bring its whole corpus. A `Tripwire` takes the place of each part that is left out.
    """

    huge: tuple[Any, ...] = ()
    """Containers of very many plain values, such as a vocabulary. They were copied all the same."""

    def __init__(self, budget: int) -> None:
        self.copies: dict[int, Any] = {}
        """By the id of the original. A part that needs no copy stands for itself."""
        self.originals: dict[int, Any] = {}
        """By the id of the copy, or of the tripwire."""
        self.left_out: list[Any] = []
        self._budget = self._objects_left = budget
        self._unfinished: list[Any] = []  # copies that still hold the original's parts

    def make(self, obj: Any) -> Any:
        # This loop and `_copy_of` run on every step, so they deal with the commonest types themselves.
        copy_of = self._copy_of
        root = copy_of(obj)
        for new in self._unfinished:  # it grows meanwhile
            cls = type(new)
            if cls is not dict and cls is not list:
                LAYOUTS[cls].swap_in_place(new, copy_of)
                continue
            for key, part in new.items() if cls is dict else enumerate(new):
                cls = type(part)
                if cls not in LEAVES and not (cls is tuple and only_leaves(map(type, part))):
                    new[key] = copy_of(part)
        return root

    def _copy_of(self, old: Any) -> Any:
        ident, cls = id(old), type(old)
        if ident in self.copies:
            return self.copies[ident]
        if cls is list and len(old) <= _FEW:
            new = old.copy()
            if not only_leaves(map(type, old)):
                self._unfinished.append(new)
        elif cls is dict and len(old) <= _FEW and only_leaves(map(type, old)):
            self._unfinished.append(new := old.copy())
        elif (layout := LAYOUTS[cls]) is PLAIN_OBJECT and self._objects_left > 0:
            self._objects_left -= 1
            _set(new := _new(cls), "__dict__", state := old.__dict__.copy())
            self._unfinished.append(state)
        elif layout.is_leaf:
            return old
        else:
            new = self._leave_out(old) if self._is_too_much(old, layout) else self._copy_by_layout(old, layout)
        self.copies[ident] = new
        self.originals[id(new)] = old
        return new

    def _copy_by_layout(self, old: Any, layout: ClassLayout) -> Any:
        if layout.is_pointer and id(layout.parts(old)[0]) not in self.copies:
            return old
        new = layout.remade(layout.copy(old), self._copy_of) if layout.is_frozen else layout.copy(old)
        if type(new) is dict:
            self.copies[id(old)] = new
            layout.swap_in_place(new, self._copy_of)  # now, because the loop in `make` does not swap keys
        elif new is not old:
            self._unfinished.append(new)
        return new

    def _is_too_much(self, old: Any, layout: ClassLayout) -> bool:
        if layout.base is None:
            self._objects_left -= not layout.is_pointer
            return self._objects_left < 0 and not layout.is_pointer
        length = layout.base.__len__(old)
        if length <= _FEW or not self.copies:
            return False
        items = layout.base.values(old) if issubclass(layout.base, Mapping) else layout.base.__iter__(old)
        if LAYOUTS[type(next(iter(items)))].is_leaf:
            self.huge += (old,) if length > HUGE else ()
            return False
        return bool(length > self._budget * _ITEMS_PER_OBJECT)  # such as a corpus's list of all its samples

    def _leave_out(self, old: Any) -> Tripwire:
        self.left_out.append(old)
        return Tripwire(old, self)
