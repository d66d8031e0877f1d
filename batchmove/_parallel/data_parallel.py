"""`DataParallel`, with scatter and gather done by the handlers."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from batchmove._mover import Mover, checked_mover, engine_of
from batchmove._parallel.arguments import as_batch, as_call
from batchmove._pickles import public

M = TypeVar("M", bound=nn.Module)

_shard_sizes = threading.local()  # from scatter to gather, within one forward


@public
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
            inputs, kwargs = as_call(engine_of(self.mover).moving.cast(as_batch(inputs, kwargs)))
        return super().forward(*inputs, **kwargs)

    def _device(self, index: int | torch.device) -> torch.device:
        if isinstance(index, torch.device):
            return index
        return torch.device("cpu") if index < 0 else torch.device(self.src_device_obj.type, index)

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[int | torch.device]
    ) -> Any:
        batch = as_batch(inputs, kwargs)
        shards, _shard_sizes.last = [batch], None
        if len(device_ids) > 1:
            shards, _shard_sizes.last = engine_of(self.mover).splitting.split_arguments(
                batch, len(device_ids), self.dim
            )
        calls = [
            as_call(engine_of(self.mover).move_shard(shard, self._device(i)))
            for shard, i in zip(shards, device_ids, strict=False)
        ]
        return tuple(args for args, _ in calls), tuple(kwargs for _, kwargs in calls)

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        sizes = vars(_shard_sizes).pop("last", None)
        sizes = sizes if sizes and len(sizes) == len(outputs) else None
        return engine_of(self._output_mover).gather(list(outputs), self._device(output_device), self.dim, sizes)
