"""Recognise torchtext's classes by name, without importing it."""

from typing import Any

from batchmove._core import object_state


def torchtext_kind(cls: type) -> set[str]:
    """The names of the legacy torchtext classes that `cls` is or inherits from."""
    homes = ("torchtext.data.", "torchtext.legacy.", "torchtext.vocab")
    return {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith(homes)}


def stock_class(obj: Any, name: str) -> Any:
    """torchtext's own class of that name among the bases of `obj`, if any."""
    bases = type(obj).__mro__
    return next((b for b in bases if b.__name__ == name and b.__module__.startswith("torchtext.")), None)


def is_stock(obj: Any, *methods: str) -> bool:
    owners = (object_state.definer(type(obj), method) for method in methods)
    return vars(obj).keys().isdisjoint(methods) and all(o and o.__module__.startswith("torchtext.") for o in owners)
