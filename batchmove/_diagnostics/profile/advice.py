"""Which setting to change. Each piece of advice needs a measurement that shows a gain worth having."""

import collections
import os
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.utils.data import IterableDataset

from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import Place, places_in
from batchmove._core.integration import library_of
from batchmove._core.paths import Path, as_pattern, show
from batchmove._core.routes import Kind
from batchmove._diagnostics.profile.measure import Run
from batchmove._diagnostics.profile.report import duration
from batchmove._loaders import parcel
from batchmove._loaders.collate import PackedCollate
from batchmove._mover import engine_of, with_options

WORTH = 0.1
"""The share of the whole that a change must stand to save."""
NOTICEABLE = 2e-4
"""Seconds a batch, below which no change is worth making."""
WORKER = 2e-3
"""Seconds to load a batch, below which sending it from a worker would cost about as much."""
SEGMENT = 3e-4
"""About the seconds that each tensor costs on its way out of a worker."""

_PACKED = "collate_fn=batchmove.PackedCollate(your_collate_fn)"
_FOR_PYG = "PyG's loaders ignore collate_fn, so give torch's DataLoader batchmove.PackedCollate(loader.collate_fn)"


def advise(run: Run, is_prefetched: bool) -> list[str]:
    advice = list(_too_few_batches(run))
    is_start_up = run.workers and len(run.rows) == 1
    if not is_start_up and _is_worth(run, run.seconds["load"] / 2):
        advice += _loading(run)
    if _is_worth(run, run.seconds["move"]):
        advice += [*_keeping(run), *_pinning(run), *_prefetching(run, is_prefetched)]
    if not advice:
        is_step = run.share(run.seconds["step"]) > 0.5
        advice = [f"{'The step takes most of the time. ' * is_step}No setting of the loader or the move would help."]
    if not run.seconds["step"]:
        advice.append("Pass step= to see these times beside the model's.")
    return advice


def _is_worth(run: Run, seconds: float) -> bool:
    return seconds >= NOTICEABLE and run.share(seconds) >= WORTH


def _places(run: Run, which: int = -1) -> list[Place]:
    engine = engine_of(run.mover)
    places = places_in(run.last_two[which], engine.routes, engine.moving.rule, enter=lambda place: not place.kept)
    return [place for place in places if not place.kept]


def _dense(places: list[Place]) -> list[Place]:
    tensors = (place for place in places if isinstance(place.obj, torch.Tensor))
    return [p for p in tensors if p.obj.is_cpu and p.obj.layout is torch.strided and not p.obj.is_nested]


def _too_few_batches(run: Run) -> Iterator[str]:
    if not run.workers or run.steady:
        return
    # The wait for the first batch was at least the time in which a worker makes one.
    longest_wait = run.rows[0].load / run.workers - run.seconds["move"] - run.seconds["step"]
    if _is_worth(run, longest_wait):
        yield (
            f"These batches are too few to judge loading, since the workers have a head start of {run.head_start}. "
            f"Profile more: batches={run.head_start + 2 * run.workers}."
        )


def _loading(run: Run) -> Iterator[str]:
    load, workers = run.seconds["load"], getattr(run.loader, "num_workers", None)
    waits = f"The loop waits {duration(load)} for each batch"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    small = sum(place.obj.nbytes <= parcel.SMALL for place in _dense(_places(run)))
    is_packed = isinstance(getattr(run.loader, "collate_fn", None), PackedCollate)
    in_transit = max(small * SEGMENT, 2 * run.receiving)  # the worker spends about as long as the loop
    if workers and not is_packed and small >= 8 and in_transit >= load / 5:
        yield (
            f"{waits}, whose {small} small tensors leave the worker one by one. "
            f"Send them together: {_FOR_PYG if library_of(type(run.loader)) == 'torch_geometric' else _PACKED}."
        )
    elif load < WORKER:
        return
    elif not isinstance(workers, int):
        yield f"{waits}. Make the batches faster, or in the worker processes of a DataLoader."
    elif workers < cores:
        streams = isinstance(getattr(run.loader, "dataset", None), IterableDataset)
        caveat = " An IterableDataset must then share out its samples among them." * streams
        yield f"{waits}. Load in more processes: num_workers={min(cores, max(4, 2 * workers))}.{caveat}"
    else:
        yield f"{waits}, though its {workers} workers have all {cores} cores. Do less work for each sample."


