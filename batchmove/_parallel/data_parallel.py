"""`DataParallel`, with scatter and gather done by the handlers.

torch's own scatter cuts only the tensors in tuples, lists and dicts. Every replica would get the whole of a dataclass,
and of a list of captions.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from batchmove._mover import (
    DimsRules,
    Mover,
    checked_mover,
    gather_outputs,
    move_rules,
    move_shard,
    new_reader,
    options_of,
)
from batchmove._parallel.arguments import as_batch, as_call, by_position, rules_name_positions
from batchmove._pickles import public
from batchmove._split.operations import split_arguments
from batchmove._split.reader import Reader

M = TypeVar("M", bound=nn.Module)

_scattered = threading.local()  # from scatter to gather, within one forward

# Each wrapper's own memory of how lists were read. It is kept here so that it is never pickled or saved.
_READERS: weakref.WeakKeyDictionary[nn.Module, tuple[Mover, Reader]] = weakref.WeakKeyDictionary()


@public
class DataParallel(nn.DataParallel[M]):
    """`torch.nn.DataParallel` for any batch type.

    Args:
        module: The module to run on each device.
        device_ids: The devices, as in torch. By default, all of them.
        output_device: Where the outputs are gathered. By default, the first device.
        dim: The batch axis of the inputs and outputs for which no rule gives one.
        mover: The rules for the inputs. Patterns start at each argument; a keyword argument is under its name. Its
            `pad` option is for the outputs.
        output_dims: `dims` for the outputs.

    Raises:
        BatchMoveError: If `mover` or `output_dims` is not valid. A call raises it if the inputs cannot be split, or the
            outputs gathered.
    """

    def __init__(
        self,
        module: M,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        *,
        mover: Mover | None = None,
        output_dims: DimsRules = None,
    ) -> None:
        super().__init__(module, device_ids, output_device, dim)
        self.mover = checked_mover("mover", mover)
        options = options_of(self.mover)
        self._output_mover = Mover(dims=output_dims, pad=options["pad"], registry=options["registry"])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids:  # no accelerator, but dtype rules still hold
            inputs, kwargs = as_call(move_rules(self.mover).cast(as_batch(inputs, kwargs)))
        return super().forward(*inputs, **kwargs)

    def _device(self, index: int | torch.device) -> torch.device:
        if isinstance(index, torch.device):
            return index
        return torch.device("cpu") if index < 0 else torch.device(self.src_device_obj.type, index)

    def _own_reader(self) -> Reader:
        if self not in _READERS or _READERS[self][0] is not self.mover:
            _READERS[self] = self.mover, new_reader(self.mover)
        return _READERS[self][1]

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[int | torch.device]
    ) -> Any:
        batch = as_batch(inputs, kwargs)
        shards, _scattered.last = [batch] if batch else [], None  # with no arguments, torch runs the module once
        if batch and len(device_ids) > 1:
            is_one_batch = rules_name_positions(options_of(self.mover)["dims"], inputs)
            whole = by_position(batch) if is_one_batch else batch
            shards, _scattered.last = split_arguments(self._own_reader(), whole, len(device_ids), self.dim)
            shards = [dict(zip(batch, shard.values(), strict=True)) for shard in shards]
        calls = [
            as_call(move_shard(self.mover, shard, self._device(i)))
            for shard, i in zip(shards, device_ids, strict=False)
        ]
        return tuple(args for args, _ in calls), tuple(kwargs for _, kwargs in calls)

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        inputs = vars(_scattered).pop("last", None)
        inputs = inputs if inputs and len(inputs.sizes) == len(outputs) else None
        return gather_outputs(self._output_mover, list(outputs), self._device(output_device), self.dim, inputs)
