"""Work that every move repeats for nothing, and the `keep` rule that avoids it.

There are two kinds. A large part with no tensor, such as a vocabulary, is walked on every move. A large tensor that
every batch refers to, such as a table of embeddings, is copied on every move. Neither makes a result wrong, so
nobody notices.

`Waste` says what is wrong and what to do. It is found in two ways, since a move has no time to search:

- `RepeatedWaste` hears of what a move came across anyway, and warns once that has happened a few times.
- `waste_in` searches a whole batch. `profile` calls it, and times a move with each rule.
"""

import collections
import contextlib
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import BatchMoveWarning, Seen, warn
from batchmove._core.inspect import Place, places_in, tensors_in
from batchmove._core.paths import Path, as_pattern, show, type_name
from batchmove._core.routes import Kind, Routes
from batchmove._move.move import LARGE

_OFTEN = 3
"""How many times something must happen before it counts as happening on every step."""
_MEMORY = 1024
"""How many parts a `Mover` remembers. A batch whose keys change at each step would otherwise fill the memory."""
_WORTH_A_TRIAL = 500
"""Items in a part, above which `waste_in` reports it."""
_MOST_OF_A_KIND = 3
_OPENING_WORDS = "every move"


class Waste(NamedTuple):
    """A part of a batch that is better left alone."""

    path: Path
    cause: str
    cure: str


def _walked(path: Path, what: str, items: int) -> Waste:
    cause = f"{_OPENING_WORDS} walks {show(path)}, a {what} of {items:,} items with no tensor in it."
    return Waste(path, cause, f"Skip it with keep=[{as_pattern(path)}].")


def _copied(path: Path, tensor: torch.Tensor) -> Waste:
    mebibytes = tensor.numel() * tensor.itemsize / 2**20
    cause = f"{_OPENING_WORDS} copies the same tensor again: {show(path)}, of {mebibytes:.1f} MiB."
    cure = f"If it is no part of the batch, leave it with keep=[{as_pattern(path)}], or move it once beforehand."
    return Waste(path, cause, cure)


def _is_within(path: Path, outer: Path) -> bool:
    """Whether `path` is `outer` or lies below it. A "*" in `path` stands for any key."""
    return len(outer) <= len(path) and all(step in (key, "*") for key, step in zip(outer, path, strict=False))


def _called_holder(path: Path, places: Iterable[Place], routes: Routes) -> Place | None:
    """The object around `path` that a function or its own `.to` moves. A `keep` rule cannot point into one."""
    holders = (place for place in places if place.path != path and _is_within(path, place.path))
    return next((place for place in holders if routes[type(place.obj)].call is not None), None)


@contextlib.contextmanager
def without_waste_warnings() -> Iterator[None]:
    """For `profile`, whose advice says the same with figures."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _OPENING_WORDS, BatchMoveWarning)
        yield


class RepeatedWaste:
    """What one `Mover` has seen happen again and again. It warns of each part once."""

    def __init__(self) -> None:
        self._seen = Seen()
        self._uploaded: dict[Path, tuple[weakref.ref[torch.Tensor], int]] = {}

    def walked_in_vain(self, batch: Any, parts: list[tuple[Path, Any, int]], routes: Routes) -> None:
        """`parts` are the huge ones that a move left unchanged, innermost first, each with its number of items."""
        reported: list[Path] = []
        for path, obj, items in reversed(parts):
            # Not by identity: a batch from a DataLoader worker brings a new copy of the object each time.
            times = self._seen.count((path, type(obj), items))
            if not path or times != _OFTEN:  # the batch itself cannot be kept
                continue
            is_reported = any(_is_within(path, outer) for outer in reported)
            if not is_reported and next(tensors_in(obj, routes), None) is None:
                reported.append(path)
                _warn_of_walk(_walked(path, type_name(obj), items), batch, routes)

    def uploaded(self, tensors: list[tuple[Path, torch.Tensor]]) -> None:
        """`tensors` are the large ones that a move found inside plain objects."""
        if len(self._uploaded) > _MEMORY:
            self._uploaded.clear()
        for path, tensor in tensors:
            last, times = self._uploaded.get(path, (None, 0))
            is_the_same = last is not None and last() is tensor
            times = times + 1 if is_the_same else 1
            self._uploaded[path] = weakref.ref(tensor), times
            if times == _OFTEN:
                waste = _copied(path, tensor)
                warn(f"{waste.cause} {waste.cure}")


def _warn_of_walk(waste: Waste, batch: Any, routes: Routes) -> None:
    on_the_way = places_in(batch, routes, enter=lambda place: _is_within(waste.path[:-1], place.path))
    cure = waste.cure
    if holder := _called_holder(waste.path, on_the_way, routes):
        name = type_name(holder.obj)
        cure = f"It is copied to shield it from {name}.to. Register Fields(...) for {name} instead."
    warn(f"{waste.cause} {cure}")


def waste_in(places: list[Place], places_before: list[Place], routes: Routes) -> list[Waste]:
    """The worst waste that a `keep` rule can avoid, given the moved parts of a batch and of the one before it."""
    found = _parts_without_tensors(places, routes) + _repeated_tensors(places, places_before)
    return [waste for waste in found if _called_holder(waste.path, places, routes) is None]


def _parts_without_tensors(places: list[Place], routes: Routes) -> list[Waste]:
    """A part that no sample needs moved is counted over all the samples, so that one rule covers them."""
    movable = [place.path for place in places if routes[type(place.obj)].kind not in (Kind.OPEN, Kind.VALUE)]
    needed = {path[:length] for path in movable for length in range(len(path) + 1)}
    needed_in_some_sample = set(map(_in_any_sample, needed))
    items: collections.Counter[Path] = collections.Counter()
    for path in (place.path for place in places if place.path and place.path not in needed):
        outermost = next(path[:length] for length in range(1, len(path) + 1) if path[:length] not in needed)
        pattern = _in_any_sample(outermost)
        items[outermost if pattern in needed_in_some_sample else pattern] += 1
    largest = items.most_common(_MOST_OF_A_KIND)
    return [_walked(path, "total", count) for path, count in largest if count > _WORTH_A_TRIAL]


def _in_any_sample(path: Path) -> Path:
    """`targets.3.words` becomes `targets.*.words`. The last step is the part's own name, and stays."""
    return (*("*" if type(step) is int else step for step in path[:-1]), *path[-1:])


def _repeated_tensors(places: list[Place], places_before: list[Place]) -> list[Waste]:
    before = {place.path: place.obj for place in places_before}
    tensors = dense_on_host(places)
    repeated = [place for place in tensors if before.get(place.path) is place.obj]
    if len(repeated) == len(tensors):  # the loader repeats one batch, or refills it
        return []
    return [_copied(place.path, place.obj) for place in repeated if place.obj.nbytes >= LARGE][:_MOST_OF_A_KIND]


def dense_on_host(places: list[Place]) -> list[Place]:
    """The ordinary tensors on the CPU, which have a size in bytes and can be pinned."""
    on_host = (place for place in places if isinstance(place.obj, torch.Tensor) and place.obj.is_cpu)
    return [place for place in on_host if place.obj.layout is torch.strided and not place.obj.is_nested]