def _keeping(run: Run) -> Iterator[str]:
    keep = engine_of(run.mover).options["keep"]
    for path, reason in _needless_parts(run):
        saved = run.saved_by(with_options(run.mover, keep=[*keep, path]), run.last_two[-1])
        if _is_worth(run, saved):
            yield f"{show(path)} {reason} keep=[{as_pattern(path)}] saved {duration(saved)} a batch in a trial."


def _needless_parts(run: Run) -> list[tuple[Path, str]]:
    """The largest parts that hold nothing to move, and large tensors that are the same in every batch."""
    places, routes = _places(run), engine_of(run.mover).routes
    busy = [place.path for place in places if routes[type(place.obj)].kind not in (Kind.OPEN, Kind.VALUE)]
    leading = {path[:length] for path in busy for length in range(len(path) + 1)}
    leading_in_any_sample = set(map(_in_any_sample, leading))
    sizes: collections.Counter[Path] = collections.Counter()
    for place in places:
        if place.path and place.path not in leading:
            outermost = next(place.path[:n] for n in range(1, len(place.path) + 1) if place.path[:n] not in leading)
            pattern = _in_any_sample(outermost)
            sizes[outermost if pattern in leading_in_any_sample else pattern] += 1
    largest = sorted((path for path in sizes if sizes[path] > 500), key=sizes.__getitem__)[-3:]
    found = [(path, f"has {sizes[path]:,} items and no tensor, and every move looks through it.") for path in largest]

    before = {place.path: place.obj for place in _dense(_places(run, 0))} if len(run.last_two) > 1 else {}
    dense = _dense(places)
    repeated = [p.path for p in dense if before.get(p.path) is p.obj]
    if len(repeated) < len(dense):  # else the loader repeats one batch, or refills it
        reason = "is the same tensor in every batch. If it never changes, move it once yourself."
        found += [(p.path, reason) for p in dense if p.path in repeated and p.obj.nbytes >= 1 << 20][:3]
    return [(path, reason) for path, reason in found if not _is_inside_a_call(run, places, path)]


def _in_any_sample(path: Path) -> Path:
    """`targets.3.words` becomes `targets.*.words`. The last step is the part's own name, and stays."""
    return (*("*" if type(step) is int else step for step in path[:-1]), *path[-1:])


def _is_inside_a_call(run: Run, places: list[Place], path: Path) -> bool:
    """A `keep` rule cannot point into a part that a function or its own `.to` moves."""
    routes = engine_of(run.mover).routes
    called = [place.path for place in places if routes[type(place.obj)].call]
    return any(all(step in (key, "*") for key, step in zip(start, path, strict=False)) for start in called)


def _pinning(run: Run) -> Iterator[str]:
    if not run.target.streams or all(place.obj.is_pinned() for place in _dense(_places(run))):
        return
    try:
        pinned = run.mover.pin(run.last_two[-1])
    except BatchMoveError:  # it holds a type that only its registered function can open
        return
    saved = run.saved_by(run.mover, pinned)
    if not _is_worth(run, saved):
        return
    if not hasattr(run.loader, "pin_memory"):
        cure = "Make the batches in pinned memory, or pass them through batchmove.pin in another thread"
    elif _torch_can_pin(run):
        cure = "Give the loader pin_memory=True"
    else:
        cure = "torch's pinning skips this type, so use PackedCollate(your_collate_fn, pin=True) with pin_memory=True"
    if hasattr(run.loader, "pin_memory") and not run.workers:
        cure += ", and num_workers=1 or more: with none, the loop itself does the pinning, and gains nothing"
    yield f"A pinned batch moved {duration(saved)} faster in a trial. {cure}."


def _torch_can_pin(run: Run) -> bool:
    """Whether `pin_memory=True` reaches every tensor. It opens only collections and what has a `pin_memory` method."""
    if run.loader.pin_memory:  # and yet some are not pinned
        return False
    places = _places(run)
    holders = {place.path[:length] for place in _dense(places) for length in range(len(place.path))}
    kinds = {type(place.obj) for place in places if place.path in holders}
    return all(issubclass(kind, Mapping | Sequence) or hasattr(kind, "pin_memory") for kind in kinds)


def _prefetching(run: Run, is_prefetched: bool) -> Iterator[str]:
    hidden = min(run.seconds["move"], run.seconds["step"])
    if run.target.streams and not is_prefetched and _is_worth(run, hidden):
        yield (
            f"Up to {duration(hidden)} of each move could run during the step before it: wrap the loader in "
            "batchmove.Prefetcher, or set the mixin's prefetch_depth."
        )
