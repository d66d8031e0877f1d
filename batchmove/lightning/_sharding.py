"""Give our loaders the strategy's data rank, and check that the ranks share out the data of every loader.

The data rank is not always the world rank: ranks that hold parts of one model must get the same batches.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from batchmove._core.errors import BatchMoveError, warn
from batchmove._core.paths import type_name
from batchmove._epochs.seeding import LoaderSeed
from batchmove._integrations.torchtext.classes import is_stock
from batchmove._loaders.base import Loader, saved_position, source_of, tracker_of
from batchmove._loaders.prefetch import data_ranks_from, innermost, is_unsharded
from batchmove._loaders.sources import length_of
from batchmove._loaders.stream.loader import IterableLoader
from batchmove._loaders.torchtext import TorchtextLoader
from batchmove._loaders.torchtext.iterators import is_torchtext_iterator
from batchmove.lightning import _compat
from batchmove.lightning._run import Run

_STEP = "iterations_this_epoch"  # in torchtext's own state


class DataRanks(NamedTuple):
    rank: int
    size: int
    group: Any


def attach(run: Run) -> None:
    def place(original: Callable[[Any], Any], loader: Any) -> Any:
        trainer, ranks = run.trainer, _data_ranks(run.trainer)
        if is_torchtext_iterator(loader):
            loader = _shared_out(run, loader, ranks.size)
        for ours in _ours_in(loader):
            tracker = tracker_of(ours)
            run.stay_in(tracker.placed(*ranks, trainer.strategy.root_device), ours)
            if trainer.world_size > 1 and tracker.placement.is_default and not tracker.ranks_can_agree():
                _agree_on_seed(trainer.strategy, tracker.seed)
        if ranks.size > 1:
            _check(run, loader, ranks.size)
        return original(loader)

    run.wrap(run.trainer.strategy, "process_dataloader", place)
    run.stay_in(data_ranks_from(lambda: _data_ranks(run.trainer).size), run)


def _shared_out(run: Run, iterator: Any, ranks: int) -> Any:
    """A raw torchtext iterator would give each rank all the data. On one it stays raw, unless it was saved wrapped."""
    trainer, can_resume = run.trainer, not _compat.missing_names(run.trainer, _compat.RESUMING)
    states = _compat.loader_states_to_load(trainer) if trainer.training and can_resume else []
    is_plannable = is_stock(iterator, "__iter__") and isinstance(getattr(iterator.dataset, "fields", None), Mapping)
    raw = [index for index, state in enumerate(states) if isinstance(state, Mapping) and _STEP in state]
    if ranks == 1 and (raw or not any(map(saved_position, states))):
        return iterator
    loader = TorchtextLoader(iterator) if is_plannable else IterableLoader(iterator)
    if raw and trainer.fit_loop.restarting:
        if 0 < states[raw[0]][_STEP] < (length_of(iterator) or math.inf):
            raise BatchMoveError(
                "cannot resume this epoch: the checkpoint is from within an epoch of a raw torchtext iterator, whose "
                f"order cannot be shared out among {ranks} ranks. Finish it on one, or resume from an epoch's end."
            )
        states[raw[0]] = loader.state_dict()
    return loader


def _data_ranks(trainer: Any) -> DataRanks:
    """What Lightning gives a DistributedSampler, and the process group of those ranks if it is not the default one."""
    given = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    mesh: Any = getattr(trainer.strategy, "device_mesh", None)
    has_own_group = "data_parallel" in (getattr(mesh, "mesh_dim_names", None) or ())
    return DataRanks(given["rank"], given["num_replicas"], mesh.get_group("data_parallel") if has_own_group else None)


def _ours_in(loader: Any) -> Iterator[Loader]:
    """Each of our loaders, from the outside in: an IterableLoader may wrap another."""
    while isinstance(loader := innermost(loader), Loader):
        yield loader
        loader = source_of(loader)


def _agree_on_seed(strategy: Any, seed: LoaderSeed) -> None:
    """Loaders settle this within their group. Ranks outside it, or with none as under XLA, must shuffle alike too."""
    if not seed.is_given:
        seed.value = strategy.broadcast(seed.own())


def _check(run: Run, loader: Any, ranks: int) -> None:
    trainer, inner = run.trainer, innermost(loader)
    if is_torchtext_iterator(inner):
        raise BatchMoveError(
            f"a Prefetcher hides a raw torchtext {type_name(inner)}, which would give each of the {ranks} ranks all "
            "the data. Return the iterator itself and set prefetch_depth = 2."
        )
    if inner is not loader and is_unsharded(inner, ranks):
        if run.can(_compat.HIDDEN_SAMPLER) and _compat.adds_distributed_samplers(trainer):
            raise BatchMoveError(
                f"a Prefetcher hides its DataLoader from Lightning, which adds no DistributedSampler, so each of the "
                f"{ranks} ranks would get all the data. Return the plain DataLoader and set prefetch_depth = 2."
            )
    elif isinstance(inner, Loader) and not tracker_of(inner).equal_steps and trainer.training:
        warn('training with uneven="allow" hangs if the ranks take different numbers of steps. Leave it out.')
