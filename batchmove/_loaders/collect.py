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

from batchmove._core.errors import BatchMoveError, UsageError, is_scalar_array, require_flag, require_int
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import type_name
from batchmove._core.routes import Kind
from batchmove._epochs.plan import Rows
from batchmove._epochs.ranks import Ranks
from batchmove._loaders.base import tracker_of
from batchmove._loaders.collate_order import as_collated
from batchmove._loaders.dataset import DatasetLoader
from batchmove._loaders.dataset.loader import skips_bad_samples
from batchmove._loaders.planned import PlannedLoader, cursor_of, has_left_its_order, ranks_of
from batchmove._loaders.prefetch import batches_ahead, innermost
from batchmove._mover import Mover, Options, move_shard, mover_for, reorder, routes_of
from batchmove._pickles import public
from batchmove._spawn import pickled


@public
def collect(
    outputs: Iterable[Any],
    loader: Any,
    *,
    dst: int | None = None,
    return_rows: bool = False,
    **options: Unpack[Options],
) -> Any:
    """All ranks' outputs as one batch on the host, in dataset order, with each sample once. Every rank must call it.

    Args:
        outputs: One batch of any type for each step that this rank has taken in the loader's current epoch. Those of
            the fillers may be left out.
        loader: The `DatasetLoader` or `TorchtextLoader` that gave the steps, or a `Prefetcher` around it.
        dst: The only rank that gets the result. The others get `None`.
        return_rows: Give `(outputs, rows)`, where `rows` is the list of their dataset rows.
        **options: Those of `Mover`, such as `dims` and `pad`.

    Returns:
        What one step over the whole dataset would have given: entry `i` is for row `i`. In a validation or a test that
        Lightning cuts short under the mixin, it has the rows that ran.

    Raises:
        BatchMoveError: On every rank: if a step has no output; without `return_rows`, if a row was left out, so that
            the later entries would move up; and if the outputs cannot be joined. A value that is not per sample and
            differs between steps, such as a loss, cannot be, unless `dims` sets it to `None`.

    >>> from batchmove import DatasetLoader
    >>> loader = DatasetLoader(["a", "ccc", "bb"], 2, lengths=len)
    >>> collect([[text.upper() for text in batch] for batch in loader], loader)
    ['A', 'CCC', 'BB']
    """
    planned, mover = _planned(loader), mover_for(options)
    ranks = ranks_of(planned)
    _check_ranks(ranks, dst)
    return_rows = require_flag("return_rows", return_rows)
    try:
        joined, share = _own_part(_listed(outputs), loader, mover)
        parcel = pickled(joined, "the outputs") if ranks.connected and dst != ranks.rank else b""
    except Exception as error:
        ranks.share_failure(error, "collect")
    ranks.share_failure(None, "collect")
    shares: list[_RanksRows] = ranks.exchange(share)
    rows, order = _order(shares)
    if not return_rows:
        _refuse_a_shift(rows, shares)
    parcels = ranks.exchange_bytes(parcel, dst)
    if dst not in (None, ranks.rank):
        return None
    with_outputs = [rank for rank, share in enumerate(shares) if len(share.rows)]
    batches = [joined if rank == ranks.rank else pickle.loads(parcels[rank]) for rank in with_outputs]
    del parcel, parcels  # they are as large as the result
    result = reorder(mover, batches, [len(shares[rank].rows) for rank in with_outputs], order.tolist())
    return (result, rows.tolist()) if return_rows else result


class _RanksRows(NamedTuple):
    """What one rank's outputs stand for."""

    rows: Rows
    epoch: int
    is_partial_score: bool
    """Whether a trainer has chosen to score only the first steps."""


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


def _listed(outputs: Any) -> list[Any]:
    if outputs is None:
        raise UsageError(
            "outputs is None, which trainer.predict returns under a strategy that spawns or forks, and with "
            "return_predictions=False. Call collect in the write_on_epoch_end of a BasePredictionWriter, which runs "
            'on every rank, or use strategy="ddp".'
        )
    is_one_thing = isinstance(outputs, str | Mapping | torch.Tensor) or is_scalar_array(outputs)
    if is_one_thing or not isinstance(outputs, Iterable):
        raise UsageError(f"outputs must be a list with one batch for each step, not a {type_name(outputs)}.")
    return list(outputs)


