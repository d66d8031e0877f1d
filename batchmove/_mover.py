"""`Mover`: the options, compiled once, with every operation as a method."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypedDict, TypeVar

import torch

from batchmove._core import patterns
from batchmove._core.errors import BatchMoveError, UsageError, require_choice, require_int
from batchmove._core.paths import Path, type_name
from batchmove._core.patterns import PatternLike
from batchmove._core.routes import Routes, SharedState
from batchmove._move import devices
from batchmove._move import move as moving
from batchmove._move import warnings as advice
from batchmove._move.devices import DeviceLike
from batchmove._move.upload import Upload, is_transformed
from batchmove._pickles import lasting, public
from batchmove._registry import DEFAULT, Registry, current_routes
from batchmove._split import concat as joining
from batchmove._split import list_rules
from batchmove._split import split as splitting
from batchmove._split.tree import SAMPLES, Part, Scan

T = TypeVar("T")
DtypeRules = torch.dtype | Mapping[Any, torch.dtype | None] | None


class Options(TypedDict, total=False):
    keep: Iterable[PatternLike]
    dtype: DtypeRules
    dims: Mapping[Any, int | None] | None
    non_blocking: bool
    pack: bool | None
    registry: Registry | None


@public
class Mover(SharedState):
    """Options that are checked and compiled once. Immutable and picklable.

    Args:
        keep: Patterns for parts that stay where they are. They are still split by sample.
        dtype: A dtype for all floating tensors, or `{pattern: dtype or None}`. The first match wins.
        dims: `{pattern: axis or None}`. The batch axis is 0 unless said; `None` shares a part whole.
        non_blocking: Copy asynchronously where that is safe, which is never to the CPU or MPS.
        pack: Whether small host tensors go in one copy. `None` does so where it pays.
        registry: Another registry than the default one.

    >>> mover = Mover(keep=["lengths"], dtype=torch.float16)
    >>> batch = mover({"x": torch.ones(2), "lengths": torch.tensor([1, 1])}, "meta")
    >>> batch["x"].device.type, batch["x"].dtype, batch["lengths"].device.type
    ('meta', torch.float16, 'cpu')
    """

    _options: dict[str, Any]
    _registry: Registry
    _non_blocking: bool
    _pack: bool | None
    _moving: patterns.Rule | None
    _cutting: patterns.Rule | None
    _unchecked: dict[str, tuple[patterns.Pattern, ...]]
    _habits: advice.Habits

    def __init__(
        self,
        *,
        keep: Iterable[PatternLike] = (),
        dtype: DtypeRules = None,
        dims: Mapping[Any, int | None] | None = None,
        non_blocking: bool = True,
        pack: bool | None = None,
        registry: Registry | None = None,
    ) -> None:
        require_choice("non_blocking", non_blocking, (True, False))
        require_choice("pack", pack, (None, True, False))
        if registry is not None and not isinstance(registry, Registry):
            raise UsageError(f"registry must be a batchmove.Registry, not a {type_name(registry)}.")
        keeps, casts, axes = patterns.parse_keep(keep), patterns.parse_dtype(dtype), patterns.parse_dims(dims)
        options = {
            "keep": [_source(pattern) for pattern in keeps],
            "dtype": dict(dtype) if isinstance(dtype, Mapping) else dtype,
            "dims": dims and dict(dims),
        }
        vars(self).update(
            _options=options | {"non_blocking": non_blocking, "pack": pack, "registry": registry},
            _registry=registry or DEFAULT,
            _non_blocking=non_blocking,
            _pack=pack,
            _moving=patterns.compile_rule(keeps + casts),
            _cutting=patterns.compile_rule(axes),
            # Patterns are held against the first batch that they are used on.
            _unchecked={use: patterns for use, patterns in (("move", keeps + casts), ("cut", axes)) if patterns},
            _habits=advice.Habits(),
        )

    def move(self, batch: T, device: DeviceLike) -> T:
        """The batch on `device`, with the same types. The original is not changed."""
        try:
            moved: T = self._run(self._walk_to(device), batch)
        except Exception as error:
            self._explain_failure(batch, device, error)
            raise
        return moved

    __call__ = move

    def pin(self, batch: T) -> T:
        """The batch in pinned memory. Where there is no accelerator, nothing is pinned."""
        can_pin = devices.streaming_accelerator() is not None
        pinned: T = moving.Pin(self._routes).run(batch, self._moving) if can_pin else self._cast(batch)
        self._check_patterns("move", batch)
        return pinned

    def batch_size(self, batch: Any) -> int:
        """The number of samples."""
        return self._size(batch, "count")[1]

    def split(self, batch: T, parts: int) -> list[T]:
        """At most `parts` non-empty shards, cut by sample, whose sizes differ by at most one."""
        parts = parts if type(parts) is int and parts > 0 else require_int("parts", parts, 1)
        return self._cut(*self._size(batch, "split"), parts)[0]

    def concat(self, shards: Sequence[T]) -> T:
        """Undo `split`. Scalars and shared parts come from the first shard."""
        shards = _listed("shards", shards)
        self._check_patterns("cut", shards[0])
        joined: T = shards[0] if len(shards) == 1 else joining.Concat(self._routes, self._cutting).run(shards)
        return joined

    def scatter(self, batch: T, devices: Sequence[DeviceLike]) -> list[T]:
        """Split, and move each shard to its device. With fewer samples than devices, the last get none."""
        targets = _checked_devices(devices)
        return [
            self._move_shard(shard, device)
            for shard, device in zip(self.split(batch, len(targets)), targets, strict=False)
        ]

    def gather(self, shards: Sequence[Any], device: DeviceLike) -> Any:
        """Move outputs to `device` and merge them. Numbers and 0-d tensors are stacked, one per shard."""
        return self._gather(_listed("shards", shards), device)

    @property
    def _routes(self) -> Routes:
        return current_routes(self._registry).routes

    def _with(self, **changes: Any) -> "Mover":
        return Mover(**self._options | changes)

    def _check_patterns(self, use: str, batch: Any) -> None:
        if patterns := self._unchecked.pop(use, None):
            advice.warn_unmatched(batch, self._routes, patterns)

    def _cast(self, batch: Any) -> Any:
        """Apply the `dtype` rules where the batch is."""
        return moving.Cast(self._routes).run(batch, self._moving) if self._options["dtype"] else batch

    def _move_shard(self, shard: Any, device: DeviceLike) -> Any:
        try:
            moved = self._run(walk := self._walk_to(device), shard)
        except Exception as error:
            self._explain_failure(shard, device, error)
            raise
        SAMPLES.carry(walk.converted)
        return moved

    def _explain_failure(self, batch: Any, device: DeviceLike, error: Exception) -> None:
        if str(device).partition(":")[0] == "mps":
            moving.refuse_float64(batch, self._routes, self._moving, error)

    def _walk_to(self, device: DeviceLike) -> moving.Move:
        target = devices.target(device)
        packs = target.streams and self._pack is not False and not is_transformed()
        upload = Upload(target, self._non_blocking, self._pack) if packs else None
        return moving.Move(current_routes(self._registry).routes, target, self._non_blocking, upload)

    def _run(self, walk: moving.Move, batch: Any, prefix: Path | None = None) -> Any:
        """With `prefix`, the batch is that part of a larger one, which is checked when it is whole."""
        rule = self._moving
        for key in prefix or ():
            rule = rule if rule is None or rule.keep else rule.step(key)
        moved = walk.run(batch, rule)
        if prefix:
            return moved
        if self._unchecked:
            self._check_patterns("move", batch)
        if walk.huge:
            self._habits.walked_in_vain(batch, walk.huge, self._routes)
        if walk.large:
            self._habits.uploaded(walk.large)
        return moved

    def _read(self, batch: Any, verb: str, axis: int = 0) -> tuple[Part, int | None]:
        if self._unchecked:
            self._check_patterns("cut", batch)
        scan = Scan(current_routes(self._registry).routes, verb)
        root = scan.run(batch, self._cutting, axis)
        return root, list_rules.read(root, scan.has_lists, verb)

    def _size(self, batch: Any, verb: str) -> tuple[Part, int]:
        root, size = self._read(batch, verb)
        if size is None:
            raise BatchMoveError(
                f"cannot {verb} this {type_name(batch)}: it holds no tensor, array or list with one row per "
                "sample.\nIf its samples are stored in another way, register a Handler with size, take and concat."
            )
        return root, size

    def _cut(self, root: Part, size: int, parts: int) -> tuple[list[Any], list[int]]:
        if not size:
            raise BatchMoveError("cannot split this batch: it has no samples. Skip empty batches.")
        sizes = splitting.shard_sizes(size, parts)
        return [root.obj] if len(sizes) == 1 else splitting.Cut(sizes).run(root), sizes

    def _gather(self, shards: list[Any], device: DeviceLike, axis: int = 0, sizes: list[int] | None = None) -> Any:
        self._check_patterns("cut", shards[0])
        moved = [self._move_shard(shard, device) for shard in shards]
        return joining.Gather(self._routes, self._cutting, devices.target(device).device, axis).run(moved, sizes)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Mover is immutable: make a new one")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Mover is immutable: make a new one")

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self._options)

    def __repr__(self) -> str:
        given = {name: value for name, value in self._options.items() if value not in (None, [], {})}
        if self._non_blocking:
            del given["non_blocking"]
        return f"Mover({', '.join(f'{name}={value!r}' for name, value in given.items())})"


@lasting("make_mover")
def _rebuilt(cls: type[Mover], options: dict[str, Any]) -> Mover:
    mover = cls.__new__(cls)
    Mover.__init__(mover, **options)
    return mover


def _source(pattern: patterns.Pattern) -> PatternLike:
    steps = [step for step in pattern.steps if isinstance(step, str) and step and "." not in step]
    return ".".join(steps) if len(steps) == len(pattern.steps) else pattern.steps


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping | torch.Tensor) or not isinstance(values, Iterable):
        raise UsageError(f"{name} must be a list, not a {type_name(values)}.")
    if not (listed := list(values)):
        raise UsageError(f"{name} is empty. Give at least one.")
    return listed


def _checked_devices(given: Any) -> list[torch.device]:
    return [devices.target(device).device for device in _listed("devices", given)]


def checked_mover(name: str, mover: object) -> Mover:
    """The argument or setting `name`, which is a `Mover` or `None`."""
    if mover is not None and not isinstance(mover, Mover):
        raise UsageError(f"{name} must be a batchmove.Mover, such as Mover(keep=[...]), not {mover!r:.80}.")
    return PLAIN if mover is None else mover


def mover_for(options: Mapping[str, Any]) -> Mover:
    """The compiled form of `options`, cached so that a warning given once is not given on every call."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise UsageError(f"there is no option {min(unknown)!r}. The options are {', '.join(Options.__annotations__)}.")
    try:
        return _cached(tuple((name, _frozen(value)) for name, value in options.items()))
    except UsageError:
        raise
    except TypeError:  # an unhashable option, which Mover will name
        return Mover(**options)


def _frozen(value: Any) -> tuple[type, Any]:
    if isinstance(value, Mapping):
        return dict, tuple(value.items())
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list, tuple(value)
    return type(value), value


@functools.lru_cache(maxsize=256)
def _cached(options: tuple[tuple[str, tuple[type, Any]], ...]) -> Mover:
    thawed: dict[str, Any] = {name: kind(value) if kind in (dict, list) else value for name, (kind, value) in options}
    return Mover(**thawed)


PLAIN = Mover()
