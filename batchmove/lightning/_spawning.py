"""How a module or a DataModule with the mixin is pickled, above all for a spawned process."""

import multiprocessing.context
import multiprocessing.reduction
from typing import Any

from batchmove._registry import SpawnRegistrations
from batchmove._spawn import Portable


class PortableModule(Portable):
    """Takes the default registry along when it is spawned, and refuses nothing that would work without the mixin."""

    def _batchmove_on_unpicklable(self, state: dict[str, Any]) -> None:
        if not _is_spawning():
            return  # it may be deepcopy, which can copy much that cannot be pickled
        try:
            multiprocessing.reduction.ForkingPickler.dumps(state)
        except Exception:
            super()._batchmove_on_unpicklable(state)

    def _batchmove_loaded_first(self) -> Any:
        return SpawnRegistrations() if _is_spawning() else None


def _is_spawning() -> bool:
    return multiprocessing.context.get_spawning_popen() is not None
