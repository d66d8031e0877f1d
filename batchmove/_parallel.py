"""torch's data-parallel wrappers, with scatter, gather and the input move done by the handlers."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from batchmove._core.paths import Argument
from batchmove._mover import Mover, checked_mover, engine_of

M = TypeVar("M", bound=nn.Module)
Call = tuple[tuple[Any, ...], dict[str, Any]]

_shard_sizes = threading.local()  # from scatter to gather, within one forward


def _as_batch(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[Any, Any]:
    """All the arguments as one batch, so that they share one size and one packed copy."""
    return {**{Argument(position): arg for position, arg in enumerate(args)}, **(kwargs or {})}


def _as_call(batch: Mapping[Any, Any]) -> Call:
    args = tuple(value for key, value in batch.items() if isinstance(key, Argument))
    return args, {key: value for key, value in batch.items() if not isinstance(key, Argument)}


class DataParallel(nn.DataParallel[M]):
    """`torch.nn.DataParallel` for any batch type.

    Args:
        mover: The rules for the inputs. Patterns start at each argument; a keyword argument is under its name.
        output_dims: `dims` for the outputs.
    """

    def __init__(
        self,
        module: M,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        *,
        mover: Mover | None = None,
        output_dims: Mapping[Any, int | None] | None = None,
    ) -> None:
        super().__init__(module, device_ids, output_device, dim)
        self.mover = checked_mover("mover", mover)
        self._output_mover = Mover(dims=output_dims, registry=engine_of(self.mover).options["registry"])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids:  # no accelerator, but dtype rules still hold
            inputs, kwargs = _as_call(engine_of(self.mover).moving.cast(_as_batch(inputs, kwargs)))
        return super().forward(*inputs, **kwargs)

    def _device(self, index: int | torch.device) -> torch.device:
        if isinstance(index, torch.device):
            return index
        return torch.device("cpu") if index < 0 else torch.device(self.src_device_obj.type, index)

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[int | torch.device]
    ) -> Any:
        batch = _as_batch(inputs, kwargs)
        shards, _shard_sizes.last = [batch], None
        if len(device_ids) > 1:
            shards, _shard_sizes.last = engine_of(self.mover).splitting.split_arguments(
                batch, len(device_ids), self.dim
            )
        calls = [
            _as_call(engine_of(self.mover).move_shard(shard, self._device(i)))
            for shard, i in zip(shards, device_ids, strict=False)
        ]
        return tuple(args for args, _ in calls), tuple(kwargs for _, kwargs in calls)

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        sizes = vars(_shard_sizes).pop("last", None)
        sizes = sizes if sizes and len(sizes) == len(outputs) else None
        return engine_of(self._output_mover).gather(list(outputs), self._device(output_device), self.dim, sizes)


def without_input_move(ddp: nn.parallel.DistributedDataParallel, prepare: Callable[..., Any], call: Call) -> Any:
    """Run DDP's `_pre_forward`, which moves the inputs unless `device_ids` is empty. Nothing else there reads it."""
    state = vars(ddp)
    device_ids, state["device_ids"] = state["device_ids"], None
    try:
        return prepare(*call[0], **call[1])
    finally:
        state["device_ids"] = device_ids


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """`torch.nn.parallel.DistributedDataParallel` whose input move is batchmove's.

    As in torch, inputs are moved only when `device_ids` is given; `dtype` rules hold either way.

    Args:
        mover: The rules for the inputs. Patterns start at each argument; a keyword argument is under its name.
    """

    def __init__(self, module: nn.Module, *args: Any, mover: Mover | None = None, **kwargs: Any) -> None:
        checked = checked_mover("mover", mover)
        super().__init__(module, *args, **kwargs)
        self.mover = checked

    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        batch = _as_batch(inputs, kwargs)
        if self.device_ids:
            batch = self.mover.move(batch, torch.device(self.device_type, self.device_ids[0]))
        else:
            batch = engine_of(self.mover).moving.cast(batch)
        return without_input_move(self, super()._pre_forward, _as_call(batch))
