"""`MoveEngine`: moving, casting and pinning under one set of rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from batchmove._core.inspect import Place, places_in
from batchmove._core.operations import operation
from batchmove._core.paths import Path
from batchmove._core.patterns import Pattern, compile_rule
from batchmove._core.routes import CurrentRoutes, Kind, Routes
from batchmove._core.unmatched import warn_unmatched
from batchmove._move import devices
from batchmove._move.cast import Cast
from batchmove._move.devices import DeviceLike
from batchmove._move.flat import move_flat
from batchmove._move.misplaced import Misplaced
from batchmove._move.move import Move
from batchmove._move.mps import refuse_float64
from batchmove._move.own_to import run_within_reach
from batchmove._move.pin import Pin
from batchmove._move.rules import step_along, warn_uncastable
from batchmove._move.warnings import RepeatedWaste
from batchmove._torch_compat import hidden_from_dynamo, is_profiling


class MoveEngine:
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

    @hidden_from_dynamo
    def move(self, batch: Any, device: DeviceLike, converted: dict[Any, Any] | None = None, label: bool = True) -> Any:
        """If `converted` is given, each moved tensor is added to it, under the id of its original.

        That is for shards, which come from one device and go to another as a matter of course.
        """
        if label and is_profiling():  # `@operation`, whose own call would be a tenth of a small batch's time
            with torch.profiler.record_function("batchmove.move"):
                return self.move(batch, device, converted, False)
        try:
            target, routes = devices.target(device), self._current.routes
            if self.rule is None and converted is None:
                moved = move_flat(batch, routes, target, self.non_blocking, self.pack)
                if moved is not None:
                    return moved
            walk = Move(routes, target, self.non_blocking, self.pack)
            moved = self.run(walk, batch, (), converted is not None)
        except Exception as error:
            if str(device).partition(":")[0] == "mps":
                refuse_float64(batch, self._current.routes, self.rule, error)
            raise
        if converted is not None:
            converted.update({key[0] if type(key) is tuple else key: new for key, new in walk.converted.items()})
        return moved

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
