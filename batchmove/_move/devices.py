"""A wrong device should give one clear error, and the check should not be paid for on every step.

`target(device)` checks a device once. The `Target` that it gives also says whether a copy there may be asynchronous.
"""

import dataclasses
import functools
from typing import Any

import torch

from batchmove._core.errors import BatchMoveError, UsageError, quoted
from batchmove._core.walk import Convert

DeviceLike = torch.device | str | int


@dataclasses.dataclass(frozen=True, slots=True)
class Target:
    """A device that is known to work, with the functions that copy one tensor to it."""

    device: torch.device
    streams: bool
    """Whether this is an accelerator with pinned memory, where a copy may safely be asynchronous."""
    blocking: Convert
    non_blocking: Convert


def streaming_accelerator() -> torch.device | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return None if accelerator is None or accelerator.type == "mps" else accelerator


def _direct(device: torch.device, non_blocking: bool) -> Convert:
    plain = torch.Tensor

    def convert(tensor: Any, dtype: torch.dtype | None = None) -> Any:
        if type(tensor) is plain:
            return tensor.to(device, dtype, non_blocking)  # keywords cost a tenth more
        moved = tensor.to(device, non_blocking=True) if non_blocking else tensor.to(device)
        return moved if dtype is None else moved.to(dtype)

    return convert


def _available() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if accelerator is None else torch.accelerator.device_count()
    names = ["cpu", *(f"{accelerator and accelerator.type}:{index}" for index in range(count))]
    return f"This process has: {', '.join(names)}."


@functools.lru_cache(maxsize=256, typed=True)
def _target(given: DeviceLike) -> Target:
    try:
        device = torch.device(given)
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"{quoted(given)} is not a device that torch knows here. {_available()}") from error
    # Asking for the accelerator starts its driver, after which a forked worker cannot use it.
    accelerator = None if device.type in ("cpu", "meta") else streaming_accelerator()
    streams = accelerator is not None and accelerator.type == device.type
    try:
        if streams and (device.index or 0) >= torch.accelerator.device_count():
            raise IndexError("there is no device with that index")
        torch.empty(0, device=device)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise BatchMoveError(
            f"the device '{device}' is not available: {reason}. {_available()}\n"
            "Choose one of those, or run `python -m batchmove doctor` to see what is wrong."
        ) from error
    return Target(device, streams, _direct(device, False), _direct(device, streams))


def target(device: DeviceLike) -> Target:
    names_a_device = type(device) is torch.device or isinstance(device, str | int)
    if not names_a_device or type(device) is bool:
        raise UsageError(
            f'the device must be a torch.device, an index or a string such as "cuda:0", not {quoted(device)}.'
        )
    return _target(device)
