"""Search a batch for the parts that a `keep` rule would spare every move, so that `profile` can time each rule.

A move has no time to search, and warns only of the gross cases that it comes across anyway. Here there is time to find
the smaller ones, such as a list of fifty words in each of thirty samples.
"""

import collections

import torch

from batchmove._core.inspect import Place
from batchmove._core.paths import Path
from batchmove._core.routes import Kind, Routes
from batchmove._move.move import LARGE
from batchmove._move.warnings import Waste, called_holder, copied, walked

_WORTH_A_TRIAL = 500
"""Items in a part, above which it is reported."""
_MOST_OF_A_KIND = 3


def waste_in(places: list[Place], places_before: list[Place], routes: Routes) -> list[Waste]:
    """The worst waste that a `keep` rule can avoid, given the moved parts of a batch and of the one before it."""
    found = _parts_without_tensors(places, routes) + _repeated_tensors(places, places_before)
    return [waste for waste in found if called_holder(waste.path, places, routes) is None]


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
    return [walked(path, "total", count) for path, count in largest if count > _WORTH_A_TRIAL]


def _in_any_sample(path: Path) -> Path:
    """`targets.3.words` becomes `targets.*.words`. The last step is the part's own name, and stays."""
    return (*("*" if type(step) is int else step for step in path[:-1]), *path[-1:])


def _repeated_tensors(places: list[Place], places_before: list[Place]) -> list[Waste]:
    before = {place.path: place.obj for place in places_before}
    tensors = dense_on_host(places)
    repeated = [place for place in tensors if before.get(place.path) is place.obj]
    if len(repeated) == len(tensors):  # the loader repeats one batch, or refills it
        return []
    return [copied(place.path, place.obj) for place in repeated if place.obj.nbytes >= LARGE][:_MOST_OF_A_KIND]


def dense_on_host(places: list[Place]) -> list[Place]:
    """The ordinary tensors on the CPU, which have a size in bytes and can be pinned."""
    on_host = (place for place in places if isinstance(place.obj, torch.Tensor) and place.obj.is_cpu)
    return [place for place in on_host if place.obj.layout is torch.strided and not place.obj.is_nested]