def _own_part(outputs: list[Any], loader: Any, mover: Mover) -> tuple[Any, _RanksRows]:
    """This rank's outputs as one batch, without those of fillers, and what they stand for."""
    planned = innermost(loader)
    steps, tracker, cursor = planned.rows(), tracker_of(planned), cursor_of(planned)
    if not steps:
        raise BatchMoveError("there is nothing to collect: the loader's epoch has no steps.")
    handed_over = tracker.epochs.in_hand(None, batches_ahead(loader))
    taken = range(handed_over.first_step, handed_over.step)
    if not taken and has_left_its_order(planned):
        raise BatchMoveError(
            f"collect cannot tell which rows these outputs are for: the loader has moved on to epoch {cursor.epoch}, "
            "which has another order. Collect before you call set_epoch or load a state."
        )
    by_step = _by_step(outputs, taken, len(steps), set(filter(cursor.is_filler, range(len(steps)))))
    if skips_bad_samples(planned) and any(step not in taken for step in by_step):
        raise BatchMoveError(
            "collect cannot tell which rows these outputs are for, since the loader skips bad samples and has not "
            "loaded all their steps in this pass. Collect with return_rows=True before a stop or a set_epoch, and "
            "after a resume pass only the new outputs."
        )
    rows = [steps[step] for step in by_step]
    joined = _joined(mover, list(by_step.values()), rows) if rows else None
    if isinstance(planned, DatasetLoader):
        rows = as_collated(planned, rows)
    is_partial_score = tracker.is_being_scored and len(taken) < len(steps)
    return joined, _RanksRows(
        np.fromiter(itertools.chain.from_iterable(rows), np.int64), cursor.epoch, is_partial_score
    )


def _by_step(outputs: list[Any], taken: range, steps: int, fillers: set[int]) -> dict[int, Any]:
    """The outputs of the steps that are no fillers. After a resume, the user may have kept those from before it."""
    for span in (taken, range(taken.stop)) if taken else (range(steps),):
        real = [step for step in span if step not in fillers]
        if len(outputs) == len(real):
            return dict(zip(real, outputs, strict=True))
        if len(outputs) == len(span):
            return {step: outputs[step - span.start] for step in real}
    raise BatchMoveError(
        f"collect was given {len(outputs)} output(s), but the loader's epoch has {steps} step(s) on this rank, of "
        f"which it has taken {len(taken)}. Pass one for each step that was taken, without those of earlier epochs or "
        "of a sanity check. If a Prefetcher reads ahead, pass that as the loader."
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


def _order(shares: list[_RanksRows]) -> tuple[Rows, Rows]:
    """The dataset rows that have an output, and where each first lies in the ranks' outputs, laid end to end."""
    given = np.concatenate([share.rows for share in shares])
    if not len(given):
        raise BatchMoveError("there is nothing to collect: every step was a filler.")
    rows, order = np.unique(given, return_index=True)
    if len(rows) < len(given) and len({share.epoch for share in shares}) > 1:
        raise BatchMoveError(
            "the ranks' loaders are in different epochs, so some samples have no output. Call set_epoch with the "
            "same number on every rank."
        )
    return rows, order


def _refuse_a_shift(rows: Rows, shares: list[_RanksRows]) -> None:
    shifted = np.flatnonzero(rows != np.arange(len(rows)))
    if len(shifted) and not any(share.is_partial_score for share in shares):
        raise BatchMoveError(
            f"the dataset's row {shifted[0]} has no output, so the entries of the later rows would move up. It was "
            "skipped, dropped or not drawn, or the epoch was cut short. Pass return_rows=True to get (outputs, rows), "
            "with each entry's dataset row."
        )
