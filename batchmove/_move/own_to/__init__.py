"""Call a class's own `.to` so that it cannot change the caller's object, even if it works in place."""

from typing import Any

from batchmove._move.own_to import calling, restore, shield
from batchmove._move.own_to.calling import call_shielded, moved_in_a_trial, reach_of

__all__ = ["Shield", "call_shielded", "moved_in_a_trial", "reach_of"]


class Shield:
    """A copy with no bound, for callers that do not use `call_shielded`."""

    def __init__(self, obj: Any) -> None:
        self._obj, self._shield = obj, shield.Shield(1 << 60)
        self.copy = self._shield.make(obj)
        self.large_parts = calling.locate_huge(obj, self._shield) if self._shield.huge else []

    def restore(self, result: Any) -> Any:
        return restore.restore(result, self._obj, self._shield)
