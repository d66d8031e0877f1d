"""The prefetcher that the mixin puts around each loader."""

import collections
import functools
from typing import Any

import torch

from batchmove._core.paths import Path
from batchmove._loaders.prefetch import Prefetcher, ResumablePrefetcher, is_resumable
from batchmove._mover import Mover, engine_of
from batchmove._pickles import lasting
from batchmove.lightning import _internals


class Ahead(Prefetcher):
    """The mixin's prefetcher. Lightning has added the DistributedSampler by the time it wraps a loader."""

    trainer: Any

    def _check_sharding(self) -> None:
        pass

    def _prefix(self) -> Path:
        return next((path for path, loader in _internals.batch_parts(self.trainer) if loader is self), ())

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


def wrap(loader: Any, trainer: Any, depth: int, mover: Mover) -> Ahead:
    cls = ResumableAhead if is_resumable(loader) else Ahead
    ahead = cls(loader, trainer.strategy.root_device, depth=depth, mover=mover)
    ahead.trainer = trainer
    return ahead


def transfer(trainer: Any, mover: Mover, batch: Any, device: torch.device) -> Any:
    """Move what has not been prefetched, without calling a user's function or `.to` a second time."""
    loaders = _internals.combined_loader(trainer).flattened
    handed = [loader.handed.popleft() for loader in loaders if isinstance(loader, Ahead) and loader.handed]
    walk = engine_of(mover).moving.walk_to(device)
    walk.moved_before = {id(part) for parts in handed for part in parts}
    return engine_of(mover).moving.run(walk, batch)
