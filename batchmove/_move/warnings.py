"""What a move warns of: a rule that does nothing, a part that is misplaced, and work that is repeated for nothing.

None of these makes a move fail, so they are easy to miss. With `keep=["lenghts"]` the lengths are simply moved. A
Module in a batch is shared state, so it may be on another device than the tensors beside it, and fail much later. A
vocabulary that every batch refers to is walked on every step.

A move has no time to search for such things. The `Move` walk notes what it comes across anyway, and `MoveWarnings`
judges that afterwards. docs/moving.md lists the warnings.
"""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from batchmove._core.errors import BatchMoveWarning, Seen, warn
from batchmove._core.inspect import Place, places_in, tensors_in
from batchmove._core.paths import Path, as_pattern, show, type_name
from batchmove._core.patterns import Pattern, compile_rule, step_along
from batchmove._core.routes import Routes
from batchmove._core.unmatched import warn_unmatched
from batchmove._core.walk import HUGE
from batchmove._handlers.storage import STORAGE_ROUTES

Parts = Iterable[tuple[Path, Any]]

_OFTEN = 3
"""How many times something must happen before it counts as happening on every step."""
_LOOKS = 200
"""The most parts of a kept container to look at. It may be a vocabulary, kept so as not to be walked."""
_EVERY_MOVE = "every move"
"""The words with which a warning of waste begins."""


class MoveWarnings:
    """The warnings of one `Mover`. Each is given once for a place, and the items of a list count as one place."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.unchecked = patterns
        """The `keep` and `dtype` patterns, until they have been held against a batch."""
        self._rule = compile_rule(patterns)
        self._seen = Seen()
        self._last_copied: dict[Path, tuple[weakref.ref[torch.Tensor], int]] = {}

    def check_patterns(self, batch: Any, routes: Routes) -> None:
        """On the first batch, warn of each pattern that does nothing."""
        patterns, self.unchecked = self.unchecked, ()
        if patterns:
            warn_unmatched(batch, routes, patterns)
        if casts := [pattern for pattern in patterns if _casts_one_part(pattern)]:
            _warn_if_nothing_to_cast(batch, routes, casts, [p for p in patterns if p.option == "keep"])

    def check_modules(self, modules: Parts, device: torch.device, is_shard: bool) -> None:
        """Warn if a Module in the batch is not on `device`, or is not of the dtype that a rule gives it."""
        for path, module in modules:
            key = "module", _in_any_item(path), type(module)
            if key not in self._seen and (fault := self._fault_of(module, path, device, is_shard)):
                what_is_wrong, argument = fault
                self._seen.warn_once(
                    f"{show(path)} is a Module ({type_name(module)}) {what_is_wrong}. A Module is shared state, and is "
                    f"left as it is.\nCall its .to({argument}) yourself; or, if each batch has its own, "
                    f"batchmove.register({type_name(module)}, lambda module, device: copy.deepcopy(module).to(device))."
                    f" If it is meant to stay, pass keep=[{as_pattern(path)}].",
                    key,
                )

    def _fault_of(self, module: nn.Module, path: Path, device: torch.device, is_shard: bool) -> tuple[str, str] | None:
        """What is wrong with the module, and the argument of `.to` that would put it right."""
        rule = step_along(self._rule, path)
        for tensor in _tensors_of(module):
            # Shards go to every device and come back, while a Module can be on only one.
            if not _is_on(tensor, device) and (tensor.is_cpu or not is_shard):
                return f"with tensors on {tensor.device}, not {device}", repr(str(device))
            if rule is not None and (dtype := rule.cast_of(tensor)):
                return f"with tensors of {tensor.dtype}, not {dtype}", str(dtype)
        return None

    def check_unpinned(self, modules: Parts) -> None:
        """Warn if `pin` has passed over a Module whose tensors are in ordinary host memory."""
        for path, module in modules:
            key = "unpinned", _in_any_item(path), type(module)
            if key not in self._seen and any(t.is_cpu and not t.is_pinned() for t in _tensors_of(module)):
                self._seen.warn_once(
                    f"{show(path)} is a Module ({type_name(module)}), which is shared state, so it is not pinned. If "
                    f"each batch has its own, register a Handler for it. If not, pass keep=[{as_pattern(path)}].",
                    key,
                )

    def check_kept(self, parts: Parts, device: torch.device) -> None:
        """Warn if a part that `keep` should hold on the host was on the accelerator `device` before the move."""
        for path, part in parts:
            key = "kept", _in_any_item(path), type(part)
            if key in self._seen:
                continue
            rule = step_along(self._rule, path)
            is_kept_by_the_user = rule is not None and rule.keep  # and not by its type's own rule
            if is_kept_by_the_user and _holds_tensor_on(part, device):
                self._seen.warn_once(
                    f"keep comes too late for {show(path)}: it is on {device} already, because something moved it "
                    "first.\nLet batchmove make the first move: with accelerate, for example, prepare the loader with "
                    "device_placement=False. If it belongs on the device, drop the keep rule.",
                    key,
                )
            elif not isinstance(part, torch.Tensor):
                self._seen.count(key)  # looking into a container takes time, so it is done only once

    def check_walked(self, batch: Any, parts: list[tuple[Path, Any, int]], routes: Routes) -> None:
        """Warn of a huge part with no tensor in it, when it is walked for the third time.

        Args:
            parts: The huge ones that a move left unchanged, innermost first, each with its number of items.
        """
        reported: list[Path] = []
        for path, obj, items in reversed(parts):
            # Not by identity: a batch from a DataLoader worker brings a new copy of the object each time.
            times = self._seen.count(("walked", path, type(obj), items))
            if not path or times != _OFTEN:  # the batch itself cannot be kept
                continue
            is_reported = any(_is_within(path, outer) for outer in reported)
            if not is_reported and next(tensors_in(obj, routes), None) is None:
                reported.append(path)
                _warn_of_walk(walked(path, type_name(obj), items), batch, routes)

    def check_copied(self, tensors: Parts) -> None:
        """Warn of a large tensor in a plain object, when it is copied for the third time in a row."""
        if len(self._last_copied) > Seen.MOST:
            self._last_copied.clear()
        for path, tensor in tensors:
            last, times = self._last_copied.get(path, (None, 0))
            is_the_same = last is not None and last() is tensor
            times = times + 1 if is_the_same else 1
            self._last_copied[path] = weakref.ref(tensor), times
            if times == _OFTEN:
                waste = copied(path, tensor)
                warn(f"{waste.cause} {waste.cure}")


def _casts_one_part(pattern: Pattern) -> bool:
    names_one_part = bool(pattern.steps) and not pattern.has_wildcard
    return pattern.option == "dtype" and pattern.value is not None and names_one_part


def _warn_if_nothing_to_cast(batch: Any, routes: Routes, casts: list[Pattern], keeps: list[Pattern]) -> None:
    """Warn of each of the `casts` that names a part in which there are tensors, but no floating one."""
    first_tensor: dict[Pattern, Place] = {}
    may_cast: set[Pattern] = set()
    rule = compile_rule([*keeps, *casts])
    for place in places_in(batch, routes, rule, enter=lambda place: place.rule is not None and not place.kept):
        if place.rule is None or place.kept:
            continue
        if routes[type(place.obj)].call:  # a function or a `.to` runs first, and may make floats
            may_cast.update(pattern for pattern, _ in place.rule.cursors)
        elif isinstance(place.obj, torch.Tensor):
            for pattern in place.rule.matched:
                first_tensor.setdefault(pattern, place)
            may_cast.update(place.rule.matched if place.obj.is_floating_point() else ())
    for pattern, place in first_tensor.items():
        if pattern not in may_cast:
            warn(
                f"the dtype rule for {as_pattern(pattern.steps)} casts nothing: {show(place.path)} is "
                f"{place.obj.dtype}, and only floating tensors are cast.\nConvert it yourself with "
                f".to({pattern.value}), in the collate function or after the move, or drop the rule."
            )


def _in_any_item(path: Path) -> Path:
    return tuple("*" if type(step) is int else step for step in path)


def _tensors_of(module: nn.Module) -> Iterable[torch.Tensor]:
    """The first few, which stand for all."""
    loose = (value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor))
    return itertools.islice(itertools.chain(module.parameters(), module.buffers(), loose), 16)


def _is_on(tensor: torch.Tensor, device: torch.device) -> bool:
    is_same_index = device.index is None or tensor.device.index in (None, device.index)
    return tensor.device.type == device.type and is_same_index


def _holds_tensor_on(part: Any, device: torch.device) -> bool:
    """It looks at what Python stores, so that no handler, and no code of the user's, runs on a kept part."""

    def is_near(place: Place) -> bool:
        is_huge = isinstance(place.obj, dict | list | tuple) and len(place.obj) > HUGE
        return len(place.path) < 8 and not is_huge

    places = itertools.islice(places_in(part, STORAGE_ROUTES, enter=is_near), _LOOKS)
    return any(isinstance(place.obj, torch.Tensor) and _is_on(place.obj, device) for place in places)


