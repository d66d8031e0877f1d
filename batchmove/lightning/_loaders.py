"""What happens to each loader that Lightning sets up: `attach` has the steps in order.

The main one is to share the data out. Our loaders get the strategy's data rank, which is not always the world rank:
ranks that hold parts of one model must get the same batches. A raw torchtext iterator, which would give every rank all
the data, is wrapped in one of our loaders. Any other loader that would do that is refused.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from batchmove._core.errors import BatchMoveError, warn
from batchmove._core.object_state import with_attribute
from batchmove._core.paths import type_name
from batchmove._epochs.ranks import Ranks
from batchmove._loaders.base import Loader, saved_position, source_of, tracker_of
from batchmove._loaders.prefetch import data_ranks_from, innermost, is_unsharded
from batchmove._loaders.sources import length_of, on_host
from batchmove._loaders.stream.loader import IterableLoader
from batchmove._torchtext.loader import TorchtextLoader
from batchmove._torchtext.objects import is_stock, is_torchtext_iterator
from batchmove.lightning import _compat, _steps
from batchmove.lightning._run import Run

_STEP = "iterations_this_epoch"  # in torchtext's own state


def attach(run: Run) -> None:
    def process(original: Callable[[Any], Any], loader: Any) -> Any:
        ranks = data_ranks(run.trainer)
        _build_batches_on_host(run, innermost(loader))
        if is_torchtext_iterator(loader):
            loader = _shared_out(run, loader, ranks.world_size)
        _give_ranks(run, loader, ranks)
        if isinstance(ours := innermost(loader), Loader) and not (run.trainer.training or run.trainer.predicting):
            run.stay_in(with_attribute(tracker_of(ours), "is_being_scored", True), ours)
        if ranks.world_size > 1:
            _check_sharing(run, loader, ranks.world_size)
        for watch in run.loader_watchers:
            watch(loader)
        processed = original(loader)
        _steps.note_strategys_wrapper(processed, loader)
        return processed

    run.wrap(run.trainer.strategy, "process_dataloader", process)
    run.stay_in(data_ranks_from(lambda: data_ranks(run.trainer).world_size), run)


def _build_batches_on_host(run: Run, loader: Any) -> None:
    """torchtext builds them on its iterator's `device`, where the rules could no longer act on them."""
    if run.hands_over_iterator() or run.has_own_transfer():  # then it may be that nothing else moves the batch
        return
    if isinstance(loader, Loader) or (is_torchtext_iterator(loader) and loader.device is not None):
        run.stay_in(on_host(loader), loader)


def _shared_out(run: Run, iterator: Any, ranks: int) -> Any:
    """A raw torchtext iterator in one of our loaders. On one rank it stays raw, unless it was saved wrapped."""
    trainer, can_resume = run.trainer, not _compat.missing_names(run.trainer, _compat.RESUMING)
    states = _compat.loader_states_to_load(trainer) if trainer.training and can_resume else []
    raw = [index for index, state in enumerate(states) if isinstance(state, Mapping) and _STEP in state]
    was_saved_wrapped = not raw and any(map(saved_position, states))
    if ranks == 1 and not was_saved_wrapped:
        return iterator
    is_plannable = is_stock(iterator, "__iter__") and isinstance(getattr(iterator.dataset, "fields", None), Mapping)
    loader = TorchtextLoader(iterator) if is_plannable else IterableLoader(iterator)
    if raw and trainer.fit_loop.restarting:
        if 0 < states[raw[0]][_STEP] < (length_of(iterator) or math.inf):
            raise BatchMoveError(
                "cannot resume this epoch: the checkpoint is from within an epoch of a raw torchtext iterator, whose "
                f"order cannot be shared out among {ranks} ranks. Finish it on one, or resume from an epoch's end."
            )
        states[raw[0]] = loader.state_dict()
    return loader


def data_ranks(trainer: Any) -> Ranks:
    """What Lightning gives a DistributedSampler, and the process group of those ranks if it is not the default one."""
    given = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    mesh: Any = getattr(trainer.strategy, "device_mesh", None)
    has_own_group = "data_parallel" in (getattr(mesh, "mesh_dim_names", None) or ())
    return Ranks(given["rank"], given["num_replicas"], group=mesh.get_group("data_parallel") if has_own_group else None)


def _give_ranks(run: Run, loader: Any, ranks: Ranks) -> None:
    """To each of our loaders, from the outside in: an IterableLoader may wrap another."""
    strategy = run.trainer.strategy
    while isinstance(loader := innermost(loader), Loader):
        tracker = tracker_of(loader)
        run.stay_in(tracker.placed(ranks.rank, ranks.world_size, ranks.group, strategy.root_device), loader)
        # Loaders agree on a seed within their group. Ranks outside it, or with none as under XLA, must shuffle alike.
        chooses_its_seed = tracker.placement.is_default and not tracker.seed.is_given
        if run.trainer.world_size > 1 and chooses_its_seed and not tracker.ranks_can_agree():
            tracker.seed.value = strategy.broadcast(tracker.seed.own())
        loader = source_of(loader)


def _check_sharing(run: Run, loader: Any, ranks: int) -> None:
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
