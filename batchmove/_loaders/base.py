"""`Loader`: the public face that our loaders share, and the way from a loader to its engine."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torch.utils.data import SequentialSampler

from batchmove._core.errors import require_int
from batchmove._core.routes import SharedState
from batchmove._loaders.engine import END, Iteration, LoaderEngine
from batchmove._pickles import lasting, migrations
from batchmove._spawn import Portable

__all__ = ["END", "Loader", "LoaderEngine", "loader_engine"]
_Sampler, _Iteration = migrations.OldPosition, migrations.OldIteration  # pickles of release 0.1 look for them here


class Loader(Portable, SharedState):
    batch_sampler = None  # Lightning expects it of whatever has a `sampler`

    _engine: LoaderEngine
    _ENGINE: ClassVar[type[LoaderEngine]]
    _SOURCE: ClassVar[str]
    """The public attribute that holds the engine's `source`."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == self._SOURCE and "_engine" in vars(self):
            self._engine.replace_source(value)

    @property
    def sampler(self) -> "_EpochListener":
        return _EpochListener(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Without it, each iteration is the next epoch.

        Args:
            epoch: With the seed, it decides the order. Give every rank the same.
        """
        self._engine.epochs.set_epoch(require_int("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        return Iteration(self._engine, self)

    def state_dict(self) -> dict[str, Any]:
        """Say where the loader is.

        Returns:
            The position after the last batch and the seed, as plain data. One rank's state serves all ranks.
        """
        return self._engine.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position.

        Args:
            state: What `state_dict` returned, on any rank of any world size.

        Raises:
            BatchMoveError: If it is damaged, or from other data or settings. The loader is then unchanged.
        """
        self._engine.load(state)

    def _pickled_names(self) -> dict[str, str]:
        fields = (field.name for field in dataclasses.fields(self._ENGINE))
        return {name: self._SOURCE if name == "source" else f"_{name}" for name in fields}

    def __getstate__(self) -> dict[str, Any]:
        self._engine.own_seed()  # so that the copy has the same
        state = {name: value for name, value in vars(self).items() if name != "_engine"}  # a subclass's own
        state |= {key: getattr(self._engine, name) for name, key in self._pickled_names().items()}
        return state | {"_progress": self._engine.saved_progress()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The source may be a method of a module that is still being unpickled, so nothing here looks into it.
        state = migrations.loader(state)
        fields = {name: state.pop(key) for name, key in self._pickled_names().items() if key in state}
        self._engine = self._ENGINE(**fields)
        self._engine.restore_progress(state.pop("_progress"))
        vars(self).update(state, **{self._SOURCE: self._engine.source})


@lasting("EpochListener")
class _EpochListener(SequentialSampler):
    """Lightning tells a loader the epoch only through `loader.sampler.set_epoch`.

    For `overfit_batches` it tries to replace any sampler that is not a `SequentialSampler`.
    """

    def __init__(self, loader: Loader) -> None:
        super().__init__(())
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader._engine.epochs.announce(require_int("epoch", epoch, 0))


def loader_engine(loader: object) -> LoaderEngine | None:
    """The engine of one of our loaders. Anything else has none."""
    return loader._engine if isinstance(loader, Loader) else None
