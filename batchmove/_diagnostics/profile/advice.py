"""Turn the timings of a run into the settings that are worth changing.

The usual tips, such as "pin the memory" or "add workers", do nothing for most loops, and slow some down. So each piece
of advice here needs a measurement that shows a gain. Where a change can be tried on a batch, as pinning can, it is.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import Place, places_in
from batchmove._core.integration import library_of
from batchmove._diagnostics.profile.measure import Measurement
from batchmove._diagnostics.profile.waste import dense_on_host, waste_in
from batchmove._mover import move_rules, options_of, routes_of, with_options
from batchmove._workers.batch_memory import SMALL
from batchmove._workers.collate import PackedCollate

_LEAST_SHARE = 0.1
"""The share of the whole that a change must stand to save."""
_LEAST_GAIN = 2e-4
"""Seconds a batch, below which no change is worth making."""
_WORTH_A_WORKER = 2e-3
"""Seconds to load a batch, below which sending it from a worker would cost about as much."""
_TRANSIT = 3e-4
"""About the seconds that each tensor costs on its way out of a worker."""
_MANY_TENSORS = 8
"""Small tensors in a batch, from which it pays to send them out of a worker together."""

_PACKED = "collate_fn=batchmove.PackedCollate(your_collate_fn)"
_FOR_PYG = "PyG's loaders ignore collate_fn, so give torch's DataLoader batchmove.PackedCollate(loader.collate_fn)"


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


def advise(measured: Measurement, is_prefetched: bool) -> list[str]:
    """Sentences for the report. There is always at least one."""
    advice = list(_too_few_batches(measured))
    saw_only_start_up = measured.workers and len(measured.timings) == 1
    hoped_for = measured.seconds["load"] / 2  # no setting removes the whole wait
    if not saw_only_start_up and _is_worth(measured, hoped_for):
        advice += _loading(measured)
    if _is_worth(measured, measured.seconds["move"]):
        advice += [*_keeping(measured), *_pinning(measured), *_prefetching(measured, is_prefetched)]
    if not advice:
        reason = "The step takes most of the time. " if measured.share(measured.seconds["step"]) > 0.5 else ""
        advice = [f"{reason}No setting of the loader or the move would help."]
    if not measured.seconds["step"]:
        advice.append("Pass step= to see these times beside the model's.")
    return advice


def _is_worth(measured: Measurement, seconds: float) -> bool:
    return seconds >= _LEAST_GAIN and measured.share(seconds) >= _LEAST_SHARE


def _moved_parts(measured: Measurement, batch: Any) -> list[Place]:
    """The parts that no `keep` rule covers."""
    rules = move_rules(measured.mover)
    places = places_in(batch, rules.routes, rules.rule, enter=lambda place: not place.kept)
    return [place for place in places if not place.kept]


def _too_few_batches(measured: Measurement) -> Iterator[str]:
    if not measured.workers or measured.steady:
        return
    # The wait for the first batch was at least the time in which a worker makes one.
    longest_wait = measured.timings[0].load / measured.workers - measured.seconds["move"] - measured.seconds["step"]
    if _is_worth(measured, longest_wait):
        yield (
            "These batches are too few to judge loading, since the workers have a head start of "
            f"{measured.head_start}. Profile more: batches={measured.head_start + 2 * measured.workers}."
        )


def _loading(measured: Measurement) -> Iterator[str]:
    load, workers = measured.seconds["load"], getattr(measured.loader, "num_workers", None)
    waits = f"The loop waits {duration(load)} for each batch"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    small = sum(place.obj.nbytes <= SMALL for place in dense_on_host(_moved_parts(measured, measured.last_two[-1])))
    if _would_packing_help(measured, small):
        cure = _FOR_PYG if library_of(type(measured.loader)) == "torch_geometric" else _PACKED
        yield f"{waits}, whose {small} small tensors leave the worker one by one. Send them together: {cure}."
    elif load < _WORTH_A_WORKER:
        return
    elif not isinstance(workers, int):
        yield f"{waits}. Make the batches faster, or in the worker processes of a DataLoader."
    elif workers < cores:
        is_stream = isinstance(getattr(measured.loader, "dataset", None), IterableDataset)
        caveat = " An IterableDataset must then share out its samples among them." if is_stream else ""
        yield f"{waits}. Load in more processes: num_workers={min(cores, max(4, 2 * workers))}.{caveat}"
    else:
        yield f"{waits}, though its {workers} workers have all {cores} cores. Do less work for each sample."


def _would_packing_help(measured: Measurement, small_tensors: int) -> bool:
    """Whether many tensors leave a worker singly, and that can account for a fifth of the wait."""
    is_packed = isinstance(getattr(measured.loader, "collate_fn", None), PackedCollate)
    if not measured.workers or is_packed:
        return False
    in_transit = max(small_tensors * _TRANSIT, 2 * measured.receiving)  # the worker spends about as long as the loop
    return small_tensors >= _MANY_TENSORS and in_transit >= measured.seconds["load"] / 5


def _keeping(measured: Measurement) -> Iterator[str]:
    batch = measured.last_two[-1]
    parts_before = _moved_parts(measured, measured.last_two[0]) if len(measured.last_two) == 2 else []
    for waste in waste_in(_moved_parts(measured, batch), parts_before, routes_of(measured.mover)):
        saved = measured.saved_by(
            with_options(measured.mover, keep=[*options_of(measured.mover)["keep"], waste.path]), batch
        )
        if _is_worth(measured, saved):
            yield f"A keep rule saved {duration(saved)} a batch in a trial, since {waste.cause} {waste.cure}"


def _pinning(measured: Measurement) -> Iterator[str]:
    if not measured.target.streams:
        return
    places = _moved_parts(measured, measured.last_two[-1])
    if all(place.obj.is_pinned() for place in dense_on_host(places)):
        return
    try:
        pinned = measured.mover.pin(measured.last_two[-1])
    except BatchMoveError:  # it holds a type that only its registered function can open
        return
    saved = measured.saved_by(measured.mover, pinned)
    if not _is_worth(measured, saved):
        return
    if not hasattr(measured.loader, "pin_memory"):
        cure = "Make the batches in pinned memory, or pass them through batchmove.pin in another thread"
    elif _torch_can_pin(measured, places):
        cure = "Give the loader pin_memory=True"
    else:
        cure = "torch's pinning skips this type, so use PackedCollate(your_collate_fn, pin=True) with pin_memory=True"
    if hasattr(measured.loader, "pin_memory") and not measured.workers:
        cure += ", and num_workers=1 or more: with none, the loop itself does the pinning, and gains nothing"
    yield f"A pinned batch moved {duration(saved)} faster in a trial. {cure}."


def _torch_can_pin(measured: Measurement, places: list[Place]) -> bool:
    """Whether `pin_memory=True` reaches every tensor. It opens only collections and what has a `pin_memory` method."""
    if measured.loader.pin_memory:  # and yet some are not pinned
        return False
    holders = {place.path[:length] for place in dense_on_host(places) for length in range(len(place.path))}
    kinds = {type(place.obj) for place in places if place.path in holders}
    return all(issubclass(kind, Mapping | Sequence) or hasattr(kind, "pin_memory") for kind in kinds)


def _prefetching(measured: Measurement, is_prefetched: bool) -> Iterator[str]:
    hidden = min(measured.seconds["move"], measured.seconds["step"])
    if measured.target.streams and not is_prefetched and _is_worth(measured, hidden):
        yield (
            f"Up to {duration(hidden)} of each move could run during the step before it: wrap the loader in "
            "batchmove.Prefetcher, or set the mixin's prefetch_depth."
        )
