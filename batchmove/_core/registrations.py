"""Users' registrations, by class or by dotted name."""

import sys
from collections.abc import Callable
from typing import Any

from batchmove._core import object_state
from batchmove._core.handler import Handler

Registered = Handler[Any] | Callable[[Any, Any], Any]
Key = type | str


class Registrations(dict[Key, Registered]):
    """Those of one registry at one moment. Registering makes a new one."""

    def find(self, cls: type) -> Registered | None:
        """The registration for exactly this class."""
        return next((handler for key, handler in self.items() if same_class(key, cls)), None)


def same_class(a: Key, b: Key) -> bool:
    if isinstance(a, str) == isinstance(b, str):
        return a == b
    name, cls = (a, b) if isinstance(a, str) else (b, a)
    assert isinstance(name, str) and isinstance(cls, type)
    if name == object_state.full_name(cls):
        return True
    # A public alias, such as "my_package.Batch" for "my_package.data.Batch". The class exists, so nothing is imported.
    module, _, last = name.rpartition(".")
    return last == cls.__name__ and getattr(sys.modules.get(module), last, None) is cls
