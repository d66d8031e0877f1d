"""Apply the `keep` and `dtype` rules to a batch, and say when they do not fit it.

A rule that does nothing is easy to miss: with `keep=["lenghts"]`, the lengths are simply moved. So the patterns are
held against the first batch, and after each walk, what it came across is checked for waste and for misplaced parts.
A `Mover`, the `Prefetcher` and `StaticBatch` all walk through `MoveRules.run`, and so give the same warnings.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from batchmove._core.errors import warn
from batchmove._core.inspect import Place, places_in
from batchmove._core.operations import operation
from batchmove._core.paths import Path, as_pattern, show
from batchmove._core.patterns import Pattern, compile_rule, step_along
from batchmove._core.routes import CurrentRoutes, Kind, Routes
from batchmove._core.unmatched import warn_unmatched
from batchmove._move import devices
from batchmove._move.devices import DeviceLike
from batchmove._move.misplaced import Misplaced
from batchmove._move.move import Cast, Move, Pin
from batchmove._move.own_to import run_within_reach
from batchmove._move.warnings import RepeatedWaste
from batchmove._torch_compat import hidden_from_dynamo


class MoveRules:
    """The options of one `Mover` that bear on a move, and what it has warned about."""

    def __init__(
        self, current: CurrentRoutes, patterns: Sequence[Pattern], non_blocking: bool, pack: bool | None
    ) -> None:
        """`patterns` are those of `keep` and `dtype`."""
        self.rule = compile_rule(patterns)
        self.non_blocking, self.pack = non_blocking, pack
        self._current = current
        self._casts = any(pattern.option == "dtype" for pattern in patterns)
        self._unchecked = patterns  # they are held against the first batch
        self._waste, self._misplaced = RepeatedWaste(), Misplaced(self.rule)

    @property
    def routes(self) -> Routes:
        return self._current.routes

    @operation("pin")
    def pin(self, batch: Any) -> Any:
        can_pin = devices.streaming_accelerator() is not None
        modules: list[tuple[Path, Any]] = []
        pinned = self._convert(functools.partial(Pin, modules=modules), batch) if can_pin else self.cast(batch)
        self._misplaced.check_unpinned(modules)
        self._check_patterns(batch)
        return pinned

    @hidden_from_dynamo
    def cast(self, batch: Any) -> Any:
        """Apply the `dtype` rules where the batch is."""
        return self._convert(Cast, batch) if self._casts else batch

    def _convert(self, walk: Callable[[Routes], Cast | Pin], batch: Any) -> Any:
        return run_within_reach(lambda: walk(self.routes), batch, self.rule, self.routes)

    def walk_to(self, device: DeviceLike, prefix: Path = ()) -> Move:
        return Move(self._current.routes, devices.target(device), self.non_blocking, self.pack, prefix)

    @hidden_from_dynamo
    def run(self, walk: Move, batch: Any, prefix: Path = (), is_shard: bool = False) -> Any:
        """With `prefix`, the batch is that part of a larger one, which is checked when it is whole."""
        rule = step_along(self.rule, prefix) if prefix else self.rule
        if walk.target.streams and walk.pack is not False:
            walk.send_ahead(batch, rule)
        moved = walk.run(batch, rule)
        if prefix:
            return moved
        if self._unchecked:
            self._check_patterns(batch)
        if walk.huge:
            self._waste.walked_in_vain(batch, walk.huge, self._current.routes)
        if walk.large:
            self._waste.uploaded(walk.large)
        if walk.modules:
            self._misplaced.check_modules(walk.modules, walk.target.device, is_shard)
        if walk.kept and not is_shard and walk.target.device.type != "cpu":
            self._misplaced.check_kept(walk.kept, walk.target.device)
        return moved

    def check_without_moving(self, batch: Any, device: torch.device) -> None:
        """Give the warnings about rules and misplaced parts that moving the batch would."""
        self._check_patterns(batch)
        places = list(places_in(batch, self.routes, self.rule, enter=self._is_opened))
        modules = [(p.path, p.obj) for p in places if p.route.kind is Kind.SHARED and self._is_opened(p)]
        self._misplaced.check_modules([pair for pair in modules if isinstance(pair[1], torch.nn.Module)], device, False)
        if device.type != "cpu":
            self._misplaced.check_kept([(p.path, p.obj) for p in places if p.kept], device)

    def _is_opened(self, place: Place) -> bool:
        return not place.kept and self.routes[type(place.obj)].call is None

    def _check_patterns(self, batch: Any) -> None:
        patterns, self._unchecked = self._unchecked, ()
        if patterns:
            warn_unmatched(batch, self._current.routes, patterns)
            warn_uncastable(batch, self._current.routes, patterns)


def warn_uncastable(batch: Any, routes: Routes, patterns: Iterable[Pattern]) -> None:
    """Warn of each `dtype` rule that names a part in which there are tensors, but no floating one to cast."""
    keeps = [pattern for pattern in patterns if pattern.option == "keep"]
    for pattern in patterns:
        if pattern.option != "dtype" or pattern.value is None or not pattern.steps or {"*", "**"} & {*pattern.steps}:
            continue
        places = list(places_in(batch, routes, compile_rule([*keeps, pattern]), enter=_is_covered))
        if any(routes[type(place.obj)].call for place in places if _is_covered(place)):
            continue  # a function or a `.to` runs first, and may make floats
        tensors = [place for place in places if isinstance(place.obj, torch.Tensor) and place.asked_dtype]
        if tensors and not any(place.obj.is_floating_point() for place in tensors):
            warn(
                f"the dtype rule for {as_pattern(pattern.steps)} casts nothing: {show(tensors[0].path)} is "
                f"{tensors[0].obj.dtype}, and only floating tensors are cast.\nConvert it yourself with "
                f".to({pattern.value}), in the collate function or after the move, or drop the rule."
            )


def _is_covered(place: Place) -> bool:
    return place.rule is not None and not place.kept
