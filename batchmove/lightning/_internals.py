"""Every private name of Lightning's that we rely on. tests/lightning/test_internals.py holds each of them."""

import collections
import traceback
from typing import Any, NamedTuple

from batchmove._core.paths import Path

RUN = "_run"
"""The Trainer method that sets everything up and runs the loop, in every process."""
WEIGH = "_extract_batch_size"
"""The method of a result collection that chooses the weight of a logged value."""


def is_lightnings(thing: Any) -> bool:
    """Whether a class or function is Lightning's own."""
    return str(getattr(thing, "__module__", "")).startswith(("lightning.pytorch.", "pytorch_lightning."))


def datamodule_in_use(trainer: Any) -> Any:
    """`trainer.datamodule` may be left over from an earlier call."""
    selector = trainer._data_connector._datahook_selector
    return selector and selector.datamodule


def adds_distributed_samplers(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def result_collections(trainer: Any) -> list[Any]:
    loops = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
    return [loop._results for loop in loops]


def combined_loader(trainer: Any) -> Any:
    """The loaders of the loop that is running."""
    if trainer.training:
        return trainer.fit_loop._combined_loader
    return (trainer.predict_loop if trainer.predicting else trainer._evaluation_loop)._combined_loader


def start_train_loaders_again(trainer: Any) -> None:
    """Load the checkpoint's loader states, and begin a new iteration."""
    trainer.fit_loop._load_combined_loader_states()
    iter(trainer.fit_loop._data_fetcher)


def is_sequential(combined: Any) -> bool:
    """Whether a batch comes from one of the loaders, and not from all of them."""
    return bool(combined._mode == "sequential")


def batch_parts(trainer: Any) -> list[tuple[Path, Any]]:
    """If each batch is put together from all the running loaders, where each one's part lies in it."""

    def find(iterables: Any, path: Path) -> list[tuple[Path, Any]]:
        if type(iterables) not in (dict, list, tuple, collections.OrderedDict):
            return [(path, iterables)]
        members = iterables.items() if isinstance(iterables, dict) else enumerate(iterables)
        return [found for key, member in members for found in find(member, (*path, key))]

    combined = combined_loader(trainer)
    return [] if combined is None or is_sequential(combined) else find(combined.iterables, ())


class Step(NamedTuple):
    batch: Any
    batch_idx: int | None
    dataloader_idx: int


def failing_step(error: BaseException) -> Step | None:
    """The innermost step that was running, read from the traceback so that good steps cost nothing."""
    step = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "").rpartition("lightning.")[2].removeprefix("pytorch.")
        where, names = (module, frame.f_code.co_name), frame.f_locals
        if where in _STEPS and "batch" in names:
            step = Step(names["batch"], names.get("batch_idx"), names.get("dataloader_idx", 0))
    return step


_STEPS = {
    ("loops.training_epoch_loop", "advance"),
    ("loops.evaluation_loop", "_evaluation_step"),
    ("loops.prediction_loop", "_predict_step"),
}
