"""How a torchtext `Batch` comes apart, and on which axis each of its fields has the samples.

A Batch mixes its fields with bookkeeping, such as the whole Dataset, which must be neither moved nor pickled. Its
sequential fields are time-major unless their Field says `batch_first`, while lengths and labels are on axis 0.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import BatchMoveError
from batchmove._core.handler import Children, ExtendedHandler, Traits
from batchmove._core.patterns import Pattern, Rule, compile_rule
from batchmove._core.routes import SharedState
from batchmove._pickles import lasting

_LAYOUT = ("sequential", "batch_first", "include_lengths", "is_target")
_BOOKKEEPING = frozenset({"batch_size", "dataset", "fields", "input_fields", "target_fields"})


def is_bookkeeping(name: str, value: Any) -> bool:
    """Whether a Batch's attribute is torchtext's own. A field that is named "dataset", say, takes that one's place."""
    if name not in _BOOKKEEPING or isinstance(value, torch.Tensor):
        return False
    is_column = type(value) in (tuple, list) and len(value) > 0
    return not is_column or (name.endswith("fields") and isinstance(value[0], str))


class Batch(ExtendedHandler):
    name = "torchtext"
    traits = Traits(size_attribute="batch_size")

    def flatten(self, obj: Any) -> Children:
        attributes = object_state.attributes(obj)
        return {name: value for name, value in attributes.items() if not is_bookkeeping(name, value)}

    def rebuild(self, obj: Any, children: Children) -> Any:
        return object_state.assign(object_state.clone(obj), children)

    def own_dims(self, obj: Any) -> Rule | None:
        return compile_rule(Pattern("dims", steps, axis) for steps, axis in self._axes(obj))

    def _axes(self, obj: Any) -> Iterator[tuple[tuple[Any, ...], int]]:
        size = getattr(obj, "batch_size", None)
        fields = getattr(getattr(obj, "dataset", None), "fields", None)
        fields = fields if isinstance(fields, dict) else {}
        children = self.flatten(obj)
        time_major = {name for name in children if _is_time_major(fields.get(name))}
        firsts = (value[0] if type(value) is tuple and value else value for value in map(children.get, time_major))
        shapes = {first.shape[:2] for first in firsts if isinstance(first, torch.Tensor)}

        def axis(value: Any, declared: int | None) -> int:
            # The Field is trusted unless the shape belies it, as it may after the user's own transposing.
            if not isinstance(value, torch.Tensor) or value.ndim < 2:
                return 0
            likely = int(value.shape[:2] in shapes) if declared is None else declared
            return 1 - likely if value.size(likely) != size and value.size(1 - likely) == size else likely

        for name, value in children.items():
            is_field = hasattr(fields.get(name), "sequential")
            declared = int(name in time_major) if is_field else None
            if isinstance(value, torch.Tensor):
                yield (name,), axis(value, declared)
            elif type(value) is tuple and value and all(isinstance(item, torch.Tensor) for item in value):
                for index, item in enumerate(value):  # tokens, then lengths
                    yield (name, index), axis(item, declared)
            elif isinstance(value, list) and fields.get(name) is not None and len(value) == size:
                yield (name,), 0


def _is_time_major(field: Any) -> bool:
    return bool(getattr(field, "sequential", False)) and not getattr(field, "batch_first", False)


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
