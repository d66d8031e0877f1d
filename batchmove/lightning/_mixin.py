"""`BatchMoveMixin`, and the start of a run, at which all its features are attached to the Trainer.

Lightning moves a batch with a mover that misses many types, guesses how many samples it has, and knows nothing of a
loader's place. A module that inherits the mixin gets all that put right for the length of each `fit`, `validate`,
`test` or `predict`. `_begin_run` lists the features, and each has a file beside this one.
"""

import functools
import multiprocessing.context
import multiprocessing.reduction
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from batchmove._core import object_state
from batchmove._core.errors import UsageError
from batchmove._mover import Mover
from batchmove._pickles import public_in
from batchmove._registry import SpawnRegistrations
from batchmove._spawn import Portable
from batchmove.lightning import (
    _compat,
    _epoch_lengths,
    _failure,
    _fillers,
    _loaders,
    _predictions,
    _prefetch,
    _resume,
    _step_seeds,
    _steps,
    _synced_logs,
    _wrappers,
)
from batchmove.lightning._logged_means import LoggedMeans
from batchmove.lightning._run import HOOK, Replacement, Run, overrides
from batchmove.lightning._settings import rules_of
from batchmove.lightning._transfer import Transfer, is_example, move_example


class _Running(NamedTuple):
    """A run, with the two features that the mixin's own methods call."""

    run: Run
    transfer: Transfer
    means: LoggedMeans


_RUNNING: dict[int, _Running] = {}
"""By the id of the module or DataModule, which so stays free of anything unpicklable."""


@public_in("lightning")
class BatchMoveMixin(Portable):
    """Moves any batch, for a LightningModule or a LightningDataModule of either Lightning package.

    It must come before the Lightning class: `class Model(BatchMoveMixin, LightningModule)`.

    Attributes:
        batch_mover: The rules: a `Mover`, or a dict of its options. A DataModule with none defers to the module.
        prefetch_depth: How many batches to copy ahead on a side stream; 0 for none.
        failed_batch_dir: Where to save a batch whose step raises.
        seed_steps: Seed the generators for each training step, so that a resumed fit draws what an unbroken one does.

    Raises:
        BatchMoveError: When a class is defined with the mixin after the Lightning class.
    """

    batch_mover: Mover | Mapping[str, Any] | None = None
    prefetch_depth: int = 0
    failed_batch_dir: str | os.PathLike[str] | None = None
    seed_steps: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(BatchMoveMixin)]
        if any(_compat.is_lightnings(base) and HOOK in vars(base) for base in earlier):
            bases = sorted(cls.__bases__, key=lambda base: not issubclass(base, BatchMoveMixin))
            raise UsageError(
                f"in {cls.__name__}, BatchMoveMixin comes after the Lightning class, whose hook would win in "
                f"silence. Write:\n    class {cls.__name__}({', '.join(base.__name__ for base in bases)}):"
            )

        inherited = getattr(super(), "trainer", None)
        if isinstance(inherited, property) and object_state.definer(cls, "trainer") is BatchMoveMixin:
            # Lightning reads it many times a step, so a module keeps the getter that it had.
            cls.trainer = vars(BatchMoveMixin)["trainer"].getter(inherited.fget)  # type: ignore[method-assign]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int = 0) -> Any:
        """Lightning's hook. It moves a batch of any type, under the rules and the Trainer's precision.

        Args:
            batch: What the loader gave. It is not changed.
            device: Where it is to go.
            dataloader_idx: Which loader it is from.

        Returns:
            A batch of the same types and structure, on `device`.

        Raises:
            BatchMoveError: If a part cannot be moved, or a rule cannot be obeyed.
        """
        trainer = vars(self).get("trainer")  # only a DataModule keeps it there
        if trainer is not None and self.batch_mover is None:
            module = trainer.lightning_module
            if module is not None and overrides(module, HOOK):
                return module.transfer_batch_to_device(batch, device, dataloader_idx)
        if running := _RUNNING.get(id(self)):
            return running.transfer.move(self, batch, device, dataloader_idx)
        mover = rules_of(self).mover
        return move_example(mover, batch, device) if is_example(self, batch) else mover.move(batch, device)

    def is_filler_step(self) -> bool:
        """Whether the running step only repeats a batch, so that this rank takes as many steps as the others.

        With `on_error="skip"`, that is also so of a batch that had no good sample. Logged values, torchmetrics objects
        and predictions leave such a step out by themselves. Ask this before you add its outputs to a list of your own.

        Returns:
            `False` outside a step, and with loaders that are not batchmove's.

        Raises:
            BatchMoveError: If the step has several batches, and only some of them are fillers.
        """
        running = _RUNNING.get(id(self))
        return running is not None and _fillers.is_filler(running.run)

    if not TYPE_CHECKING:  # editors go on showing Lightning's signature

        def log(self, *args: Any, **kwargs: Any) -> None:
            """Lightning's `log`, with the true size of the batch as the default `batch_size`."""
            running = _RUNNING.get(id(self))
            if running is None or running.run.module is not self:
                return super().log(*args, **kwargs)
            return running.means.log(super().log, *args, **kwargs)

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
        if _compat.is_trainer(trainer):
            _expect_run(trainer)

    def _batchmove_on_unpicklable(self, state: dict[str, Any]) -> None:
        """Refuse nothing that would work without the mixin."""
        if not _is_spawning():
            return  # it may be deepcopy, which can copy much that cannot be pickled
        try:
            multiprocessing.reduction.ForkingPickler.dumps(state)
        except Exception:
            super()._batchmove_on_unpicklable(state)

    def _batchmove_loaded_first(self) -> Any:
        """The handlers that the user registered go along to a spawned rank."""
        return SpawnRegistrations() if _is_spawning() else None


def _is_spawning() -> bool:
    return multiprocessing.context.get_spawning_popen() is not None


def _expect_run(trainer: Any) -> None:
    """Begin a run when this Trainer next starts. The strategy's first task then is `setup_environment`."""

    def begin(original: Callable[[], None]) -> None:
        waiting.undo()
        _begin_run(trainer)
        original()

    if not isinstance(_compat.method(trainer, trainer.strategy, "setup_environment"), Replacement):
        waiting = Replacement(trainer.strategy, "setup_environment", begin)


def _begin_run(trainer: Any) -> None:
    for unfinished in [running.run for running in _RUNNING.values() if running.run.trainer is trainer]:
        unfinished.end()  # an `on_exception` hook raised, so Lightning did not tear down
    run = Run(trainer, BatchMoveMixin)
    if not run.owners:
        return
    run.before(trainer.strategy, "teardown", run.end)
    run.rules()  # so that a bad `batch_mover` is refused at once

    # Where two features wrap the same method, the later one's wrapper is the outer one.
    transfer = Transfer(run)
    _wrappers.attach(run, transfer)
    _resume.attach(run)
    means = LoggedMeans(run)
    _synced_logs.attach(run)
    _fillers.attach(run)
    _epoch_lengths.attach(run)
    _predictions.attach(run)
    _loaders.attach(run)
    _prefetch.attach(run)
    _failure.attach(run, transfer)
    _steps.attach(run)
    _step_seeds.attach(run)

    for key in map(id, run.owners):
        if key in _RUNNING:  # a callback is running the module in a Trainer of its own, and the outer run will go on
            run.on_end(functools.partial(_RUNNING.update, {key: _RUNNING[key]}))
        else:
            run.on_end(functools.partial(_RUNNING.pop, key))
        _RUNNING[key] = _Running(run, transfer, means)


_run = _compat.run_unwrapped  # stored Trainers of release 0.1 name this
