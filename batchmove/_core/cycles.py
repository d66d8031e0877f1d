"""Copying a batch in which an object can be reached from its own children.

In `batch["me"] = batch`, the copy must point at the copy, which does not exist yet when its children are made.
So the children get an empty stand-in, and that is filled in afterwards.
"""

from collections.abc import Hashable
from typing import Any

from batchmove._core import object_state
from batchmove._core.handler import ExtendedHandler


def can_fill_later(obj: Any) -> bool:
    return object_state.container_base(type(obj)) not in object_state.IMMUTABLE


class StandIns(dict[Hashable, Any]):
    """The copies that children already point at, by any key that tells the copies apart."""

    def point_at(self, key: Hashable, obj: Any) -> Any:
        """What a child should hold in place of its ancestor `obj`."""
        if key not in self:
            self[key] = object_state.shell(obj)
        return self[key]

    def close(self, key: Hashable, handler: ExtendedHandler, rebuilt: Any) -> Any:
        """The finished copy: the stand-in, filled from `rebuilt`, if any child points at one."""
        if key not in self:
            return rebuilt
        stand_in = self.pop(key)
        if can_fill_later(stand_in):
            handler.rebuild_into(stand_in, rebuilt)
        return stand_in


class Cycles:
    """Finds out which cycles need copying, for a walk that copies only what changes.

    A cycle with no moved tensor in it is left as it is. So the walk first takes every ancestor that is pointed
    at to be unchanged. If one does change, it goes into `changing`, and the walk makes another pass.
    """

    def __init__(self) -> None:
        self.stand_ins = StandIns()
        self.changing: set[int] = set()
        self.between: dict[int, set[int]] = {}
        """For each ancestor that is taken to be unchanged, the objects on the way down to what points at it."""

    def found_changing(self, ident: int) -> None:
        pending = [ident]
        while pending:
            self.changing.add(pending[-1])
            pending += self.between.pop(pending.pop(), ())
