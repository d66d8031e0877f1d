"""Give our loaders the strategy's data rank, and check that the ranks share out the data of every loader.

The data rank is not always the world rank: ranks that hold parts of one model must get the same batches.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from batchmove._core.errors import BatchMoveError, warn
from batchmove._core.paths import type_name
from batchmove._loaders.base import LoaderEngine, loader_engine
from batchmove._loaders.iterable_engine import IterableEngine
from batchmove._loaders.planned import PlannedEngine
from batchmove._loaders.prefetch import data_ranks_from, gives_all_to_all, innermost
from batchmove._loaders.torchtext.iterators import is_torchtext_iterator
from batchmove.lightning import _compat
from batchmove.lightning._run import Run


class DataRanks(NamedTuple):
    rank: int
    size: int
    group: Any


def attach(run: Run) -> None:
    def place(loader: Any) -> None:
        ranks = _data_ranks(run.trainer)
        for ours, engine in _ours_in(loader):
            run.stay_in(engine.placed(*ranks, run.trainer.strategy.root_device), ours)
            if run.trainer.world_size > 1 and (
                ranks.size < run.trainer.world_size or not engine.find_ranks().connected
            ):
                _agree_on_seed(run.trainer.strategy, engine)
        if ranks.size > 1:
            _check(run, loader, ranks.size)

    run.on_loader(place)
    run.stay_in(data_ranks_from(lambda: _data_ranks(run.trainer).size), run)


def _data_ranks(trainer: Any) -> DataRanks:
    """What Lightning gives a DistributedSampler, and the process group of those ranks if it is not the default one."""
    given = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    mesh: Any = getattr(trainer.strategy, "device_mesh", None)
    has_own_group = "data_parallel" in (getattr(mesh, "mesh_dim_names", None) or ())
    return DataRanks(given["rank"], given["num_replicas"], mesh.get_group("data_parallel") if has_own_group else None)


def _ours_in(loader: Any) -> Iterator[tuple[Any, LoaderEngine]]:
    """Each of our loaders, from the outside in: an IterableLoader may wrap another."""
    while (engine := loader_engine(loader := innermost(loader))) is not None:
        yield loader, engine
        loader = engine.source


def _agree_on_seed(strategy: Any, engine: LoaderEngine) -> None:
    """Loaders settle this within their group. Ranks outside it, or with none as under XLA, must shuffle alike too."""
    if not engine.placement.is_default:
        return
    if isinstance(engine, PlannedEngine) and engine.shard and not engine.seed_is_given:
        engine.seed = strategy.broadcast(engine.chosen_seed)
    elif isinstance(engine, IterableEngine):
        engine.seed = strategy.broadcast(engine.seed)


def _check(run: Run, loader: Any, ranks: int) -> None:
    trainer, inner = run.trainer, innermost(loader)
    if is_torchtext_iterator(inner):
        warn(
            f"a raw torchtext {type_name(inner)} gives each of the {ranks} ranks all the data. "
            "Wrap it: batchmove.TorchtextLoader(iterator)."
        )
    elif inner is not loader and gives_all_to_all(inner, ranks):
        if run.can(_compat.HIDDEN_SAMPLER) and _compat.adds_distributed_samplers(trainer):
            raise BatchMoveError(
                f"a Prefetcher hides its DataLoader from Lightning, which adds no DistributedSampler, so each of the "
                f"{ranks} ranks would get all the data. Return the plain DataLoader and set prefetch_depth = 2."
            )
    elif (engine := loader_engine(inner)) and not engine.equal_steps and trainer.training:
        warn('training with uneven="allow" hangs if the ranks take different numbers of steps. Use "drop" or "pad".')
