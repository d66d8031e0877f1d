"""What can be asked of any source of batches: ours, torch's, torchtext's or the user's own."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from batchmove._core import object_state
from batchmove._loaders.base import loader_engine
from batchmove._loaders.planned import PlannedEngine
from batchmove._loaders.ranks import gives_everyone_everything
from batchmove._loaders.torchtext.iterators import is_torchtext_iterator, reseeded


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


def dataset_of(source: Any) -> Any:
    """A DataLoader's dataset. Any other source is its own."""
    return source.dataset if isinstance(source, DataLoader) else source


def samplers_of(source: Any) -> list[Any]:
    batch_sampler = getattr(source, "batch_sampler", None)
    found = [getattr(source, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def forward_epoch(source: Any, epoch: int) -> None:
    """Tell a loader the epoch, wherever it listens for it."""
    inner = samplers_of(source) + ([source.dataset] if isinstance(source, DataLoader) else [])
    for listener in [source] if hasattr(source, "set_epoch") else inner:
        if hasattr(listener, "set_epoch"):
            listener.set_epoch(epoch)


def is_iterable(source: object) -> bool:
    return isinstance(source, Iterable) or object_state.definer(type(source), "__getitem__") is not None


def ignores_ranks(source: object) -> bool:
    """Whether the source is known to give every rank all the data."""
    return is_torchtext_iterator(source) or gives_everyone_everything(source)


def own_share(source: Any) -> tuple[int, int] | None:
    """The rank and the world size by which the source is seen to shard itself."""
    if isinstance(engine := loader_engine(source), PlannedEngine):
        return engine.find_ranks()[:2] if engine.shard else None
    # Those of torch's DistributedSampler, of accelerate's samplers, and of Hugging Face's `split_dataset_by_node`.
    suspects = [(sampler, "rank", "num_replicas") for sampler in samplers_of(source)]
    suspects += [(sampler, "process_index", "num_processes") for sampler in samplers_of(source)]
    suspects += [(getattr(dataset_of(source), "_distributed", None), "rank", "world_size")]
    shares = ((getattr(owner, rank, None), getattr(owner, size, None)) for owner, rank, size in suspects)
    return next(((rank, size) for rank, size in shares if isinstance(rank, int) and isinstance(size, int)), None)


def has_exact_length(source: Any) -> bool:
    """With workers, a DataLoader over an IterableDataset can only guess its length."""
    return not (isinstance(source, DataLoader) and isinstance(source.dataset, IterableDataset))


def is_as_long_on_every_rank(source: Any) -> bool:
    if isinstance(source, DataLoader) and isinstance(source.batch_sampler, BatchSampler | None):
        return any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(source))
    return isinstance(engine := loader_engine(source), PlannedEngine) and bool(engine.shard)


def keeps_workers(source: Any) -> bool:
    return isinstance(source, DataLoader) and source.persistent_workers


def is_unordered(source: Any) -> bool:
    return isinstance(source, DataLoader) and source.num_workers > 1 and not source.in_order


def is_copied_for_each_epoch(source: Any) -> bool:
    """Whether the source keeps its place and its shuffle in itself, so that we iterate a `seeded_copy`."""
    return is_torchtext_iterator(source)


def seeded_copy(source: Any, seed: int, *, on_host: bool) -> Any:
    return reseeded(source, seed, device=None if on_host else source.device)


@contextlib.contextmanager
def on_host(source: Any) -> Iterator[None]:
    """Have batches built on the host, where `keep`, packing and prefetching can act on them.

    A torchtext iterator with `device="cuda"` would otherwise copy each field there itself.
    """
    if (engine := loader_engine(source)) is not None:
        owner, name, value = engine, "builds_on_host", True
    elif is_torchtext_iterator(source):
        owner, name, value = source, "device", None
    else:
        yield
        return
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        with contextlib.nullcontext() if engine is None else _on_host_if_ours(engine.source):
            yield
    finally:
        setattr(owner, name, before)


def _on_host_if_ours(source: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if loader_engine(source) is None else on_host(source)
