"""A CUDA graph reads its inputs from the addresses that they had at its capture, but a move makes new tensors.

`StaticBatch` copies each batch, of any type, into the same ones. `outline.py` finds which of a batch's tensors belongs
in which, and `fixed_tensors.py` owns them and fills them. `computed.py` does the same for what a handler computes.
"""

import contextlib
from typing import Any, Generic, NoReturn, TypeVar

from batchmove import _torch_compat
from batchmove._core.errors import BatchMoveError, UsageError
from batchmove._core.operations import operation
from batchmove._core.paths import Path
from batchmove._core.routes import SharedState
from batchmove._move import devices
from batchmove._move.devices import DeviceLike
from batchmove._mover import Mover, checked_mover, move_rules
from batchmove._pickles import public
from batchmove._static_batch.computed import ComputedTensors
from batchmove._static_batch.fixed_tensors import FixedTensors
from batchmove._static_batch.outline import Outline, Rebuilding

T = TypeVar("T")
_NOTHING_TO_UNDO = contextlib.nullcontext()


def _refuse_tracing() -> None:
    if _torch_compat.is_traced():
        raise BatchMoveError("a StaticBatch cannot be traced. Make and load it outside, and pass in what load returns.")


@public
class StaticBatch(SharedState, Generic[T]):
    """Fixed tensors on a device, which each batch is copied into.

    Args:
        example: A batch with the structure, shapes and dtypes of all that will follow.
        device: Where the tensors are.
        mover: The `keep` and `dtype` rules.

    Raises:
        BatchMoveError: If the example cannot be held in fixed tensors, or if the call is being traced.

    >>> import torch
    >>> static = StaticBatch({"x": torch.zeros(2), "name": "example"}, "cpu")
    >>> first = static.load({"x": torch.ones(2), "name": "a"})
    >>> second = static.load({"x": torch.full((2,), 2.0), "name": "b"})
    >>> second, second["x"] is first["x"]
    ({'x': tensor([2., 2.]), 'name': 'b'}, True)
    """

    def __init__(self, example: T, device: DeviceLike, *, mover: Mover | None = None) -> None:
        _refuse_tracing()
        rules, target = move_rules(checked_mover("mover", mover)), devices.target(device)

        def call(part: Any, path: Path) -> Any:
            return rules.run(rules.walk_to(target.device, path), part, path)

        rules.check_without_moving(example, target.device)
        self._outline = Outline(example, rules.routes, rules.rule, call, target.device)
        self._fixed = FixedTensors(self._outline.slots, target)
        self._computed = ComputedTensors(self._fixed, target)
        self._outline.slots.clear()
        self.load(example)

    @operation("StaticBatch.load")
    def load(self, batch: T) -> T:
        """Copy a batch into the fixed tensors, in the order of the caller's stream.

        Args:
            batch: One with the example's structure, shapes and dtypes.

        Returns:
            The batch on the device. Its tensors are the same each time, and its other values are the new batch's.

        Raises:
            BatchMoveError: If the structure, a shape or a dtype is not the example's. Nothing is changed then.
        """
        _refuse_tracing()
        found, opened = self._outline.open(batch)
        with self._computed.undone_on_error() if self._outline.computes else _NOTHING_TO_UNDO:
            self._fixed.fill(found)
            loaded: T = Rebuilding(opened, self._fixed.tensors, self._computed.fix).batch()
        return loaded

    def __reduce__(self) -> NoReturn:
        raise UsageError("a StaticBatch stands for addresses in this process, so it cannot be pickled or copied.")
