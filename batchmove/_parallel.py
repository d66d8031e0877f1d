"""torch's data-parallel wrappers, for any batch type.

torch's `DataParallel` cuts only the tensors in tuples, lists and dicts, so every replica would get the whole of a
dataclass, and of a list of captions. Its `DistributedDataParallel` moves the inputs and knows no `keep` rule, so it
would move the lengths that must stay on the host. These subclasses do that work with our handlers.

Both treat a call's arguments as one batch. In `model(x, mask=m)`, the two are then cut at the same samples, and go to
the device in one copy.
"""

import numbers
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from batchmove._core.paths import Argument
from batchmove._core.patterns import parse_dims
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
from batchmove._pickles import public
from batchmove._split.operations import split_arguments
from batchmove._split.reader import Reader
from batchmove._torch_compat import hidden_from_dynamo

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
        if not self.device_ids:
            inputs, kwargs = _as_call(self._for_the_module_itself(_as_batch(inputs, kwargs)))
        return super().forward(*inputs, **kwargs)

    def _for_the_module_itself(self, batch: Any) -> Any:
        """With no accelerator, and on MPS, torch takes no devices and calls the module wherever it is."""
        devices = {parameter.device for parameter in self.module.parameters()}
        if len(devices) == 1 and (device := devices.pop()).type != "cpu":
            return move_shard(self.mover, batch, device)
        return move_rules(self.mover).cast(batch)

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
        """As torch's. It cuts the arguments by sample, as `split` does, and moves each shard to its device."""
        batch = _as_batch(inputs, kwargs)
        shards, _scattered.last = [batch] if batch else [], None  # with no arguments, torch runs the module once
        if batch and len(device_ids) > 1:
            whole = batch
            if _rules_name_positions(options_of(self.mover)["dims"], inputs):
                whole = {key.position if isinstance(key, Argument) else key: value for key, value in batch.items()}
            shards, _scattered.last = split_arguments(self._own_reader(), whole, len(device_ids), self.dim)
            shards = [dict(zip(batch, shard.values(), strict=True)) for shard in shards]
        calls = [
            _as_call(move_shard(self.mover, shard, self._device(i)))
            for shard, i in zip(shards, device_ids, strict=False)
        ]
        return tuple(args for args, _ in calls), tuple(kwargs for _, kwargs in calls)

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        """As torch's. It joins the replicas' outputs by sample, as `batchmove.gather` does."""
        inputs = vars(_scattered).pop("last", None)
        inputs = inputs if inputs and len(inputs.sizes) == len(outputs) else None
        return gather_outputs(self._output_mover, list(outputs), self._device(output_device), self.dim, inputs)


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
        batch = _as_batch(inputs, kwargs)
        if self.device_ids:
            batch = self.mover.move(batch, torch.device(self.device_type, self.device_ids[0]))
        else:
            batch = move_rules(self.mover).cast(batch)
        args, kwargs = _as_call(batch)
        # torch's method moves the inputs again unless `device_ids` is empty. Nothing else there reads it.
        device_ids, vars(self)["device_ids"] = self.device_ids, None
        try:
            return super()._pre_forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            vars(self)["device_ids"] = device_ids


def _as_batch(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[Any, Any]:
    return {**{Argument(position): arg for position, arg in enumerate(args)}, **(kwargs or {})}


def _as_call(batch: Mapping[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(value for key, value in batch.items() if isinstance(key, Argument))
    return args, {key: value for key, value in batch.items() if not isinstance(key, Argument)}


def _rules_name_positions(dims: Mapping[Any, Any] | None, args: Sequence[Any]) -> bool:
    """Whether rules such as `{"0": 1, "1": 0}` are for the arguments themselves, as in the call `model(*batch)`.

    Patterns start at each argument, so they are only if no argument is a sequence with such parts of its own.
    """
    positions = {*range(len(args)), *map(str, range(len(args)))}
    names_one = any(pattern.steps[:1] and pattern.steps[0] in positions for pattern in parse_dims(dims))
    sequences = (arg for arg in args if isinstance(arg, list | tuple))
    holds_parts = any(not isinstance(item, str | numbers.Number) for sequence in sequences for item in sequence)
    has_such_a_key = any(isinstance(arg, Mapping) and not positions.isdisjoint(arg) for arg in args)
    return len(args) > 1 and names_one and not (holds_parts or has_such_a_key)
