"""What a `DatasetLoader` gives as its `sampler` and its `batch_sampler`.

Scripts that were written for a DataLoader call `set_epoch` on those, divide by their length, or change their weights.
The user's own sampler cannot serve, since it is for all the ranks and may have no `set_epoch`. These show this rank's
rows, tell the loader the epoch, and leave every other attribute to the user's sampler.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from batchmove._loaders.base import EpochListener
from batchmove._loaders.planned import PlannedLoader, count_rows
from batchmove._pickles import lasting


class _View:
    _loader: PlannedLoader
    _given: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader if self._given is None else self._given, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_given" not in vars(self):
            super().__setattr__(name, value)
        elif self._given is None:
            raise AttributeError(f"cannot set {name!r}: the DatasetLoader was given no such sampler. Make a new one.")
        else:
            setattr(self._given, name, value)


@lasting("SamplerView")
class SamplerView(_View, EpochListener):
    _loader: PlannedLoader

    def __init__(self, loader: PlannedLoader, given: Any) -> None:
        super().__init__(loader)
        self.data_source = loader.dataset  # type: ignore[attr-defined]
        self._given = given

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._loader.rows())

    def __len__(self) -> int:
        return count_rows(self._loader)


@lasting("BatchSamplerView")
class BatchSamplerView(_View):
    def __init__(self, loader: PlannedLoader, given: Any) -> None:
        self._loader = loader
        self._given = given

    @property
    def sampler(self) -> EpochListener:
        return self._loader.sampler

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._loader.rows())

    def __len__(self) -> int:
        return len(self._loader)


def loader_behind(sampler: object) -> PlannedLoader | None:
    return sampler._loader if isinstance(sampler, _View) else None
