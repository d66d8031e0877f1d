"""What we learn about a class is cached, and a cache keeps the class alive.

That is harmless until a program makes a class for each batch, whose methods hold that batch's tensors:

    def collate(samples):
        images = torch.stack(samples)
        class Batch:
            def __len__(self): return len(images)

So whenever a few more of such local classes have come, all caches forget theirs. Those still in use are learnt again.
"""

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_FEW = 8
_HEAP_TYPE = 1 << 9  # the flag of a class that was made at run time
_CACHES: "weakref.WeakValueDictionary[int, ClassCache[Any]]" = weakref.WeakValueDictionary()
_LOCAL_CLASSES: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
_ARRIVALS = itertools.count(1)


class ClassCache(dict[type, T]):
    """`cache[cls]` is `learn(cls)`, which is called once."""

    def __init__(self, learn: Callable[[Any], T]) -> None:
        self._learn = learn
        _CACHES[id(self)] = self

    def __missing__(self, cls: type) -> T:
        if id(cls) not in _LOCAL_CLASSES and _is_local(cls):
            _LOCAL_CLASSES[id(cls)] = cls
            if next(_ARRIVALS) % _FEW == 0:
                _forget_local_classes()
        fact = self[cls] = self._learn(cls)
        return fact

    def forget(self, cls: type) -> None:
        self.pop(cls, None)


def _is_local(cls: type) -> bool:
    """Whether it was made at run time, and its module does not hold it."""
    holder: Any = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        holder = getattr(holder, "__dict__", {}).get(name)
    return holder is not cls and bool(cls.__flags__ & _HEAP_TYPE)


def _forget_local_classes() -> None:
    for reference in _CACHES.valuerefs():
        if (cache := reference()) is not None:
            for cls in [cls for cls in list(cache) if id(cls) in _LOCAL_CLASSES]:
                cache.forget(cls)
