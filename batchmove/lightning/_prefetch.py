"""`prefetch_depth`: have Lightning's loops draw through a Prefetcher, while everyone else sees the user's loader.

Lightning works on a loader before it draws from it: it adds a sampler, seeds the workers and gives advice. Users' hooks
read `trainer.train_dataloader`. None of that would work on a wrapper. So the Prefetcher is put in only when the loader
is ready, and only into the list that the loop draws from.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from batchmove._core.errors import require_int, warn
from batchmove._core.paths import Path
from batchmove._loaders.prefetch import MOST_DEPTH, Prefetcher, ResumablePrefetcher, is_resumable, stop
from batchmove._move import devices
from batchmove._mover import Mover, move_rules
from batchmove._pickles import lasting
from batchmove._torch_compat import WORKERS
from batchmove.lightning import _compat
from batchmove.lightning._run import Run


class Ahead(Prefetcher):
    """The mixin's Prefetcher. `path` is where its batches lie in the batch of all the loop's loaders."""

    def __init__(self, loader: Any, run: Run, depth: int, path: Path) -> None:
        super().__init__(loader, run.trainer.strategy.root_device, depth=depth, mover=run.mover())
        self.handed: collections.deque[dict[int, Any]] = collections.deque(maxlen=2)
        """By id, what users' code made that has yet to reach the hook: for this batch, and one Lightning read ahead."""
        self._trainer, self._prefix = run.trainer, path

    def retire(self) -> None:
        """The run is over. The Trainer keeps us, since a checkpoint must still count only the used batches."""
        stop(self)
        self.handed.clear()
        self._trainer = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader) if self._trainer is None else super().__iter__()

    # Lightning ends a loader's persistent workers by setting or deleting this attribute.
    _iterator = property(
        lambda self: getattr(self.loader, WORKERS),
        lambda self, workers: setattr(self.loader, WORKERS, workers),
        lambda self: delattr(self.loader, WORKERS),
    )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _itself, (self.loader,)  # a later run wraps it again

    def _check_sharding(self) -> None:
        """Lightning has added its DistributedSampler by now, or been told not to."""

    def _batches_wanted(self) -> float:
        """Reading past `limit_train_batches` would cost a stream some batches, and a dataset some random numbers."""
        return _compat.limit_of(self._trainer, self)

    def _handing_over(self, returned: list[Any]) -> None:
        self.handed.append({id(part): part for part in returned})


class ResumableAhead(Ahead, ResumablePrefetcher):
    pass


@lasting("itself")
def _itself(loader: Any) -> Any:
    return loader


def attach(run: Run) -> None:
    def wrap_loaders(loop: Any) -> None:
        depth, combined = _depth_for(run), _compat.loaders_of_loop(loop)
        loaders, parts = list(combined.flattened), _compat.parts_of(combined)
        for index, loader in enumerate(loaders):
            if depth and not isinstance(loader, Prefetcher):
                cls = ResumableAhead if is_resumable(loader) else Ahead
                loaders[index] = ahead = cls(loader, run, depth, _take_path(parts, loader))
                run.prefetchers.add(ahead)
        _compat.draw_from(combined, loaders)

    @functools.cache  # once
    def begin() -> None:
        for loop, method in _compat.last_calls_before_drawing(run.trainer):
            run.before(loop, method, functools.partial(wrap_loaders, loop))

    def process(original: Callable[[Any], Any], loader: Any) -> Any:
        if _depth_for(run):
            begin()
        return original(loader.loader if isinstance(loader, Ahead) else loader)  # a CombinedLoader may come again

    def release() -> None:
        for ahead in list(run.prefetchers):
            ahead.retire()

    run.wrap(run.trainer.strategy, "process_dataloader", process)
    run.on_end(release)


def _take_path(parts: list[tuple[Path, Any]], loader: Any) -> Path:
    """Remove the loader's first place from `parts`, and return its path. One loader may be in several places."""
    index = next((index for index, (_, other) in enumerate(parts) if other is loader), None)
    return () if index is None else parts.pop(index)[0]


def _depth_for(run: Run) -> int:
    depth = require_int("prefetch_depth", run.setting("prefetch_depth") or 0, 0, MOST_DEPTH)
    if not depth or run.hands_over_iterator():
        return 0
    if not devices.target(run.trainer.strategy.root_device).streams:
        return 0
    has_hook = bool(run.overriding("on_before_batch_transfer"))
    if has_hook or run.has_own_cast():
        hook = "on_before_batch_transfer" if has_hook else "the precision plugin's own convert_input"
        warn(
            f"prefetch_depth is ignored, because {hook} must see each batch before it is "
            "copied. Move that work to the collate_fn, or to on_after_batch_transfer."
        )
        return 0
    return depth if run.can(_compat.PREFETCHING) else 0


def move_the_rest(loaders: Iterable[Ahead], mover: Mover, batch: Any, device: torch.device) -> Any:
    """Move what has not been prefetched, without calling a user's function or `.to` a second time."""
    handed = [parts for loader in loaders for parts in loader.handed if parts]
    walk = move_rules(mover).walk_to(device)
    walk.moved_before = {ident for parts in handed for ident in parts}
    moved = move_rules(mover).run(walk, batch)
    for parts in handed:  # not every draw is followed by one transfer, so let go of just what this one met
        for part in walk.converted.values():
            parts.pop(id(part), None)
    return moved
