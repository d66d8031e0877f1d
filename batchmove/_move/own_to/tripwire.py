"""Nobody knows beforehand how much of its object a `.to` uses, and the object may be too large to copy whole.

So a `Tripwire` stands in for each part that was not copied, and stops whatever tries to use it.
"""

import builtins
import copy
import operator
from collections.abc import Callable
from typing import Any


class Tripped(BaseException):
    """No `Exception`, so that a `.to` with `except Exception` does not take it for one of its own."""


class Alarm:
    """What the tripwires of one copy report to."""

    is_armed = True
    went_off = False
    """It stays set even if a bare `except` hides the exception."""


class Tripwire:
    """Even `isinstance` trips it. So a `.to` that ends without tripping any has done what it would on a whole copy.

    Once the alarm is disarmed, it passes each use on to the original, in case a closure has kept it.
    """

    def __init__(self, original: Any, alarm: Alarm) -> None:
        object.__setattr__(self, "wiring", (original, alarm))

    def __hash__(self) -> int:
        """It does not trip, so that the copy of a set can hold it."""
        return hash(object.__getattribute__(self, "wiring")[0])

    def to(self, device: Any) -> Any:
        """Never reached. It is here so that a `.to` that hands its parts to `move` trips the wire too."""


def _tripping(operation: Callable[..., Any]) -> Callable[..., Any]:
    def use(wire: Tripwire, *arguments: Any, **keywords: Any) -> Any:
        original, alarm = object.__getattribute__(wire, "wiring")
        if alarm.is_armed:
            alarm.went_off = True
            raise Tripped
        return operation(original, *arguments, **keywords)

    return use


# Python looks special methods up on the class, without `__getattribute__`, so each needs a wire of its own.
_BUILT_INS = ["setattr", "delattr", "bool", "len", "iter", "reversed", "repr", "str"]
_OPERATORS = ["eq", "ne", "lt", "gt", "contains", "getitem", "setitem", "delitem", "call"]
_OPERATIONS = {name: getattr(builtins if name in _BUILT_INS else operator, name) for name in _BUILT_INS + _OPERATORS}
_OPERATIONS.update(getattribute=getattr, copy=copy.copy)
for _name, _operation in _OPERATIONS.items():
    setattr(Tripwire, f"__{_name}__", _tripping(_operation))
