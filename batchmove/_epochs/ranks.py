"""Find the rank when iteration starts, and let the ranks compare notes.

A loader is often made before there is a process group, or is pickled into the processes. So it keeps only the arguments
that it was given, as a `Placement`, and finds its `Ranks` anew for each pass.
"""

import atexit
import contextlib
import functools
import io
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from batchmove._core.errors import BatchMoveError, UsageError, require_int
from batchmove._core.paths import type_name
from batchmove._epochs.positions import MOST_RANKS
from batchmove._pickles import lasting

T = TypeVar("T")
_BYTES_AT_ONCE, _FEWEST_BYTES_A_RANK = 4 << 20, 256 << 10


class Ranks(NamedTuple):
    """This process among those that share the data. Every rank must call each method that talks."""

    rank: int
    world_size: int
    connected: bool = False
    """Whether the other ranks can be reached, through `group`."""
    group: Any = None
    device: torch.device | None = None
    """This process's device, if a trainer has named it."""

    def exchange(self, value: Any, dst: int | None = None) -> list[Any]:
        """Every rank's `value`. With `dst`, only that rank gets the others'."""
        values = [value] * self.world_size
        if not self.connected:
            return values
        _pause_at_exit()
        device = self._device_to_talk_on()
        # torch sends objects through the current device.
        with contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index):
            if dst is None:
                dist.all_gather_object(values, value, self.group)
            else:
                dist.gather_object(value, values if dst == self.rank else None, group=self.group, group_dst=dst)
        return values

    def exchange_bytes(self, data: bytes, dst: int | None = None) -> list[bytes]:
        """As `exchange`, but a piece at a time: under NCCL, torch holds all that is exchanged on the card, twice."""
        size = max(_BYTES_AT_ONCE // self.world_size, _FEWEST_BYTES_A_RANK)
        received = [io.BytesIO() for _ in range(self.world_size)]
        for start in range(0, max(self.exchange(len(data))), size):
            pieces = self.exchange(data[start : start + size], dst)
            if dst in (None, self.rank):
                for file, piece in zip(received, pieces, strict=True):
                    file.write(piece)
        return [file.getvalue() for file in received]

    def together(self, work: Callable[[], T]) -> list[T]:
        """What `work` returned on each rank. If it raises on one, every rank raises and names the error."""
        try:
            result = work()
        except Exception as error:
            self.share_failure(error)
        self.share_failure(None)
        return self.exchange(result)

    def share_failure(self, error: Exception | None, what: str = "the loader") -> None:
        """If any rank has an error, raise it there, and name it on the others."""
        messages = self.exchange(None if error is None else f"{type_name(error)}: {error}")
        if error is not None:
            try:
                raise error
            finally:
                del error  # its traceback holds this frame
        for rank, message in enumerate(messages):
            if message is not None:
                raise BatchMoveError(f"{what} failed on rank {rank}: {message}")

    def tally(self, *flags: bool) -> list[int]:
        """For each flag, on how many ranks it is set."""
        counts = torch.tensor(flags, dtype=torch.int32, device=self._device_to_talk_on())
        dist.all_reduce(counts, group=self.group)
        return counts.tolist()

    def _device_to_talk_on(self) -> torch.device:
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or "cpu:" in dist.get_backend_config(self.group):
            return torch.device("cpu")
        group = dist.group.WORLD if self.group is None else self.group
        for known in (group.bound_device_id, self.device):  # type: ignore[union-attr]
            if known is not None and known.type == accelerator.type and known.index is not None:
                return known
        return torch.device(accelerator.type, _own_device_index(accelerator))


@functools.cache
def _pause_at_exit() -> None:
    """A gloo thread takes the GIL to free its last collective, and aborts the process if Python is ending by then.

    A script may well end with `collect`, so the thread is given its turn first.
    """
    atexit.register(time.sleep, 0.05)


def _own_device_index(accelerator: torch.device) -> int:
    """If the script never called `set_device`, device 0 is current on every rank, and NCCL refuses to share it."""
    if current := torch.accelerator.current_device_index():
        return current
    count, module = torch.accelerator.device_count(), torch.get_device_module(accelerator)
    in_use = [index for index in range(count) if hasattr(module, "memory_allocated") and module.memory_allocated(index)]
    return in_use[0] if len(in_use) == 1 else int(os.environ.get("LOCAL_RANK", dist.get_rank())) % count


def connected(rank: int, world_size: int, group: Any) -> bool:
    """Whether `group` holds just these ranks, with this process in this place."""
    if world_size == 1 or not (dist.is_available() and dist.is_initialized()):
        return False
    is_ours = (dist.get_rank(group), dist.get_world_size(group)) == (rank, world_size)
    return is_ours and dist.get_backend(group) != "fake"


ALONE = Ranks(0, 1)


def world() -> Ranks:
    """This process in the default process group, if there is one."""
    return Placement(None, None, None).find(quiet=True)


@lasting("Placement")
class Placement:
    """A loader's `rank`, `world_size` and `process_group` arguments."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        self._rank = None if rank is None else require_int("rank", rank, 0, MOST_RANKS - 1)
        self._world_size = None if world_size is None else require_int("world_size", world_size, 1, MOST_RANKS)
        self._group = group
        if rank is not None and world_size is not None:
            self.find()

    @property
    def is_default(self) -> bool:
        return self._rank is None and self._world_size is None and self._group is None

    def find(self, quiet: bool = False) -> Ranks:
        given = self._rank, self._world_size
        if dist.is_available() and dist.is_initialized():
            found = dist.get_rank(self._group), dist.get_world_size(self._group)
            if found[0] < 0:
                raise UsageError("this process is no member of the process_group that the loader was given.")
            rank, size = (found[i] if value is None else value for i, value in enumerate(given))
        elif self._rank is not None and self._world_size is not None:
            rank, size = self._rank, self._world_size
        elif given in ((None, None), (0, None), (None, 1)):
            if not quiet and given == (None, None):
                _refuse_if_one_of_several()
            return ALONE
        else:
            raise UsageError("there is no process group to ask, so pass both rank and world_size, or neither.")
        if rank >= size:
            raise UsageError(f"rank must be less than world_size, but they are {rank} and {size}.")
        return Ranks(rank, size, connected(rank, size, self._group), self._group)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._group is None or not dist.is_initialized() or self._group is dist.group.WORLD:
            return Placement, (self._rank, self._world_size, None)
        return Placement, (*self.find()[:2], None)  # a process group cannot be pickled, but our place in it can


def _refuse_if_one_of_several() -> None:
    if os.environ.get("PJRT_LOCAL_PROCESS_COUNT", "1") != "1":  # torch_xla sets it in each process that it starts
        raise BatchMoveError(
            "under XLA there is no process group, so every process would get all the data. Pass rank and world_size, "
            "or under Lightning use BatchMoveMixin."
        )
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise BatchMoveError(
            "WORLD_SIZE is set, but there is no process group, so every process would get all the data. Call "
            "torch.distributed.init_process_group first, or pass rank and world_size. For work on one rank, pass "
            "shard=False."
        )
