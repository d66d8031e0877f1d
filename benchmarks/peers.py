"""The other movers, and a check that a mover has really moved a batch."""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree

Move = Callable[[Any, torch.device], Any]


def installed(*modules: str) -> Any:
    """The first of the modules that can be imported, or `None`."""
    for module in modules:
        with contextlib.suppress(ImportError, OSError):
            return importlib.import_module(module)
    return None


def movers() -> dict[str, Move | None]:
    """By name, with `None` for those that are not installed."""
    lightning = installed("pytorch_lightning.utilities", "lightning.pytorch.utilities")
    accelerate, optree = installed("accelerate.utils"), installed("optree")

    def with_optree(batch: Any, device: torch.device) -> Any:
        return optree.tree_map(lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf, batch)

    return {
        "Lightning": lightning and lightning.move_data_to_device,
        "accelerate": accelerate
        and (lambda batch, device: accelerate.send_to_device(batch, device, non_blocking=True)),
        "pytree": lambda batch, device: _pytree.tree_map_only(torch.Tensor, lambda leaf: leaf.to(device), batch),
        "optree": optree and with_optree,
    }


def copiers() -> dict[str, Move | None]:
    """The peers of the copy path. tensordict first gathers the batch in one pinned buffer."""
    tensordict, others = installed("tensordict"), movers()

    def consolidated(batch: Any, device: torch.device) -> Any:
        return tensordict.TensorDict(batch).consolidate(pin_memory=True).to(device, non_blocking=True)

    return {name: others[name] for name in ("Lightning", "accelerate")} | {"tensordict": tensordict and consolidated}


def tensors(batch: Any) -> list[torch.Tensor]:
    """The tensors of the benchmarks' batches, found without batchmove."""
    if isinstance(batch, torch.Tensor):
        return [batch]
    if isinstance(batch, Mapping):
        parts = [batch[key] for key in sorted(batch.keys(), key=str)]
    elif isinstance(batch, list | tuple):
        parts = list(batch)
    elif hasattr(batch, "stores"):
        parts = [dict(store) for store in batch.stores]
    else:
        parts = list(getattr(batch, "__dict__", {}).values())
    return [tensor for part in parts for tensor in tensors(part)]


def is_right(move: Callable[[], Any], batch: Any, device: torch.device) -> bool:
    """Whether every tensor arrives, with its values if the device has any, and the input is left alone."""
    before = tensors(batch)
    try:
        after = tensors(move())
    except Exception:
        return False
    return (
        len(after) == len(before)
        and all(tensor.device == device for tensor in after)
        and all(tensor.is_cpu for tensor in tensors(batch))
        and all(new.is_meta or torch.equal(new.cpu(), old) for new, old in zip(after, before, strict=True))
    )
