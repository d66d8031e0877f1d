"""Ask the integrations about an object that is being pickled. No other file here knows of any library."""

from types import GeneratorType
from typing import Any

from batchmove._core import object_state
from batchmove._core.integration import PicklingHelp, Resumption
from batchmove._integrations import INTEGRATIONS

_HELP = [integration.pickling for integration in INTEGRATIONS if integration.pickling]


@object_state.per_class
def _help_for(cls: type) -> PicklingHelp | None:
    return next((library for library in _HELP if library.needs_help(cls)), None)


def needs_help(cls: type) -> bool:
    return _help_for(cls) is not None


def is_shared(cls: type) -> bool:
    return any(library.is_shared(cls) for library in _HELP)


def state_of(obj: Any) -> Any:
    """The attributes to pickle."""
    library = _help_for(type(obj))
    return object_state.attributes(obj) if library is None else library.state_of(obj)


def resumption(obj: Any) -> Resumption | None:
    """How to copy `obj`, if it is a running generator that some library knows."""
    if type(obj) is not GeneratorType:
        return None
    return next(filter(None, (library.resumption(obj) for library in _HELP)), None)
