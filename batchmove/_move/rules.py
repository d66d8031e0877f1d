"""`MoveRules`: a `Mover`'s `keep` and `dtype` rules, and the one way in which a batch is walked under them.

A `Mover`, the `Prefetcher` and `StaticBatch` each copy tensors in their own way. All of them walk through
`MoveRules.run`, so they obey the same rules and give the same warnings.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from batchmove._core.inspect import Place, places_in
from batchmove._core.operations import operation
from batchmove._core.paths import Path
from batchmove._core.patterns import Pattern, compile_rule, step_along
from batchmove._core.routes import CurrentRoutes, Kind, Routes
from batchmove._move import devices
from batchmove._move.devices import DeviceLike
from batchmove._move.move import Cast, Move, Pin
from batchmove._move.own_to import run_within_reach
from batchmove._move.warnings import MoveWarnings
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
        self._warnings = MoveWarnings(patterns)

    @property
    def routes(self) -> Routes:
        return self._current.routes

    @operation("pin")
    def pin(self, batch: Any) -> Any:
        can_pin = devices.streaming_accelerator() is not None
        modules: list[tuple[Path, Any]] = []
        pinned = self._convert(functools.partial(Pin, modules=modules), batch) if can_pin else self.cast(batch)
        self._warnings.check_unpinned(modules)
        self._warnings.check_patterns(batch, self.routes)
        return pinned

    @hidden_from_dynamo
    def cast(self, batch: Any) -> Any:
        """Apply the `dtype` rules where the batch is."""
        return self._convert(Cast, batch) if self._casts else batch

    def _convert(self, walk: Callable[[Routes], Cast | Pin], batch: Any) -> Any:
        return run_within_reach(lambda: walk(self.routes), batch, self.rule, self.routes)

    def walk_to(self, device: DeviceLike, prefix: Path = ()) -> Move:
        """A new walk, for `run`."""
        return Move(self._current.routes, devices.target(device), self.non_blocking, self.pack, prefix)

    @hidden_from_dynamo
    def run(self, walk: Move, batch: Any, prefix: Path = (), is_shard: bool = False) -> Any:
        """Move a batch, and then warn of what the walk came across.

        Args:
            prefix: The path of `batch`, if it is part of a larger one. That one is checked when it is whole.
            is_shard: Whether it goes from one device to another as a matter of course, as under `DataParallel`.
        """
        rule = step_along(self.rule, prefix) if prefix else self.rule
        if walk.target.streams and walk.pack is not False:
            walk.send_ahead(batch, rule)
        moved = walk.run(batch, rule)
        if prefix:
            return moved
        if self._warnings.unchecked:
            self._warnings.check_patterns(batch, self.routes)
        if walk.huge:
            self._warnings.check_walked(batch, walk.huge, self.routes)
        if walk.large:
            self._warnings.check_copied(walk.large)
        if walk.modules:
            self._warnings.check_modules(walk.modules, walk.target.device, is_shard)
        if walk.kept and not is_shard and walk.target.device.type != "cpu":
            self._warnings.check_kept(walk.kept, walk.target.device)
        return moved

    def check_without_moving(self, batch: Any, device: torch.device) -> None:
        """Give the warnings about rules and misplaced parts that moving the batch would."""
        self._warnings.check_patterns(batch, self.routes)
        places = list(places_in(batch, self.routes, self.rule, enter=self._is_opened))
        modules = [(p.path, p.obj) for p in places if p.route.kind is Kind.SHARED and self._is_opened(p)]
        self._warnings.check_modules([pair for pair in modules if isinstance(pair[1], torch.nn.Module)], device, False)
        if device.type != "cpu":
            self._warnings.check_kept([(p.path, p.obj) for p in places if p.kept], device)

    def _is_opened(self, place: Place) -> bool:
        return not place.kept and self.routes[type(place.obj)].call is None
