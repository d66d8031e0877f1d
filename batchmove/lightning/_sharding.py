"""Check that the ranks share out the data of each loader."""

import functools
from typing import Any

from batchmove._core.errors import BatchMoveError, warn
from batchmove._core.paths import type_name
from batchmove._integrations.torchtext.classes import stock_class
from batchmove._loaders.base import loader_engine
from batchmove._loaders.prefetch import gives_all_to_all, innermost
from batchmove.lightning import _compat
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    run.on_loader(functools.partial(_check, run))


def _check(run: Run, loader: Any) -> None:
    trainer, inner = run.trainer, innermost(loader)
    ranks = trainer.world_size
    if ranks == 1:
        return
    if stock_class(inner, "Iterator"):
        warn(
            f"a raw torchtext {type_name(inner)} gives each of the {ranks} ranks all the data. "
            "Wrap it: batchmove.TorchtextLoader(iterator)."
        )
    elif inner is not loader and gives_all_to_all(inner):
        if run.can(_compat.HIDDEN_SAMPLER) and _compat.adds_distributed_samplers(trainer):
            raise BatchMoveError(
                f"a Prefetcher hides its DataLoader from Lightning, which adds no DistributedSampler, so each of the "
                f"{ranks} ranks would get all the data. Return the plain DataLoader and set prefetch_depth = 2."
            )
    elif (engine := loader_engine(inner)) and not engine.equal_steps and trainer.training:
        warn('training with uneven="allow" hangs if the ranks take different numbers of steps. Use "drop" or "pad".')
