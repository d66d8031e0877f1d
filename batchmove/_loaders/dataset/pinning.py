"""With `pin_memory=True`, a batch must still arrive when no more memory can be pinned, as under WSL2.

A DataLoader would raise the driver's error. But it lets any object pin itself, so our batches come wrapped in one that
does as torch would, and goes on without.
"""

from collections.abc import Callable
from typing import Any

from batchmove._move import pinned
from batchmove._torch_compat import pin_as_dataloader


class ToPin:
    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def pin_memory(self) -> Any:
        try:
            return pin_as_dataloader(self.batch)
        except RuntimeError as error:
            if not pinned.is_exhausted(error):
                raise
        return self.batch


def collate_to_pin(collate_fn: Callable[[Any], Any], samples: Any) -> ToPin:
    return ToPin(collate_fn(samples))
