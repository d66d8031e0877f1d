"""`seed_steps`: give each training step random numbers that follow from its place in the fit.

A checkpoint holds no generator. So after a resume, dropout draws other masks than the unbroken fit would have, or those
of the first steps all over again. With a seed for each step, it does not matter where the process began.

The seed is set once the batch is drawn, since a loader takes more random numbers in the step in which it resumes. The
program's own generators on the host are put back after the step: they may split data alike on every rank.

A batch that the optimizer has not stepped on is taken again after a resume, and must not count twice in BatchNorm's
statistics. So a checkpoint gets the buffers as they were before that batch.

DDP regroups the gradients after the first step of each start. From three ranks on, the grouping decides the order in
which the ranks' values are added, and so their rounding. So it is settled before any step.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from batchmove._epochs import plan
from batchmove._epochs.seeding import host_generators_kept, seed_host
from batchmove._loaders.base import Loader, tracker_of
from batchmove._loaders.prefetch import innermost
from batchmove._torch_compat import settle_buckets
from batchmove.lightning import _compat
from batchmove.lightning._loaders import data_ranks
from batchmove.lightning._run import Run

_STEPS = 31
"""It marks the random stream, which must be none of those that a loader derives from the same seed."""


def attach(run: Run) -> None:
    def begin() -> None:
        if run.setting("seed_steps"):
            run.require(_compat.STEP_SEEDS)
            _SeededSteps(run)
            if isinstance(run.trainer.model, DistributedDataParallel) and run.trainer.world_size > 2:
                settle_buckets(run.trainer.model)

    if run.trainer.state.fn == "fit":
        run.after_setup(begin)


class _SeededSteps:
    def __init__(self, run: Run) -> None:
        self._trainer, self._rank = run.trainer, data_ranks(run.trainer).rank
        self._programs_seed: int = run.trainer.strategy.broadcast(torch.initial_seed())
        self._step_draws = run.hands_over_iterator("train")
        self._awaiting_seed: contextlib.ExitStack | None = None
        """The scope of the running step, until it is seeded."""
        self._buffers: dict[str, torch.Tensor] = {}
        self._buffers_from = -1
        """The count of optimizer steps when they were copied."""
        run.add_callback({"on_save_checkpoint": self._save_earlier_buffers})
        run.wrap(run.trainer.fit_loop.epoch_loop, "advance", self._draw_and_train)
        run.wrap(run.trainer.precision_plugin, "convert_input", self._begin_transfer)

    def _draw_and_train(self, original: Callable[[Any], None], fetcher: Any) -> None:
        with contextlib.ExitStack() as scope:
            scope.callback(setattr, self, "_awaiting_seed", None)
            self._awaiting_seed = scope
            if self._step_draws:  # then Lightning transfers nothing
                self._seed_step()
            original(fetcher)

    def _begin_transfer(self, original: Callable[[Any], Any], batch: Any) -> Any:
        self._seed_step()
        return original(batch)

    def _seed_step(self) -> None:
        scope, self._awaiting_seed = self._awaiting_seed, None
        if scope is None:
            return
        loop = self._trainer.fit_loop
        epoch, step = loop.epoch_progress.current.processed, loop.epoch_loop.batch_progress.current.ready
        ours = self._our_loader()
        fits_seed = self._programs_seed if ours is None else tracker_of(ours).chosen_seed
        seed = plan.derived_seed(fits_seed, epoch, _STEPS, self._rank, step)
        scope.enter_context(host_generators_kept())
        seed_host(seed)
        torch.manual_seed(seed)  # for the devices
        if ours is not None:
            self._copy_buffers()

    def _our_loader(self) -> Loader | None:
        """The first of them. A checkpoint holds its seed."""
        loaders = map(innermost, _compat.loaders_of(self._trainer, "train").flattened)
        return next((loader for loader in loaders if isinstance(loader, Loader)), None)

    def _copy_buffers(self) -> None:
        module, optimizer_steps = self._trainer.lightning_module, self._trainer.global_step
        if module.automatic_optimization and optimizer_steps != self._buffers_from:
            buffers = module.named_buffers(remove_duplicate=False)
            self._buffers = {name: buffer.detach().clone() for name, buffer in buffers if not is_lazy(buffer)}
            self._buffers_from = optimizer_steps

    def _save_earlier_buffers(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.global_step == self._buffers_from:
            state = checkpoint["state_dict"]
            state.update({name: buffer for name, buffer in self._buffers.items() if name in state})
