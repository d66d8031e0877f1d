"""What it takes to copy and pickle legacy torchtext objects. Nothing here imports torchtext."""

import inspect
from collections.abc import Iterator, KeysView
from typing import Any

from batchmove._core.integration import PicklingHelp, Resumption
from batchmove._integrations.torchtext.batch import is_bookkeeping
from batchmove._integrations.torchtext.classes import stock_class, torchtext_kind
from batchmove._integrations.torchtext.dataset_view import DatasetView
from batchmove._pickles import lasting


def state_of(obj: Any) -> Any:
    """The attributes, without an Iterator's running generator, and with a view in place of a Batch's Dataset."""
    state = obj.__getstate__() or {}
    if not isinstance(state, dict):
        return state
    if stock_class(obj, "Iterator") and isinstance(state.get("batches"), Iterator):
        return {name: value for name, value in state.items() if name != "batches"}
    if stock_class(obj, "Batch"):
        state = dict(state)
        if isinstance(state.get("fields"), KeysView):
            state["fields"] = list(state["fields"])
        dataset = state.get("dataset")
        if dataset is not None and is_bookkeeping("dataset", dataset) and not isinstance(dataset, DatasetView):
            state["dataset"] = DatasetView(dataset)
    return state


def _resumption(generator: Any) -> Resumption | None:
    """For what `iter(iterator)` returned: the iterator, and how many batches to skip in a copy of it.

    That number is `None` where the iterator's own state says where it is, which a BPTTIterator's does not.
    """
    frame = generator.gi_frame
    if frame is None or frame.f_code.co_name != "__iter__":
        return None
    iterator = frame.f_locals.get("self")
    if stock_class(iterator, "Iterator") is None:
        return None
    if inspect.getgeneratorstate(generator) != inspect.GEN_SUSPENDED:
        return _resume, (iterator, 0)
    if stock_class(iterator, "BPTTIterator"):
        return _resume, (iterator, frame.f_locals["i"] // iterator.bptt_len + 1 if "i" in frame.f_locals else 0)
    return _resume, (iterator, None)


@lasting("resume_pass")
def _resume(place: tuple[Any, int | None]) -> Iterator[Any]:
    iterator, skip = place
    if skip is None:
        iterator.load_state_dict(iterator.state_dict())  # torchtext's own way to go on where it was
    generator: Iterator[Any] = iter(iterator)
    for _ in range(skip or 0):
        next(generator)
    return generator


PICKLING = PicklingHelp(
    needs_help=lambda cls: bool(torchtext_kind(cls) & {"Dataset", "RawField", "Iterator", "Batch"}),
    state_of=state_of,
    is_shared=lambda cls: "Vocab" in torchtext_kind(cls),
    resumption=_resumption,
)
