"""`BatchMoveMixin`."""

import functools
import os
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import UsageError
from batchmove._mover import Mover, checked_mover
from batchmove.lightning import _internals
from batchmove.lightning._run import HOOK, Run, overrides
from batchmove.lightning._spawning import PortableModule

_RUNS: dict[int, Run] = {}  # by the id of the module or DataModule, which stays free of anything unpicklable


class BatchMoveMixin(PortableModule):
    """Moves any batch, for a LightningModule or a LightningDataModule of either Lightning package.

    It must come before the Lightning class: `class Model(BatchMoveMixin, LightningModule)`.

    Attributes:
        batch_mover: The rules for moving. A DataModule without any defers to the module's hook.
        prefetch_depth: How many batches to copy ahead on a side stream; 0 for none.
        failed_batch_dir: Where to save a batch whose step raises.
    """

    batch_mover: Mover | None = None
    prefetch_depth: int = 0
    failed_batch_dir: str | os.PathLike[str] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(BatchMoveMixin)]
        if any(_internals.is_lightnings(base) and HOOK in vars(base) for base in earlier):
            bases = sorted(cls.__bases__, key=lambda base: not issubclass(base, BatchMoveMixin))
            raise UsageError(
                f"in {cls.__name__}, BatchMoveMixin comes after the Lightning class, whose hook would win in "
                f"silence. Write:\n    class {cls.__name__}({', '.join(base.__name__ for base in bases)}):"
            )

        lightnings = getattr(super(), "trainer", None)
        if isinstance(lightnings, property) and object_state.definer(cls, "trainer") is BatchMoveMixin:
            # Lightning reads it many times a step, so a module keeps the getter that it had.
            cls.trainer = vars(BatchMoveMixin)["trainer"].getter(lightnings.fget)  # type: ignore[method-assign]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int = 0) -> Any:
        trainer = vars(self).get("trainer")  # only a DataModule keeps it there
        module = None if trainer is None or self.batch_mover is not None else trainer.lightning_module
        if module is not None and overrides(module, HOOK):
            return module.transfer_batch_to_device(batch, device, dataloader_idx)
        run = _RUNS.get(id(self))
        if run is None:
            return checked_mover("batch_mover", self.batch_mover).move(batch, device)
        return run.transfer(self.batch_mover, batch, device)

    # Being given a Trainer is the one event that no subclass overrides, and that happens in every process.
    @property
    def trainer(self) -> Any:
        return vars(self).get("trainer")

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        if isinstance(self, torch.nn.Module):
            inherited = super(BatchMoveMixin, type(self)).trainer  # type: ignore[misc]
            inherited.__set__(self, trainer)
        else:
            vars(self)["trainer"] = trainer
        if hasattr(type(trainer), _internals.RUN):
            setattr(trainer, _internals.RUN, functools.partial(_run, trainer))


def _run(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    delattr(trainer, _internals.RUN)
    loop = functools.partial(getattr(trainer, _internals.RUN), *args, **kwargs)
    candidates = _internals.datamodule_in_use(trainer), trainer.lightning_module
    owners = [owner for owner in candidates if isinstance(owner, BatchMoveMixin)]
    if not owners:
        return loop()
    run, outer = Run(trainer, owners), {id(owner): _RUNS[id(owner)] for owner in owners if id(owner) in _RUNS}
    _RUNS.update(dict.fromkeys(map(id, owners), run))
    try:
        return run(loop)
    finally:
        for owner in owners:
            del _RUNS[id(owner)]
        _RUNS.update(outer)  # a callback may run the module in a Trainer of its own
