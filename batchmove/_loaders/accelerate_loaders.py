"""What the Prefetcher must know of a loader that Hugging Face's accelerate has prepared.

accelerate asks the loader itself about the batch in use. For example, `accumulate` steps the optimizer when the
loader's `end_of_dataloader` is set. Reading ahead would give those answers for a later batch.
"""

import copy
import sys
from typing import Any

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


class Watch:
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
