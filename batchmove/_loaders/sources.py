"""What can be asked of any source of batches: ours, torch's, torchtext's or the user's own."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from batchmove._core import object_state
from batchmove._loaders.base import loader_engine
from batchmove._loaders.ranks import gives_everyone_everything
from batchmove._loaders.torchtext.iterators import is_torchtext_iterator, reseeded


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


def forward_epoch(source: Any, epoch: int) -> None:
    """Tell a loader the epoch, wherever it listens for it."""
    batch_sampler = getattr(source, "batch_sampler", None)
    inner = [getattr(source, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    inner += [source.dataset] if isinstance(source, DataLoader) else []
    listeners: list[Any] = [source] if hasattr(source, "set_epoch") else inner
    for listener in {id(listener): listener for listener in listeners}.values():
        if hasattr(listener, "set_epoch"):
            listener.set_epoch(epoch)


def is_iterable(source: object) -> bool:
    return isinstance(source, Iterable) or object_state.definer(type(source), "__getitem__") is not None


def ignores_ranks(source: object) -> bool:
    """Whether the source is known to give every rank all the data."""
    return is_torchtext_iterator(source) or gives_everyone_everything(source)


def seeded_copy(source: Any, seed: int, *, on_host: bool) -> Any:
    """For a source that keeps its place and its shuffle in itself, a copy to iterate. Otherwise `None`."""
    if not is_torchtext_iterator(source):
        return None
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
        yield
    finally:
        setattr(owner, name, before)
