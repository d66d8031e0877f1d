"""What it takes to copy and pickle legacy torchtext objects. Nothing here imports torchtext."""

import inspect
from collections.abc import Iterator
from types import GeneratorType, SimpleNamespace
from typing import Any

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.routes import SharedState
from batchmove._pickles import lasting

_LAYOUT = ("sequential", "batch_first", "include_lengths", "is_target")


@lasting("DatasetView")
class DatasetView(SharedState):
    """A batch's `dataset`. It reads as the Dataset does, but only the layout of the fields is pickled."""

    def __init__(self, dataset: Any, fields: dict[str, Any] | None = None) -> None:
        self._dataset = dataset
        self.fields = getattr(dataset, "fields", {}) if fields is None else fields

    def _real(self) -> Any:
        if self._dataset is None:
            raise BatchMoveError("this batch was pickled without its Dataset. Use the Dataset itself.")
        return self._dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._dataset is None:
            raise AttributeError(f"a batch's dataset has no {name!r}; after pickling it has only 'fields'")
        return getattr(self._dataset, name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._real())

    def __iter__(self) -> Iterator[Any]:
        yield from self._real()

    def __getitem__(self, row: Any) -> Any:
        return self._real()[row]

    def __deepcopy__(self, memo: dict[int, Any]) -> "DatasetView":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetView, (None, self.layout())

    def layout(self) -> dict[str, Any]:
        return {
            name: field and SimpleNamespace(**{key: getattr(field, key) for key in _LAYOUT if hasattr(field, key)})
            for name, field in self.fields.items()
        }


def stock_class(obj: Any, name: str) -> Any:
    """torchtext's own class of that name among the bases of `obj`, if any."""
    bases = type(obj).__mro__
    return next((b for b in bases if b.__name__ == name and b.__module__.startswith("torchtext.")), None)


def is_stock(obj: Any, *methods: str) -> bool:
    owners = (object_state.definer(type(obj), method) for method in methods)
    return vars(obj).keys().isdisjoint(methods) and all(o and o.__module__.startswith("torchtext.") for o in owners)


@object_state.per_class
def needs_help(cls: type) -> bool:
    """Whether plain pickling fails on instances, always or once they hold a lambda or have been iterated."""
    return bool(object_state.torchtext_kind(cls) & {"Dataset", "RawField", "Iterator", "Batch"})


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
