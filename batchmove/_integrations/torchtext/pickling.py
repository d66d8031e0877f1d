"""What it takes to copy and pickle legacy torchtext objects. Nothing here imports torchtext."""

import inspect
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from batchmove._core import object_state
from batchmove._integrations.torchtext.classes import stock_class, torchtext_kind
from batchmove._integrations.torchtext.dataset_view import DatasetView


@object_state.per_class
def needs_help(cls: type) -> bool:
    """Whether plain pickling fails on instances, always or once they hold a lambda or have been iterated."""
    return bool(torchtext_kind(cls) & {"Dataset", "RawField", "Iterator", "Batch"})


def state_of(obj: Any) -> Any:
    state = obj.__getstate__() or {}
    if stock_class(obj, "Iterator") and isinstance(state, dict):
        return {name: value for name, value in state.items() if not (name == "batches" and _is_running(value))}
    if stock_class(obj, "Batch") and isinstance(state, dict) and state.get("dataset") is not None:
        dataset = state["dataset"]
        view = dataset if isinstance(dataset, DatasetView) else DatasetView(dataset)
        return state | {"fields": list(state.get("fields", ())), "dataset": view}
    return state


def is_pass(obj: Any) -> bool:
    """Whether this is what `iter()` of a torchtext iterator returns, and it has not ended."""
    frame = obj.gi_frame if type(obj) is GeneratorType else None
    if frame is None or frame.f_code.co_name != "__iter__":
        return False
    return stock_class(frame.f_locals.get("self"), "Iterator") is not None


def state_of_pass(generator: Any) -> tuple[Any, int | None]:
    """The iterator, and what `resume_pass` needs to find the same place."""
    names = generator.gi_frame.f_locals
    iterator = names["self"]
    if stock_class(iterator, "BPTTIterator"):
        return iterator, names["i"] // iterator.bptt_len + 1 if "i" in names else 0
    return iterator, None if inspect.getgeneratorstate(generator) == inspect.GEN_SUSPENDED else 0


def resume_pass(iterator: Any, skip: int | None) -> Iterator[Any]:
    if skip is None:
        iterator.load_state_dict(iterator.state_dict())  # torchtext's own way to go on where it was
    generator: Iterator[Any] = iter(iterator)
    for _ in range(skip or 0):
        next(generator)
    return generator


def _is_running(batches: object) -> bool:
    return isinstance(batches, Iterator)
