"""Find the rank when iteration starts, and let the ranks compare notes."""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from batchmove._core.errors import UsageError, require_int, warn


class Ranks(NamedTuple):
    rank: int
    world_size: int
    connected: bool = False
    """Whether the other ranks can be reached, through `group`."""
    group: Any = None

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`. All ranks must call it."""
        values = [value] * self.world_size
        if self.connected:
            dist.all_gather_object(values, value, self.group)
        return values

    def tally(self, *flags: bool) -> list[int]:
        """For each flag, on how many ranks it is set. All ranks must call it."""
        on_host = "gloo" in dist.get_backend(self.group) or not torch.accelerator.is_available()
        counts = torch.tensor(
            flags, dtype=torch.int32, device="cpu" if on_host else torch.accelerator.current_accelerator()
        )
        dist.all_reduce(counts, group=self.group)
        return counts.tolist()


ALONE = Ranks(0, 1)


def world() -> Ranks:
    """This process in the default process group, if there is one."""
    return Placement(None, None, None).find(quiet=True)


class Placement:
    """A loader's `rank`, `world_size` and `process_group` arguments."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        self._rank = None if rank is None else require_int("rank", rank, 0)
        self._world_size = None if world_size is None else require_int("world_size", world_size, 1)
        self._group = group
        if rank is not None and world_size is not None:
            self.find()

    def find(self, quiet: bool = False) -> Ranks:
        given = self._rank, self._world_size
        if dist.is_available() and dist.is_initialized():
            found = dist.get_rank(self._group), dist.get_world_size(self._group)
            if found[0] < 0:
                raise UsageError("this process is no member of the process_group that the loader was given.")
            rank, size = (found[i] if value is None else value for i, value in enumerate(given))
            connected = (rank, size) == found and size > 1 and dist.get_backend(self._group) != "fake"
        elif self._rank is not None and self._world_size is not None:
            rank, size, connected = self._rank, self._world_size, False
        elif given in ((None, None), (0, None), (None, 1)):
            if not quiet and given == (None, None) and os.environ.get("WORLD_SIZE", "1") != "1":
                warn(
                    "WORLD_SIZE is set, but there is no process group, so this process gets all the data. "
                    "Call torch.distributed.init_process_group first, or pass rank and world_size."
                )
            return ALONE
        else:
            raise UsageError("there is no process group to ask, so pass both rank and world_size, or neither.")
        if rank >= size:
            raise UsageError(f"rank must be less than world_size, but they are {rank} and {size}.")
        return Ranks(rank, size, connected, self._group)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._group is None or not dist.is_initialized() or self._group is dist.group.WORLD:
            return Placement, (self._rank, self._world_size, None)
        return Placement, (*self.find()[:2], None)  # a process group cannot be pickled, but our place in it can


def gives_everyone_everything(loader: object) -> bool:
    """Whether this is a DataLoader that has not been told about the other ranks."""
    if not isinstance(loader, DataLoader):
        return False
    sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
    return type(sampler) in (RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)
