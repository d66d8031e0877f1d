"""Find the tensors that a `keep` or `dtype` rule speaks for, and undo a cast that came before the rule could apply.

A precision plugin casts the batch before the user's hooks have rearranged it. With `dtype={"times": None}` and a hook
that renames "t" to "times", the timestamps are rounded by the time that the rule finds them. `EarlyCasts` remembers
what each cast tensor was made from, so that the original can be put back.
"""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import Path, show
from batchmove._core.walk import Walk
from batchmove._move.own_to import run_within_reach
from batchmove._mover import Mover, move_rules, routes_of

_LONG = 1024  # a kept part with more items than this, such as a vocabulary, was kept so as not to be walked


def tensor_places(batch: Any, mover: Mover) -> list[Place]:
    def enter(place: Place) -> bool:
        return not (place.kept and isinstance(place.obj, list | tuple | dict) and len(place.obj) > _LONG)

    rules = move_rules(mover)
    places = places_in(batch, rules.routes, rules.rule, enter=enter)
    return [place for place in places if isinstance(place.obj, torch.Tensor)]


def is_ruled(place: Place) -> bool:
    return place.kept or (place.rule is not None and bool(place.rule.matched))


def ruled_tensors(batch: Any, mover: Mover) -> list[Place]:
    return list(filter(is_ruled, tensor_places(batch, mover)))


def has_rules(mover: Mover) -> bool:
    return move_rules(mover).rule is not None


def asked_dtype(place: Place) -> torch.dtype | None:
    """What the rule for a tensor casts it to; `None` if it says to leave it alone."""
    return None if place.kept or place.rule is None else place.rule.dtype


class EarlyCasts:
    """The casts that were made before the transfer, for the batches that are still alive."""

    def __init__(self) -> None:
        self._originals = WeakIdKeyDictionary()
        self._uncast = WeakIdKeyDictionary()  # used as a set
        self._ruled_paths: set[Path] = set()
        self._lossy_dtypes: set[torch.dtype] = set()

    def note(self, before: list[Place], after: list[Place]) -> None:
        """Hear of a batch's tensors, as they were before and after a cast."""
        by_path = {place.path: place.obj for place in before}
        self._ruled_paths = {place.path for place in before if is_ruled(place)}
        self._uncast.update((tensor, True) for tensor in by_path.values() if tensor not in self._originals)
        for place in after:
            original = by_path.get(place.path)
            if original is not None and original.dtype is not place.obj.dtype:
                self._originals[place.obj] = original
            if place.obj not in self._uncast and place.obj.is_floating_point():
                self._lossy_dtypes |= {place.obj.dtype} - {torch.float64}

    def note_prefetched(self, places: list[Place], dtype: torch.dtype) -> None:
        """Hear of tensors that were cast to `dtype` on their way to the device, and whose originals are gone."""
        for place in places:
            if not is_ruled(place) and place.obj.dtype is dtype and dtype is not torch.float64:
                self._uncast.pop(place.obj, None)
                self._lossy_dtypes.add(dtype)

    def undone(self, batch: Any, mover: Mover, culprit: str, cure: str) -> Any:
        """The batch with the original of each cast tensor that a rule now speaks for.

        Raises:
            BatchMoveError: If such a tensor has been changed or computed from a cast one, so there is no original.
        """
        originals: dict[int, torch.Tensor] = {}
        for place in ruled_tensors(batch, mover):
            if asked_dtype(place) is place.obj.dtype or not self._may_be_cast(place):
                continue
            original = self._originals.get(place.obj)
            if original is None or not _is_plain_cast(original, place.obj):
                raise BatchMoveError(
                    f"the rule for {show(place.path)} in batch_mover cannot be obeyed: it is {place.obj.dtype} "
                    f"already when it comes from {culprit}, and its values from before that cast are gone.\n{cure}"
                )
            originals[id(place.obj)] = original
        if not originals:
            return batch
        routes = routes_of(mover)

        def put_back(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
            return originals.get(id(tensor), tensor)

        return run_within_reach(lambda: Walk(routes.opening, put_back), batch, None, routes)

    def _may_be_cast(self, place: Place) -> bool:
        if place.obj in self._originals:
            return True
        is_of_unknown_origin = place.obj not in self._uncast and place.path not in self._ruled_paths
        return is_of_unknown_origin and place.obj.dtype in self._lossy_dtypes


def _is_plain_cast(original: torch.Tensor, cast: torch.Tensor) -> bool:
    """Whether nothing but the cast has happened to the values."""
    if (original.shape, original.device, original.layout) != (cast.shape, cast.device, torch.strided):
        return False
    return torch.allclose(original.to(cast.dtype), cast, rtol=0, atol=0, equal_nan=True)
