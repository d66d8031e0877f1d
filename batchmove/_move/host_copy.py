"""The walk that copies what stays on the host, for a source that refills its buffers while we read ahead.

Such a source writes the next batch into the tensors of the last. A batch that is held for later must therefore have
copies of its own.
"""

from typing import Any

import numpy as np
import torch

from batchmove._core.patterns import Rule
from batchmove._core.routes import Route, Routes
from batchmove._core.walk import HUGE, Walk
from batchmove._handlers.tensor_subclasses import with_state_of

_LONGEST = 1024
"""Items in a container, above which it is taken for a table such as a vocabulary, and not for part of the batch."""
_DEEPEST = 16


class _TooLarge(Exception):
    pass


def copy_of(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A clone with the same type and attributes. A Parameter is the model's, and no buffer of the source's."""
    return tensor if isinstance(tensor, torch.nn.Parameter) else with_state_of(tensor, tensor.clone())


def _copy_of_array(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A file that is mapped for reading cannot be refilled, and may be larger than memory."""
    return array if isinstance(array, np.memmap) and array.mode == "r" else array.copy(order="K")


class HostCopy(Walk):
    """One for each batch, so that a tensor which appears in two parts has one copy."""

    verb = "copy"

    def __init__(self, routes: Routes) -> None:
        super().__init__(routes.opening, copy_of)
        self._parts: list[Any] = []  # so that no other object takes an id that the walk remembers

    def of(self, part: Any) -> Any:
        """`part` around copies of its tensors and arrays. One that leads to a whole corpus is returned as it is."""
        self._parts.append(part)
        self.items_seen = 0
        try:
            return self.run(part, None)
        except _TooLarge:
            self._trail.clear()
            return part

    def open(self, obj: Any, route: Route, rule: Rule | None, ident: int) -> Any:
        if isinstance(obj, dict | list | tuple | set) and len(obj) > _LONGEST:
            return obj
        if self.items_seen > HUGE or len(self._trail) > _DEEPEST:
            raise _TooLarge
        return super().open(obj, route, rule, ident)

    def leave(self, obj: Any) -> Any:
        """An array, or what a type's own rule keeps, such as the `batch_sizes` of a `PackedSequence`."""
        return _copy_of_array(obj) if isinstance(obj, np.ndarray) else self.visit(obj, self.routes[type(obj)], None)

    def left_behind(self, reason: str) -> None:
        """It was meant to stay."""
