"""`prefetch_depth`: put a prefetcher around each loader."""

import collections
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchmove._core.errors import require_int, warn
from batchmove._core.paths import Path
from batchmove._loaders.prefetch import Prefetcher, ResumablePrefetcher, is_resumable, stop
from batchmove._move import devices
from batchmove._mover import Mover, move_rules
from batchmove._pickles import lasting
from batchmove.lightning import _compat
from batchmove.lightning._precision import has_own_cast
from batchmove.lightning._run import Run


class Ahead(Prefetcher):
    """The mixin's prefetcher, which stands in for its loader in all but timing.

    Lightning goes on working on a loader after we have wrapped it. It sets `worker_init_fn` to seed the workers, asks
    whether it is a DataLoader, and ends its persistent workers. So every attribute is the loader's.
    """

    def __init__(self, loader: Any, run: Run, depth: int) -> None:
        super().__init__(loader, run.trainer.strategy.root_device, depth=depth, mover=run.mover())
        self.handed: collections.deque[dict[int, Any]] = collections.deque(maxlen=2)
        """By id, what users' code made that has yet to reach the hook: for this batch, and one Lightning read ahead."""
        self._run: Run | None = run  # the last attribute of our own: see `__setattr__`

    def retire(self) -> None:
        """The run is over. The Trainer keeps us, since a checkpoint must still count only the used batches."""
        stop(self)
        self.handed.clear()
        self._run = None

    def __iter__(self) -> Iterator[Any]:
        """Only Lightning's loop gets batches on the device. A step or a hook that has a look gets the loader's."""
        is_lightnings = self._run is not None and _compat.is_lightnings_code(sys._getframe(1))
        return super().__iter__() if is_lightnings else iter(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_run" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.loader, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` then takes us for the DataLoader too. A later run must not, since it may rebuild one."""
        return self.loader.__class__ if self._run is not None and isinstance(self.loader, DataLoader) else type(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _itself, (self.loader,)  # a later run wraps it again

    def _check_sharding(self) -> None:
        """Lightning has added its DistributedSampler by now, or been told not to."""

    def _batches_wanted(self) -> float:
        """Reading past `limit_train_batches` would cost a stream some batches, and a dataset some random numbers."""
        assert self._run is not None
        return _compat.limit_of(self._run.trainer, self)

    def _prefix(self) -> Path:
        assert self._run is not None
        return next((path for path, loader in _compat.batch_parts(self._run.trainer) if loader is self), ())

    def _handing_over(self, returned: list[Any]) -> None:
        self.handed.append({id(part): part for part in returned})


class ResumableAhead(Ahead, ResumablePrefetcher):
    pass


@lasting("itself")
def _itself(loader: Any) -> Any:
    return loader


def attach(run: Run) -> None:
    wrapped: weakref.WeakSet[Ahead] = weakref.WeakSet()

    @functools.cache  # once
    def wrap_move() -> None:
        run.wrap(run, "move", lambda original, *arguments: _move_the_rest(wrapped, *arguments))

    def process(original: Callable[[Any], Any], loader: Any) -> Any:
        loader = original(loader.loader if isinstance(loader, Ahead) else loader)
        if not (depth := _depth_for(run, loader)):
            return loader
        ahead = (ResumableAhead if is_resumable(loader) else Ahead)(loader, run, depth)
        wrap_move()
        wrapped.add(ahead)
        return ahead

    def release() -> None:
        for ahead in list(wrapped):
            ahead.retire()

    run.wrap(run.trainer.strategy, "process_dataloader", process)
    run.on_end(release)


def _depth_for(run: Run, loader: Any) -> int:
    depth = require_int("prefetch_depth", run.setting("prefetch_depth") or 0, 0)
    if not depth or isinstance(loader, Prefetcher) or run.hands_over_iterator():
        return 0
    if not devices.target(run.trainer.strategy.root_device).streams:
        return 0
    has_hook = bool(run.overriding("on_before_batch_transfer"))
    if has_hook or has_own_cast(run.trainer.precision_plugin):
        hook = "on_before_batch_transfer" if has_hook else "the precision plugin's own convert_input"
        warn(
            f"prefetch_depth is ignored, because {hook} must see each batch before it is "
            "copied. Move that work to the collate_fn, or to on_after_batch_transfer."
        )
        return 0
    return depth if run.can(_compat.PREFETCHING) else 0


def _move_the_rest(loaders: Iterable[Ahead], mover: Mover, batch: Any, device: torch.device) -> Any:
    """Move what has not been prefetched, without calling a user's function or `.to` a second time."""
    handed = [parts for loader in loaders for parts in loader.handed if parts]
    walk = move_rules(mover).walk_to(device)
    walk.moved_before = {ident for parts in handed for ident in parts}
    moved = move_rules(mover).run(walk, batch)
    for parts in handed:  # not every draw is followed by one transfer, so let go of just what this one met
        for part in walk.converted.values():
            parts.pop(id(part), None)
    return moved
