"""Turn the timings of a run into the settings that are worth changing.

The usual tips, such as "pin the memory" or "add workers", do nothing for most loops, and slow some down. So each piece
of advice here needs a measurement that shows a gain. Where a change can be tried on a batch, as pinning can, it is.
"""

from collections.abc import Iterator, Mapping, Sequence

from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import Place
from batchmove._diagnostics.profile.loading_advice import loading_advice
from batchmove._diagnostics.profile.measure import Measurement, duration
from batchmove._diagnostics.profile.waste import dense_on_host, waste_in
from batchmove._mover import options_of, routes_of, with_options


def advise(measured: Measurement, is_prefetched: bool) -> list[str]:
    """Sentences for the report. There is always at least one."""
    advice = list(loading_advice(measured))
    if measured.is_worth(measured.seconds["move"]):
        advice += [*_keeping(measured), *_pinning(measured), *_prefetching(measured, is_prefetched)]
    if not advice:
        reason = "The step takes most of the time. " if measured.share(measured.seconds["step"]) > 0.5 else ""
        advice = [f"{reason}No setting of the loader or the move would help."]
    if not measured.seconds["step"]:
        advice.append("Pass step= to see these times beside the model's.")
    return advice


def _keeping(measured: Measurement) -> Iterator[str]:
    batch = measured.last_two[-1]
    parts_before = measured.moved_parts(measured.last_two[0]) if len(measured.last_two) == 2 else []
    for waste in waste_in(measured.moved_parts(batch), parts_before, routes_of(measured.mover)):
        saved = measured.saved_by(
            with_options(measured.mover, keep=[*options_of(measured.mover)["keep"], waste.path]), batch
        )
        if measured.is_worth(saved):
            yield f"A keep rule saved {duration(saved)} a batch in a trial, since {waste.cause} {waste.cure}"


def _pinning(measured: Measurement) -> Iterator[str]:
    if not measured.target.streams:
        return
    places = measured.moved_parts(measured.last_two[-1])
    if all(place.obj.is_pinned() for place in dense_on_host(places)):
        return
    try:
        pinned = measured.mover.pin(measured.last_two[-1])
    except BatchMoveError:  # it holds a type that only its registered function can open
        return
    saved = measured.saved_by(measured.mover, pinned)
    if not measured.is_worth(saved):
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
    if measured.target.streams and not is_prefetched and measured.is_worth(hidden):
        yield (
            f"Up to {duration(hidden)} of each move could run during the step before it: wrap the loader in "
            "batchmove.Prefetcher, or set the mixin's prefetch_depth."
        )
