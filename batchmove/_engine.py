"""`Engine`: the compiled options behind a `Mover`, and the interface that the rest of the package uses."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchmove._core import patterns
from batchmove._core.errors import UsageError, require_choice
from batchmove._core.paths import type_name
from batchmove._core.routes import Routes
from batchmove._move import devices
from batchmove._move.devices import DeviceLike
from batchmove._move.engine import MoveEngine
from batchmove._registry import Registry, current_routes
from batchmove._split import receipts
from batchmove._split.engine import SplitEngine
from batchmove._split.reader import Scattered


class Engine:
    """`moving` and `splitting` do the work. What needs both is here."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        """`options` has every argument of `Mover`."""
        require_choice("non_blocking", options["non_blocking"], (True, False))
        require_choice("pack", options["pack"], (None, True, False))
        registry = options["registry"]
        if registry is not None and not isinstance(registry, Registry):
            raise UsageError(f"registry must be a batchmove.Registry, not a {type_name(registry)}.")
        keeps, casts = patterns.parse_keep(options["keep"]), patterns.parse_dtype(options["dtype"])
        self.options: dict[str, Any] = {k: dict(v) if isinstance(v, Mapping) else v for k, v in options.items()}
        """The arguments, as copies that the caller cannot change."""
        self.options["keep"] = [pattern.source for pattern in keeps]
        self._current = current_routes(registry)
        self.moving = MoveEngine(self._current, keeps + casts, options["non_blocking"], options["pack"])
        self.splitting = self.new_splitting()

    @property
    def routes(self) -> Routes:
        return self._current.routes

    def new_splitting(self, remembers: bool = True) -> SplitEngine:
        """One with the same rules and an empty memory, for a wrapper or a module that sees batches of its own."""
        dims, pad = patterns.parse_dims(self.options["dims"]), patterns.parse_pad(self.options["pad"])
        return SplitEngine(self._current, dims, pad, remembers)

    def move_shard(self, shard: Any, device: DeviceLike) -> Any:
        """Move a shard so that `concat` can still tell how it was cut."""
        converted: dict[Any, Any] = {}
        moved = self.moving.move(shard, device, converted)
        receipts.carry(converted)
        return moved

    def gather(self, shards: Sequence[Any], device: DeviceLike, axis: int = 0, inputs: Scattered | None = None) -> Any:
        moved = [self.move_shard(shard, device) for shard in shards]
        return self.splitting.gather(moved, devices.target(device).device, axis, inputs)
