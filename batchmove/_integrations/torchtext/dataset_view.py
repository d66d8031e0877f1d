"""What our loader's batches hold in place of the whole Dataset."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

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
