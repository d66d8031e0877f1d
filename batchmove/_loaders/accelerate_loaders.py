"""Keep Hugging Face's accelerate informed about the batch in use.

accelerate asks the running loader. For example, `accumulate` steps the optimizer when the loader's
`end_of_dataloader` is set. So our own loaders must answer too (`EpochEnd`), and a Prefetcher, which reads ahead, must
put back the answers for the batch that it hands over (`PreparedLoaders`).
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from batchmove._epochs.positions import Cursor
from batchmove._move.refills import HostCopy, RefillGuard
from batchmove._mover import PLAIN, routes_of

# Read by `accumulate`, `gather_for_metrics` and `save_state`.
_ABOUT_THE_LAST_BATCH = ("end_of_dataloader", "remainder", "dl_state_dict")

Status = list[tuple[Any, dict[str, Any]]]
"""What each prepared loader says about the batch that it has just given."""


def is_prepared(loader: object) -> bool:
    return any(cls.__module__ == "accelerate.data_loader" for cls in type(loader).__mro__)


def only_seems_resumable(loader: Any) -> bool:
    """A prepared loader always has `state_dict`, but it raises unless the loader is a stateful one."""
    return is_prepared(loader) and not getattr(loader, "use_stateful_dataloader", True)


def running() -> list[Any]:
    """The prepared loaders that are being iterated, which accelerate lists."""
    module = sys.modules.get("accelerate.state")
    return [] if module is None else [each for each in module.GradientState().dataloader_references if each is not None]


class EpochEnd:
    """Stands in accelerate's list of running loaders for one pass of ours, and says when its last batch is in use."""

    remainder = -1  # `gather_for_metrics` has nothing to cut off

    def __init__(self, state: Any) -> None:
        self.end_of_dataloader = False
        self.is_drawing = True  # until its first batch
        self._state = state
        self._ahead: list[Any] = []
        self._guard = RefillGuard(None)
        self._error: Exception | None = None
        state.dataloader_references = [*state.dataloader_references, self]

    @classmethod
    def if_needed(cls) -> "EpochEnd | None":
        """It is if gradients are accumulated. As with accelerate's own loaders, the latest to begin decides.

        But one of ours does not take over from a prepared loader, nor from the one of ours that it is the source of.
        """
        module = sys.modules.get("accelerate.state")
        state = None if module is None else module.GradientState()
        if state is None or state.num_steps == 1:
            return None
        active = state.active_dataloader
        return cls(state) if active is None or (isinstance(active, EpochEnd) and not active.is_drawing) else None

    def draw(self, batches: Iterator[Any], cursor: Cursor, end: Any) -> Any:
        self.is_drawing = True
        try:
            return self._draw(batches, cursor, end)
        finally:
            self.is_drawing = False

    def _draw(self, batches: Iterator[Any], cursor: Cursor, end: Any) -> Any:
        """The next batch, or `end`. Without a length, only drawing one more shows whether it is the last."""
        error, self._error = self._error, None
        if error is not None:
            raise error
        batch = self._ahead.pop() if self._ahead else next(batches, end)
        if cursor.steps is not None or batch is end:
            self.end_of_dataloader = cursor.step + 1 == cursor.steps
            return batch
        waiting = [HostCopy(routes_of(PLAIN)).of(batch)]
        cursor.step += 1  # as it will be when that batch is asked for
        try:
            with self._guard.around_draw(waiting):
                self._ahead.append(next(batches, end))
            self.end_of_dataloader = self._ahead[0] is end
        except Exception as later:
            self._error = later
        finally:
            cursor.step -= 1
        return waiting[0]

    def close(self) -> None:
        if self._state.initialized:
            self._state.dataloader_references = [each for each in self._state.dataloader_references if each is not self]


class PreparedLoaders:
    """The prepared loaders that one iteration draws from, also through a generator, a progress bar or a wrapper."""

    def __init__(self) -> None:
        self._loaders: dict[int, Any] = {}

    def status(self, running_before: list[Any]) -> Status:
        """Call it after each draw. A loader that began during the draw is one of ours."""
        for loader in (now := running()):
            if now.count(loader) > running_before.count(loader):
                self._loaders[id(loader)] = loader
        return [(loader, _status_of(loader)) for loader in self._loaders.values() if loader in now]


def _status_of(loader: Any) -> dict[str, Any]:
    return {name: copy.deepcopy(value) for name, value in vars(loader).items() if name in _ABOUT_THE_LAST_BATCH}


def restore(status: Status) -> None:
    for loader, values in status:
        loader.__dict__.update(values)


def is_last(status: Status) -> bool:
    """Then the loader must not be asked for more until this batch has been used: it would sign off with accelerate."""
    return any(values.get("end_of_dataloader") for _, values in status)
