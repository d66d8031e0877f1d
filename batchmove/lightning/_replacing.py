"""Replace a method on one object, for a while.

Lightning has no hook for much of what the mixin does, and users often override the hooks that it has without
calling `super()`. So methods are replaced on instances, never on a class, and put back afterwards.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any


class Replacement:
    """Until `undo`, `obj.name(...)` calls `wrapper(original, ...)`."""

    def __init__(self, obj: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._obj, self._name, self._wrapper = obj, name, wrapper
        self._original = getattr(obj, name)
        self.__wrapped__ = inspect.unwrap(self._original)  # Lightning reads the code and the signature from there
        # Not through `vars(obj)`, which would slow every attribute of the object.
        self._inherited = getattr(self._original, "__func__", self) is getattr(type(obj), name, None)
        setattr(obj, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def undo(self) -> None:
        if getattr(self._obj, self._name) is not self:  # someone has replaced it in turn, and may go on calling us
            self._wrapper = lambda original, *args, **kwargs: original(*args, **kwargs)
        elif self._inherited:
            delattr(self._obj, self._name)
        else:
            setattr(self._obj, self._name, self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the object, such as the Trainer in a deep copy of a DataModule, gets the real method."""
        if self._inherited:
            return functools.partial, (getattr(type(self._obj), self._name), self._obj)
        return functools.partial, (self._original,)
