"""`BatchMoveMixin`: the settings, and the two hooks by which Lightning's calls reach the run."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import UsageError
from batchmove._mover import Mover
from batchmove._pickles import public_in
from batchmove.lightning import _compat
from batchmove.lightning._attach import RUNS, expect_run
from batchmove.lightning._example_input import is_example, move_unchecked
from batchmove.lightning._run import HOOK, overrides
from batchmove.lightning._settings import rules_of
from batchmove.lightning._spawning import PortableModule


@public_in("lightning")
class BatchMoveMixin(PortableModule):
    """Moves any batch, for a LightningModule or a LightningDataModule of either Lightning package.

    It must come before the Lightning class: `class Model(BatchMoveMixin, LightningModule)`.

    Attributes:
        batch_mover: The rules: a `Mover`, or a dict of its options. A DataModule with none defers to the module.
        prefetch_depth: How many batches to copy ahead on a side stream; 0 for none.
        failed_batch_dir: Where to save a batch whose step raises.
    """

    batch_mover: Mover | Mapping[str, Any] | None = None
    prefetch_depth: int = 0
    failed_batch_dir: str | os.PathLike[str] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(BatchMoveMixin)]
        if any(_compat.is_lightnings(base) and HOOK in vars(base) for base in earlier):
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
        run = RUNS.get(id(self))
        if run is None:
            mover = rules_of(self).mover
            return move_unchecked(mover, batch, device) if is_example(self, batch) else mover.move(batch, device)
        return run.transfer(self, batch, device, dataloader_idx)

    def is_filler_step(self) -> bool:
        """Whether the running step only repeats a batch, so that this rank takes as many steps as the others.

        Logged values, torchmetrics objects and predictions leave such a step out by themselves. Ask this before you
        add a step's outputs to a list of your own.

        Raises:
            BatchMoveError: If the step has several batches, and only some of them are fillers.
        """
        run = RUNS.get(id(self))
        return run is not None and run.is_filler()

    if not TYPE_CHECKING:  # editors go on showing Lightning's signature

        def log(self, *args: Any, **kwargs: Any) -> None:
            """Lightning's `log`, with the true size of the batch as the default `batch_size`."""
            run = RUNS.get(id(self))
            if run is None or run.module is not self:
                return super().log(*args, **kwargs)
            return run.log(super().log, *args, **kwargs)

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
        expect_run(trainer, BatchMoveMixin)


_run = _compat.run_unwrapped  # a Trainer that was pickled with release 0.1 may name this