class Waste(NamedTuple):
    """A part of a batch that is better left alone. `profile` gives its advice in the same words."""

    path: Path
    cause: str
    cure: str


def walked(path: Path, what: str, items: int) -> Waste:
    cause = f"{_EVERY_MOVE} walks {show(path)}, a {what} of {items:,} items with no tensor in it."
    return Waste(path, cause, f"Skip it with keep=[{as_pattern(path)}].")


def copied(path: Path, tensor: torch.Tensor) -> Waste:
    mebibytes = tensor.numel() * tensor.itemsize / 2**20
    cause = f"{_EVERY_MOVE} copies the same tensor again: {show(path)}, of {mebibytes:.1f} MiB."
    cure = f"If it is no part of the batch, leave it with keep=[{as_pattern(path)}], or move it once beforehand."
    return Waste(path, cause, cure)


def _is_within(path: Path, outer: Path) -> bool:
    """Whether `path` is `outer` or lies below it. A "*" in `path` stands for any key."""
    return len(outer) <= len(path) and all(step in (key, "*") for key, step in zip(outer, path, strict=False))


def called_holder(path: Path, places: Iterable[Place], routes: Routes) -> Place | None:
    """The object around `path` that a function or its own `.to` moves. A `keep` rule cannot point into one."""
    holders = (place for place in places if place.path != path and _is_within(path, place.path))
    return next((place for place in holders if routes[type(place.obj)].call is not None), None)


@contextlib.contextmanager
def without_waste_warnings() -> Iterator[None]:
    """For `profile`, whose advice says the same with figures."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _EVERY_MOVE, BatchMoveWarning)
        yield


def _warn_of_walk(waste: Waste, batch: Any, routes: Routes) -> None:
    on_the_way = places_in(batch, routes, enter=lambda place: _is_within(waste.path[:-1], place.path))
    cure = waste.cure
    if holder := called_holder(waste.path, on_the_way, routes):
        name = type_name(holder.obj)
        cure = f"It is copied to shield it from {name}.to. Register Fields(...) for {name} instead."
    warn(f"{waste.cause} {cure}")
