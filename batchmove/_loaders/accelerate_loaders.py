"""What the Prefetcher must know of a loader that Hugging Face's accelerate has prepared.

accelerate asks the loader itself about the batch in use. For example, `accumulate` steps the optimizer when the
loader's `end_of_dataloader` is set. Reading ahead would give those answers for a later batch.
"""

import copy
from typing import Any

# Read by `accumulate`, `gather_for_metrics` and `save_state`.
_ABOUT_THE_LAST_BATCH = ("end_of_dataloader", "remainder", "dl_state_dict")


def is_prepared(loader: object) -> bool:
    return any(cls.__module__ == "accelerate.data_loader" for cls in type(loader).__mro__)


def only_seems_resumable(loader: Any) -> bool:
    """A prepared loader always has `state_dict`, but it raises unless the loader is a stateful one."""
    return is_prepared(loader) and not getattr(loader, "use_stateful_dataloader", True)


def status_of(loader: Any) -> dict[str, Any]:
    """What a prepared loader says about the batch that it has just given."""
    return {name: copy.deepcopy(value) for name, value in vars(loader).items() if name in _ABOUT_THE_LAST_BATCH}


def is_last(status: dict[str, Any]) -> bool:
    """Then the loader must not be asked for more until this batch has been used: it would sign off with accelerate."""
    return bool(status.get("end_of_dataloader"))
