"""`collect`: every rank's outputs as one batch, in dataset order."""

import io
import itertools
import pickle
from collections.abc import Iterable, Mapping, Sized
from typing import Any, Unpack

import numpy as np
import torch

from batchmove._core.errors import BatchMoveError, UsageError, require_int
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import type_name
from batchmove._core.routes import Kind
from batchmove._engine import Engine
from batchmove._loaders.base import loader_engine
from batchmove._loaders.plan import Rows
from batchmove._loaders.planned import PlannedEngine
from batchmove._loaders.prefetch import innermost
from batchmove._loaders.ranks import Ranks
from batchmove._mover import Options, engine_of, mover_for
from batchmove._pickles import public
from batchmove._spawn import Pickler, unpicklable


@public
def collect(outputs: Iterable[Any], loader: Any, *, dst: int | None = None, **options: Unpack[Options]) -> Any:
    """All ranks' outputs as one batch on the host, in dataset order, with each sample once. Every rank must call it.

    Args:
        outputs: One batch of any type for each of this rank's steps in the loader's current epoch.
        loader: The `DatasetLoader` or `TorchtextLoader` that gave the steps, or a `Prefetcher` around it.
        dst: The only rank that gets the result. The others get `None`.
        **options: Those of `Mover`, such as `dims` and `pad`.

    >>> from batchmove import DatasetLoader
    >>> loader = DatasetLoader(["a", "ccc", "bb"], 2, lengths=len)
    >>> collect([[text.upper() for text in batch] for batch in loader], loader)
    ['A', 'CCC', 'BB']
    """
    planned, engine = _planned(loader), engine_of(mover_for(options))
    ranks = planned.current()[1]
    _check_ranks(ranks, dst)
    try:
        steps = planned.rows()
        joined = _joined(engine, outputs, steps)
        parcel = _pickled(joined) if ranks.connected else joined
    except Exception as error:
        ranks.share_failure(error, "collect")
    ranks.share_failure(None, "collect")
    parcels, rows = zip(*ranks.exchange((parcel, _flat(steps)), dst), strict=True)
    if dst not in (None, ranks.rank):
        return None
    shares = [joined if rank == ranks.rank else pickle.loads(parcel) for rank, parcel in enumerate(parcels)]
    return engine.splitting.reorder(shares, list(map(len, rows)), _order(rows, len(steps)))


def _planned(loader: Any) -> PlannedEngine:
    engine = loader_engine(innermost(loader))
    if not isinstance(engine, PlannedEngine):
        raise UsageError(
            f"collect needs to know each step's dataset rows, which a {type_name(innermost(loader))} does not tell. "
            "Use a DatasetLoader or a TorchtextLoader; or, to join outputs as they came, batchmove.concat."
        )
    return engine


def _check_ranks(ranks: Ranks, dst: int | None) -> None:
    if dst is not None and require_int("dst", dst, 0) >= ranks.world_size:
        raise UsageError(f"dst is {dst}, but the loader's data is shared by {ranks.world_size} rank(s).")
    if ranks.world_size > 1 and not ranks.connected:
        raise BatchMoveError(
            f"collect cannot reach the other ranks: the loader is rank {ranks.rank} of {ranks.world_size}, but no "
            "process group holds just those. Call torch.distributed.init_process_group, or give the loader its "
            "process_group; or save loader.rows() beside each rank's outputs."
        )


def _joined(engine: Engine, outputs: Any, steps: list[list[int]]) -> Any:
    """This rank's outputs as one batch, which holds neither a graph nor the larger tensors that they are views of."""
    if isinstance(outputs, str | Mapping | torch.Tensor) or not isinstance(outputs, Iterable):
        raise UsageError(f"outputs must be a list with one batch for each step, not a {type_name(outputs)}.")
    if len(outputs := list(outputs)) != len(steps):
        raise BatchMoveError(
            f"collect was given {len(outputs)} output(s), but the loader's epoch has {len(steps)} step(s) on this "
            "rank. Pass one for each step of a whole epoch: without limit_predict_batches, without those of earlier "
            "epochs or a sanity check, and with those from before a resume."
        )
    if not steps:
        raise BatchMoveError("there is nothing to collect: the loader's epoch has no steps.")
    if not any(_may_have_samples(place) for place in places_in(outputs[0], engine.routes)):
        raise UsageError(
            f"collect needs a value for each sample, but a step's output is a {type_name(outputs[0])} with no batch "
            "axis. Return a tensor or a list with one entry for each sample; for a mean, use self.log or all_reduce."
        )
    sizes = list(map(len, steps))
    with torch.no_grad():
        on_host = [engine.move_shard(output, "cpu") for output in outputs]
        return engine.splitting.reorder(on_host, sizes, range(sum(sizes)))


def _may_have_samples(place: Place) -> bool:
    if place.route.kind is Kind.OPEN and not isinstance(place.obj, torch.Tensor | np.ndarray):
        return isinstance(place.obj, Sized) and not isinstance(place.obj, Mapping)
    return not isinstance(place.obj, str | float | int | None) and getattr(place.obj, "ndim", 1) > 0


def _pickled(outputs: Any) -> bytes:
    try:
        Pickler(file := io.BytesIO()).dump(outputs)
    except Exception as error:
        raise unpicklable(outputs, "the outputs", error) from error
    return file.getvalue()


def _flat(steps: list[list[int]]) -> Rows:
    return np.fromiter(itertools.chain.from_iterable(steps), np.int64)


def _order(rows: Iterable[Rows], steps: int) -> list[int]:
    """Where each dataset row first lies in the ranks' outputs, laid end to end."""
    everyones = np.concatenate(rows := list(rows))
    order: list[int] = np.unique(everyones, return_index=True)[1].tolist()
    # A row is repeated only if there are too few to give every step of every rank one.
    if len(order) < len(everyones) != steps * len(rows):
        raise BatchMoveError(
            "the ranks' loaders are in different epochs, so some samples have no output. Call set_epoch with the "
            "same number on every rank."
        )
    return order
