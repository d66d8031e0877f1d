"""`DistributedDataParallel`, with the input move done by the handlers.

torch's own input move knows no `keep` or `dtype` rule, and would move the lengths that must stay on the host. This
class makes the move itself, and turns torch's off.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from batchmove._mover import Mover, checked_mover, move_rules
from batchmove._parallel.arguments import Call, as_batch, as_call
from batchmove._pickles import public
from batchmove._torch_compat import hidden_from_dynamo


def without_input_move(ddp: nn.parallel.DistributedDataParallel, prepare: Callable[..., Any], call: Call) -> Any:
    """Run DDP's `_pre_forward`, which moves the inputs unless `device_ids` is empty. Nothing else there reads it."""
    state = vars(ddp)
    device_ids, state["device_ids"] = state["device_ids"], None
    try:
        return prepare(*call[0], **call[1])
    finally:
        state["device_ids"] = device_ids


@public
class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """`torch.nn.parallel.DistributedDataParallel` whose input move is batchmove's.

    As in torch, inputs are moved only when `device_ids` is given; `dtype` rules hold either way.

    Args:
        module: The module to train on every rank.
        *args: Those of torch's class.
        mover: The rules for the inputs. Patterns start at each argument; a keyword argument is under its name.
        **kwargs: Those of torch's class, such as `device_ids`.

    Raises:
        BatchMoveError: If `mover` is not a `Mover`. A call raises it if the inputs cannot be moved.
    """

    def __init__(self, module: nn.Module, *args: Any, mover: Mover | None = None, **kwargs: Any) -> None:
        checked = checked_mover("mover", mover)
        super().__init__(module, *args, **kwargs)
        self.mover = checked

    @hidden_from_dynamo
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        batch = as_batch(inputs, kwargs)
        if self.device_ids:
            batch = self.mover.move(batch, torch.device(self.device_type, self.device_ids[0]))
        else:
            batch = move_rules(self.mover).cast(batch)
        return without_input_move(self, super()._pre_forward, as_call(batch))
