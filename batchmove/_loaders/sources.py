"""What can be asked of any source of batches: ours, torch's, torchtext's or the user's own.

Whether a source shards itself, counts its passes or wants to be told the epoch decides how it must be wrapped. There is
no protocol for that, so each function here says what is known of the usual kinds, and takes the safe side otherwise.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
)

from batchmove._core import object_state
from batchmove._core.errors import is_scalar_array
from batchmove._core.integration import library_of
from batchmove._loaders.base import Loader, source_of, tracker_of
from batchmove._loaders.planned import PlannedLoader
from batchmove._torch_compat import WORKERS
from batchmove._torchtext.objects import is_torchtext_iterator, reseeded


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


def has_distributed_sampler(source: Any) -> bool:
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(source))


def datasets_with_epochs(dataset: Any) -> list[Any]:
    """The dataset if it has a `set_epoch`, or else those of the datasets that torch's wrappers hold."""
    if has_set_epoch(dataset):
        return [dataset]
    if isinstance(dataset, Subset):
        return datasets_with_epochs(dataset.dataset)
    parts = dataset.datasets if isinstance(dataset, ConcatDataset | ChainDataset) else ()
    return [inner for part in parts for inner in datasets_with_epochs(part)]


def listeners_of(source: Any) -> list[Any]:
    """Whatever is to be told the epoch: the source itself, or else its samplers and its dataset."""
    if has_set_epoch(source):
        return [source]
    return [*filter(has_set_epoch, samplers_of(source)), *datasets_with_epochs(dataset_of(source))]


def has_set_epoch(obj: object) -> bool:
    return callable(getattr(obj, "set_epoch", None))


def forward_epoch(source: Any, epoch: int) -> None:
    for listener in listeners_of(source):
        listener.set_epoch(epoch)


def has_state(source: Any) -> bool:
    """Whether it can say where it is, and go on from there."""
    has_methods = all(callable(getattr(type(source), name, None)) for name in ("state_dict", "load_state_dict"))
    return has_methods and not isinstance(source, torch.nn.Module) and library_of(type(source)) != "batchmove"


def has_seeded_order(source: Any) -> bool:
    """Whether it is a DataLoader whose order follows from the epoch and the generators, as with stock samplers."""
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    classes = [type(source), *map(type, samplers_of(source))]
    return all(library_of(cls) in ("torch", "torchdata") for cls in classes[1:]) and _iterates_as_stock(classes[0])


def _iterates_as_stock(cls: type) -> bool:
    return library_of(object_state.definer(cls, "__iter__") or cls) in ("torch", "torchdata")


def draws_only_at_the_start(source: Any) -> bool:
    """Whether it is certain to take no random number in this process after its first batch."""
    return type(source) in (list, tuple, range) or (has_seeded_order(source) and source.num_workers > 0)


def may_count_passes(source: Any) -> bool:
    """Whether one pass over it may change the next. It cannot if the source is made anew, or is told the epoch."""
    if not is_iterable(source) or isinstance(source, Sequence | torch.Tensor) or is_torchtext_iterator(source):
        return False
    if isinstance(dataset_of(source), IterableDataset) and _is_copied_into_new_workers(source):
        return False
    is_told = has_set_epoch(source) or (bool(listeners_of(source)) and not has_state(source))
    return not (is_told or has_seeded_order(source))


def _is_copied_into_new_workers(source: Any) -> bool:
    return type(source) is DataLoader and source.num_workers > 0 and not source.persistent_workers


def is_iterable(source: object) -> bool:
    if is_scalar_array(source):
        return False
    return isinstance(source, Iterable) or object_state.definer(type(source), "__getitem__") is not None


def ignores_ranks(source: object) -> bool:
    """Whether the source is known to give every rank all the data."""
    return is_torchtext_iterator(source) or is_unsharded_dataloader(source)


def is_unsharded_dataloader(source: Any) -> bool:
    return has_seeded_order(source) and own_share(source) is None


def own_share(source: Any) -> tuple[int, int] | None:
    """The rank and the world size by which the source is seen to shard itself."""
    if isinstance(source, PlannedLoader):
        return None if tracker_of(source).works_alone else tracker_of(source).find_ranks()[:2]
    # Those of torch's DistributedSampler, of accelerate's samplers, and of Hugging Face's `split_dataset_by_node`.
    suspects = [(sampler, "rank", "num_replicas") for sampler in samplers_of(source)]
    suspects += [(sampler, "process_index", "num_processes") for sampler in samplers_of(source)]
    suspects += [(getattr(dataset_of(source), "_distributed", None), "rank", "world_size")]
    shares = ((getattr(owner, rank, None), getattr(owner, size, None)) for owner, rank, size in suspects)
    return next(((rank, size) for rank, size in shares if isinstance(rank, int) and isinstance(size, int)), None)


def exact_length(source: Any) -> int | None:
    """With several workers, a DataLoader over an IterableDataset can only guess its length."""
    if isinstance(source, DataLoader) and isinstance(source.dataset, IterableDataset) and source.num_workers > 1:
        return None
    return length_of(source) if is_iterable(source) else None


def is_as_long_on_every_rank(source: Any) -> bool:
    if isinstance(source, DataLoader) and isinstance(source.batch_sampler, BatchSampler | None):
        return has_distributed_sampler(source)
    return isinstance(source, PlannedLoader) and not tracker_of(source).works_alone


def keeps_workers(source: Any) -> bool:
    return isinstance(source, DataLoader) and source.persistent_workers


def has_running_workers(source: DataLoader[Any]) -> bool:
    return getattr(source, WORKERS) is not None


def stop_workers(source: DataLoader[Any]) -> None:
    setattr(source, WORKERS, None)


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
    with contextlib.ExitStack() as undo:
        if is_torchtext_iterator(source):
            undo.callback(setattr, source, "device", source.device)
            source.device = None
        while isinstance(source, Loader):  # an IterableLoader may wrap another
            tracker, source = tracker_of(source), source_of(source)
            undo.callback(setattr, tracker, "builds_on_host", tracker.builds_on_host)
            tracker.builds_on_host = True
        del source  # the context may outlast it
        yield
