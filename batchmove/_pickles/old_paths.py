"""Stand-ins for the private modules that the pickles of release 0.1 name, and that have since gone.

A checkpoint from then may hold a `batchmove._ops.mover.Mover`. pickle imports that module and asks it for the name, so
`sys.modules` gets an empty module by each old path, which answers with today's class.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_LASTING = "batchmove._pickles."

# For each old module, what its names are called now.
MOVED = {
    "_anatomy": {"blank": _LASTING + "blank", "make": _LASTING + "make"},
    "_errors": {"UsageError": _LASTING + "UsageError", "Refusal": _LASTING + "Refusal"},
    "_handler": {"Fields": "batchmove.Fields", "Handler": "batchmove.Handler"},
    "_legacy": {"DatasetView": _LASTING + "DatasetView"},
    "_loaders.collate": {"PackedCollate": "batchmove.PackedCollate"},
    "_loaders.iterable": {"IterableLoader": "batchmove.IterableLoader"},
    "_loaders.ranks": {"Placement": _LASTING + "Placement"},
    "_loaders.position": dict.fromkeys(("Cursor", "Position"), "batchmove._pickles.migrations.OldPosition"),
    "_loaders.torchtext": {"TorchtextLoader": "batchmove.TorchtextLoader"},
    "_ops": {},
    "_ops.functions": {
        name: f"batchmove.{name}" for name in ("batch_size", "concat", "gather", "move", "pin", "scatter", "split")
    },
    "_ops.mover": {"Mover": "batchmove.Mover", "_rebuilt": _LASTING + "make_mover"},
    "_pickling": {
        "_fill": _LASTING + "fill",
        "_merge": _LASTING + "merge",
        "_resume_pass": _LASTING + "resume_pass",
        "_set_state": _LASTING + "set_state",
        "_unseal": _LASTING + "unseal",
    },
    "_rules": {"Pattern": _LASTING + "Pattern"},
}


class _OldModule(ModuleType):
    """Imports nothing until a pickle asks it for a name."""

    def __getattr__(self, name: str) -> Any:
        path = MOVED[self.__name__.removeprefix("batchmove.")].get(name)
        if path is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = path.rpartition(".")
        return getattr(importlib.import_module(module), new_name)


def with_old_names(*things: Any) -> list[Any]:
    """For `add_safe_globals`: each thing, and a pair of it and each path that release 0.1 had for it."""
    by_path = {f"{thing.__module__}.{thing.__qualname__}": thing for thing in things}
    moves = ((f"batchmove.{module}.{name}", new) for module, names in MOVED.items() for name, new in names.items())
    return [*things, *((by_path[new], old) for old, new in moves if new in by_path)]


def install() -> None:
    for name in MOVED:
        sys.modules.setdefault(f"batchmove.{name}", _OldModule(f"batchmove.{name}"))
