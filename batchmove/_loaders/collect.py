"""`collect`: every rank's outputs as one batch, in dataset order.

A loader that shuffles, buckets or shards gives its samples in an order of its own, and may repeat a few so that every
rank takes the same number of steps. It knows each step's dataset rows, so the outputs can be put back, each once.
"""

import itertools
import pickle
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch

from batchmove._core.errors import BatchMoveError, UsageError, require_int
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import type_name
from batchmove._core.routes import Kind
from batchmove._epochs.plan import Rows
from batchmove._epochs.ranks import Ranks
from batchmove._loaders.planned import PlannedLoader, ranks_of
from batchmove._loaders.prefetch import innermost
from batchmove._mover import Mover, Options, move_shard, mover_for, reorder, routes_of
from batchmove._pickles import public
from batchmove._spawn import pickled


@public
def collect(outputs: Iterable[Any], loader: Any, *, dst: int | None = None, **options: Unpack[Options]) -> Any:
    """All ranks' outputs as one batch on the host, in dataset order, with each sample once. Every rank must call it.

    Args:
        outputs: One batch of any type for each of this rank's steps in the loader's current epoch. Those of the
            last steps, which only repeat a sample to keep the ranks in step, may be left out.
        loader: The `DatasetLoader` or `TorchtextLoader` that gave the steps, or a `Prefetcher` around it.
        dst: The only rank that gets the result. The others get `None`.
        **options: Those of `Mover`, such as `dims` and `pad`.

    Returns:
        What one step over the whole dataset would have given.

    Raises:
        BatchMoveError: On every rank, if a sample has no output, or if the outputs cannot be joined. A value that is
            not per sample and differs between steps, such as a loss, cannot be, unless `dims` sets it to `None`.

    >>> from batchmove import DatasetLoader
    >>> loader = DatasetLoader(["a", "ccc", "bb"], 2, lengths=len)
    >>> collect([[text.upper() for text in batch] for batch in loader], loader)
    ['A', 'CCC', 'BB']
    """
    planned, mover = _planned(loader), mover_for(options)
    ranks = ranks_of(planned)
    _check_ranks(ranks, dst)
    try:
        steps = planned.rows()
        listed = _listed(outputs, steps)
    except Exception as error:
        ranks.share_failure(error, "collect")
    ranks.share_failure(None, "collect")
    done = steps[: len(listed)]
    shares = ranks.exchange(_RanksOutputs(_flat(steps), len(steps), len(done), len(_flat(done))))
    order = _order(shares)
    try:
        joined = _joined(mover, listed, done) if listed else None
        parcel = pickled(joined, "the outputs") if ranks.connected else joined
    except Exception as error:
        ranks.share_failure(error, "collect")
    ranks.share_failure(None, "collect")
    parcels = ranks.exchange(parcel, dst)
    if dst not in (None, ranks.rank):
        return None
    with_outputs = [rank for rank, share in enumerate(shares) if share.outputs]
    batches = [joined if rank == ranks.rank else pickle.loads(parcels[rank]) for rank in with_outputs]
    return reorder(mover, batches, [shares[rank].samples for rank in with_outputs], order)


class _RanksOutputs(NamedTuple):
    """One rank's part of the epoch."""

    rows: Rows
    """The dataset rows of all its steps."""
    steps: int
    outputs: int
    samples: int
    """How many of `rows` its outputs stand for."""


def _planned(loader: Any) -> PlannedLoader:
    loader = innermost(loader)
    if not isinstance(loader, PlannedLoader):
        raise UsageError(
            f"collect needs to know each step's dataset rows, which a {type_name(loader)} does not tell. "
            "Use a DatasetLoader or a TorchtextLoader; or, to join outputs as they came, batchmove.concat."
        )
    return loader


def _check_ranks(ranks: Ranks, dst: int | None) -> None:
    if dst is not None and require_int("dst", dst, 0) >= ranks.world_size:
        raise UsageError(f"dst is {dst}, but the loader's data is shared by {ranks.world_size} rank(s).")
    if ranks.world_size > 1 and not ranks.connected:
        raise BatchMoveError(
            f"collect cannot reach the other ranks: the loader is rank {ranks.rank} of {ranks.world_size}, but no "
            "process group holds just those. Call torch.distributed.init_process_group, or give the loader its "
            "process_group; or save loader.rows() beside each rank's outputs."
        )


def _listed(outputs: Any, steps: list[list[int]]) -> list[Any]:
    if isinstance(outputs, str | Mapping | torch.Tensor) or not isinstance(outputs, Iterable):
        raise UsageError(f"outputs must be a list with one batch for each step, not a {type_name(outputs)}.")
    listed = list(outputs)
    # A step that only repeats a sample has one row, so the outputs of larger steps are surely missing.
    if len(listed) > len(steps) or any(len(rows) > 1 for rows in steps[len(listed) :]):
        raise _not_one_for_each_step(len(listed), len(steps), "this rank")
    if not steps:
        raise BatchMoveError("there is nothing to collect: the loader's epoch has no steps.")
    return listed


def _not_one_for_each_step(outputs: int, steps: int, where: str) -> BatchMoveError:
    return BatchMoveError(
        f"collect was given {outputs} output(s), but the loader's epoch has {steps} step(s) on {where}. Pass one for "
        "each step of a whole epoch: without limit_predict_batches, without those of earlier epochs or a sanity "
        "check, and with those from before a resume."
    )


def _joined(mover: Mover, outputs: list[Any], steps: list[list[int]]) -> Any:
    """This rank's outputs as one batch, which holds neither a graph nor the larger tensors that they are views of."""
    if not any(_may_have_samples(place) for place in places_in(outputs[0], routes_of(mover))):
        raise UsageError(
            f"collect needs a value for each sample, but a step's output is a {type_name(outputs[0])} with no batch "
            "axis. Return a tensor or a list with one entry for each sample; for a mean, use self.log or all_reduce."
        )
    sizes = list(map(len, steps))
    with torch.no_grad():
        on_host = [move_shard(mover, output, "cpu") for output in outputs]
        return reorder(mover, on_host, sizes, range(sum(sizes)))


def _may_have_samples(place: Place) -> bool:
    if place.route.kind is Kind.OPEN and not isinstance(place.obj, torch.Tensor | np.ndarray):
        return isinstance(place.obj, Sized) and not isinstance(place.obj, Mapping)
    return not isinstance(place.obj, str | float | int | None) and getattr(place.obj, "ndim", 1) > 0


def _flat(steps: list[list[int]]) -> Rows:
    return np.fromiter(itertools.chain.from_iterable(steps), np.int64)


def _order(shares: list[_RanksOutputs]) -> list[int]:
    """Where each dataset row first lies in the ranks' outputs, laid end to end."""
    planned = np.concatenate([share.rows for share in shares])
    # A row is repeated only if there are too few to give every step of every rank one.
    if len(np.unique(planned)) < len(planned) != sum(share.steps for share in shares):
        raise BatchMoveError(
            "the ranks' loaders are in different epochs, so some samples have no output. Call set_epoch with the "
            "same number on every rank."
        )
    given, order = np.unique(np.concatenate([share.rows[: share.samples] for share in shares]), return_index=True)
    for rank, share in enumerate(shares):
        if not np.isin(share.rows, given).all():
            raise _not_one_for_each_step(share.outputs, share.steps, f"rank {rank}")
    return order.tolist()  # type: ignore[no-any-return]
