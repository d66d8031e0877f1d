"""`prefetch_depth`: put a prefetcher around each loader."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from batchmove._core.errors import require_int, warn
from batchmove._core.paths import Path
from batchmove._loaders.prefetch import Prefetcher, ResumablePrefetcher, is_resumable, stop
from batchmove._move import devices
from batchmove._mover import Mover, engine_of
from batchmove._pickles import lasting
from batchmove.lightning import _compat
from batchmove.lightning._run import Run


class Ahead(Prefetcher):
    """The mixin's prefetcher. Lightning has added the DistributedSampler by the time it wraps a loader."""

    trainer: Any

    def _check_sharding(self) -> None:
        pass

    def _prefix(self) -> Path:
        return next((path for path, loader in _compat.batch_parts(self.trainer) if loader is self), ())

    def _handing_over(self, returned: list[Any]) -> None:
        self.handed.append(returned)

    @functools.cached_property
    def handed(self) -> collections.deque[Any]:
        """What users' code made for the batches yet to reach the hook: this one, and one Lightning may read ahead."""
        return collections.deque(maxlen=2)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _itself, (self.loader,)  # a later run wraps it again


class ResumableAhead(Ahead, ResumablePrefetcher):
    pass


@lasting("itself")
def _itself(loader: Any) -> Any:
    return loader


def attach(run: Run) -> None:
    wrapped: list[weakref.ref[Ahead]] = []

    def process(original: Callable[[Any], Any], loader: Any) -> Any:
        loader = original(loader.loader if isinstance(loader, Ahead) else loader)
        if not (depth := _depth_for(run, loader)):
            return loader
        cls = ResumableAhead if is_resumable(loader) else Ahead
        ahead = cls(loader, run.trainer.strategy.root_device, depth=depth, mover=run.mover())
        ahead.trainer = run.trainer
        if not wrapped:
            run.wrap(run, "move", lambda original, *arguments: _move_the_rest(run.trainer, *arguments))
        wrapped.append(weakref.ref(ahead))
        return ahead

    def release() -> None:
        for ahead in filter(None, [ref() for ref in wrapped]):
            stop(ahead)
            ahead.handed.clear()

    run.wrap(run.trainer.strategy, "process_dataloader", process)
    run.on_end(release)


def _depth_for(run: Run, loader: Any) -> int:
    depth = require_int("prefetch_depth", run.setting("prefetch_depth") or 0, 0)
    if not depth or isinstance(loader, Prefetcher) or run.hands_over_iterator():
        return 0
    if not devices.target(run.trainer.strategy.root_device).streams:
        return 0
    if run.overriding("on_before_batch_transfer"):
        warn(
            "prefetch_depth is ignored, because on_before_batch_transfer must see each batch before it is "
            "copied. Move that work to the collate_fn, or to on_after_batch_transfer."
        )
        return 0
    return depth if run.can(_compat.PREFETCHING) else 0


def _move_the_rest(trainer: Any, mover: Mover, batch: Any, device: torch.device) -> Any:
    """Move what has not been prefetched, without calling a user's function or `.to` a second time."""
    loaders = _compat.combined_loader(trainer).flattened
    handed = [loader.handed.popleft() for loader in loaders if isinstance(loader, Ahead) and loader.handed]
    walk = engine_of(mover).moving.walk_to(device)
    walk.moved_before = {id(part) for parts in handed for part in parts}
    return engine_of(mover).moving.run(walk, batch)
