"""`Mover`: the options of every operation, checked and compiled once, with the operations as methods.

Parsing `keep=["targets.*.name"]` on each step would take longer than moving a small batch. So a `Mover` does it when it
is made, and holds the result in two parts: `MoveRules` for moving, casting and pinning, and a `Reader` for counting,
cutting and joining.

Those parts are no public API. The rest of the package gets at them through the functions below the class, such as
`routes_of(mover)`.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypedDict, TypeVar

import torch

from batchmove._core import patterns
from batchmove._core.errors import UsageError, is_scalar_array, quoted, require_choice, require_int
from batchmove._core.operations import operation
from batchmove._core.paths import type_name
from batchmove._core.patterns import PatternLike, Rule
from batchmove._core.ragged import Ragged
from batchmove._core.routes import CurrentRoutes, Routes, SharedState
from batchmove._move import devices
from batchmove._move.devices import DeviceLike
from batchmove._move.move import Move, move_flat, refuse_float64
from batchmove._move.rules import MoveRules
from batchmove._pickles import lasting, public
from batchmove._pickles.old_paths import with_old_names
from batchmove._registry import Registry, current_routes
from batchmove._spawn import Sealed
from batchmove._split import operations, receipts
from batchmove._split.memory import Memory
from batchmove._split.reader import Reader, Scattered
from batchmove._torch_compat import hidden_from_dynamo, is_profiling

T = TypeVar("T")
DtypeRules = torch.dtype | Mapping[Any, torch.dtype | None] | None
DimsRules = Mapping[Any, int | Ragged | None] | None
PadRules = float | Mapping[Any, float | None] | None


class Options(TypedDict, total=False):
    """The keyword arguments of `Mover`, for the functions that pass them on."""

    keep: Iterable[PatternLike]
    dtype: DtypeRules
    dims: DimsRules
    pad: PadRules
    non_blocking: bool
    pack: bool | None
    registry: Registry | None


@public
class Mover(SharedState):
    """Options that are checked and compiled once. Immutable and picklable.

    Unlike the plain functions, it remembers how it read the lists of earlier batches, and reads a short last
    batch in the same way.

    Args:
        keep: Patterns for parts that stay where they are. They are still split by sample.
        dtype: A dtype for all floating tensors, or `{pattern: dtype or None}`. The first match wins.
        dims: `{pattern: axis, None or Ragged}`. The batch axis is 0 unless said; `None` shares a part whole.
        pad: A value, or `{pattern: value}`, with which `concat` and `gather` pad tensors to one shape.
        non_blocking: Copy asynchronously where that is safe, which is never to the CPU or MPS.
        pack: Whether small host tensors go in one copy. `None` does so where it pays.
        registry: Another registry than the default one.

    Raises:
        BatchMoveError: If an option is not of a form given here. It is also a `TypeError` and a `ValueError`.

    >>> mover = Mover(keep=["lengths"], dtype=torch.float16)
    >>> batch = mover({"x": torch.ones(2), "lengths": torch.tensor([1, 1])}, "meta")
    >>> batch["x"].device.type, batch["x"].dtype, batch["lengths"].device.type
    ('meta', torch.float16, 'cpu')
    """

    _given: dict[str, Any]  # the arguments, as copies that the caller cannot change
    _registered: CurrentRoutes
    _move_rules: MoveRules
    _layout_reader: Reader
    _pad_rule: Rule | None

    def __init__(
        self,
        *,
        keep: Iterable[PatternLike] = (),
        dtype: DtypeRules = None,
        dims: DimsRules = None,
        pad: PadRules = None,
        non_blocking: bool = True,
        pack: bool | None = None,
        registry: Registry | None = None,
    ) -> None:
        require_choice("non_blocking", non_blocking, (True, False))
        require_choice("pack", pack, (None, True, False))
        if registry is not None and not isinstance(registry, Registry):
            raise UsageError(f"registry must be a batchmove.Registry, not a {type_name(registry)}.")
        keeps, casts = patterns.parse_keep(keep), patterns.parse_dtype(dtype)
        rules = {"keep": [pattern.source for pattern in keeps], "dtype": dtype, "dims": dims, "pad": pad}
        given = {name: dict(rule) if isinstance(rule, Mapping) else rule for name, rule in rules.items()}
        registered = current_routes(registry)
        vars(self).update(  # since `__setattr__` refuses
            _given=given | {"non_blocking": non_blocking, "pack": pack, "registry": registry},
            _registered=registered,
            _move_rules=MoveRules(registered, keeps + casts, non_blocking, pack),
            _layout_reader=Reader(registered, patterns.parse_dims(given["dims"]), Memory()),
            _pad_rule=patterns.compile_rule(patterns.parse_pad(given["pad"])),
        )

    @hidden_from_dynamo
    def move(self, batch: T, device: DeviceLike) -> T:
        """Move a batch to a device. The original is not changed.

        Args:
            batch: Tensors, in any nesting of containers, records and objects.
            device: A `torch.device`, or a name such as "cuda:0".

        Returns:
            A batch of the same types and structure, with its tensors on `device`. A part in which nothing had to change
                is the original's own, not a copy.

        Raises:
            BatchMoveError: If the device cannot be used, or if a part cannot be moved. The message names the part.
        """
        if is_profiling():  # as `@operation` does, whose own call would be a tenth of a small batch's time
            with torch.profiler.record_function("batchmove.move"):
                return self._moved(batch, device)  # type: ignore[no-any-return]
        return self._moved(batch, device)  # type: ignore[no-any-return]

    __call__ = move

    def _moved(self, batch: Any, device: DeviceLike, is_shard: bool = False) -> Any:
        """The work of `move`. A shard takes its receipt along, so that `concat` can still tell how it was cut."""
        rules, routes = self._move_rules, self._registered.routes
        try:
            target = devices.target(device)
            if rules.rule is None and not is_shard:
                moved = move_flat(batch, routes, target, rules.non_blocking, rules.pack)
                if moved is not None:
                    return moved
            walk = Move(routes, target, rules.non_blocking, rules.pack)
            moved = rules.run(walk, batch, is_shard=is_shard)
        except Exception as error:
            if str(device).partition(":")[0] == "mps":
                refuse_float64(batch, routes, rules.rule, error)
            raise
        if is_shard:  # a key of `converted` is an id, or a pair that begins with one
            by_id: dict[Any, Any] = {key[0] if type(key) is tuple else key: new for key, new in walk.converted.items()}
            receipts.carry(by_id)
        return moved

    def pin(self, batch: T) -> T:
        """Put a batch in pinned memory, from which a copy to an accelerator can be asynchronous.

        Args:
            batch: Tensors, in any nesting of containers, records and objects.

        Returns:
            A batch of the same types and structure. Where there is no accelerator, nothing is pinned, but `dtype` rules
                still hold.

        Raises:
            BatchMoveError: If a part cannot be opened. The message names the part.
        """
        return self._move_rules.pin(batch)  # type: ignore[no-any-return]

    def batch_size(self, batch: Any) -> int:
        """Count the samples of a batch.

        Args:
            batch: Tensors, in any nesting of containers, records and objects.

        Returns:
            The number of samples.

        Raises:
            BatchMoveError: If nothing in the batch has samples, or if their number is in doubt. The message says what
                would settle it.
        """
        return operations.batch_size(self._layout_reader, batch)

    def split(self, batch: T, parts: int | Sequence[int]) -> list[T]:
        """Cut a batch into shards, by sample.

        Args:
            batch: Tensors, in any nesting of containers, records and objects.
            parts: The most shards to make, or a list of their sizes, as in `torch.split`.

        Returns:
            Shards of the batch's own type. For a number, none is empty, and their sizes differ by at most one. What has
                no samples goes to every shard.

        Raises:
            BatchMoveError: If the parts disagree on the number of samples, or if it is not clear which parts are per
                sample. The message gives the `dims` rule that settles it.
        """
        checked = parts if type(parts) is int and parts > 0 else _checked_parts(parts)
        return operations.split(self._layout_reader, batch, checked)

    def concat(self, shards: Sequence[T]) -> T:
        """Undo `split`: join shards into one batch.

        Args:
            shards: One or more batches of the same structure.

        Returns:
            One batch with the samples of all the shards, in order.

        Raises:
            BatchMoveError: If the shards differ in structure, in a shape that `pad` does not cover, or in a plain value
                that `dims` does not set to `None`.
        """
        listed = _listed("shards", shards)
        return operations.concat(self._layout_reader, self._pad_rule, listed)  # type: ignore[no-any-return]

    def scatter(self, batch: T, devices: Sequence[DeviceLike]) -> list[T]:
        """Split a batch, and move each shard to a device of its own.

        Args:
            batch: Tensors, in any nesting of containers, records and objects.
            devices: One device for each shard.

        Returns:
            The shards, in the order of `devices`. With fewer samples than devices, the list is shorter.

        Raises:
            BatchMoveError: If `split` or `move` would raise it.
        """
        targets = _checked_devices(devices)
        shards = self.split(batch, len(targets))
        return [move_shard(self, shard, device) for shard, device in zip(shards, targets, strict=False)]

    def gather(self, shards: Sequence[Any], device: DeviceLike) -> Any:
        """Move the outputs of several shards to one device, and merge them.

        Args:
            shards: One output for each shard, all of the same structure.
            device: A `torch.device`, or a name such as "cuda:0".

        Returns:
            One output with the samples of all the shards. Numbers and 0-d tensors are stacked, one per shard.

        Raises:
            BatchMoveError: If the outputs cannot be moved, or differ in structure or in a shape that `pad` does not
                cover.
        """
        return gather_outputs(self, _listed("shards", shards), device)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Mover is immutable: make a new one")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Mover is immutable: make a new one")

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._given
        if any(isinstance(rule, Ragged) and callable(rule.lengths) for rule in (options["dims"] or {}).values()):
            options = options | {"dims": Sealed(options["dims"], "this Mover")}  # the function may be a lambda
        return _rebuilt, (type(self), options)

    def __repr__(self) -> str:
        given = {name: value for name, value in self._given.items() if value is not None and value not in ([], {})}
        if given["non_blocking"]:
            del given["non_blocking"]
        return f"Mover({', '.join(f'{name}={value!r}' for name, value in given.items())})"


@lasting("make_mover")
def _rebuilt(cls: type[Mover], options: dict[str, Any]) -> Mover:
    mover = cls.__new__(cls)
    Mover.__init__(mover, **options)
    return mover


# A Mover among a module's hyperparameters goes into its checkpoints, which torch loads with `weights_only=True`.
torch.serialization.add_safe_globals(with_old_names(Mover, Ragged, _rebuilt))


def _listed(name: str, values: Any) -> list[Any]:
    is_one_thing = isinstance(values, str | Mapping | torch.Tensor) or is_scalar_array(values)
    if is_one_thing or not isinstance(values, Iterable):
        raise UsageError(f"{name} must be a list, not a {type_name(values)}.")
    if not (listed := list(values)):
        raise UsageError(f"{name} is empty. Give at least one.")
    return listed


def _checked_parts(parts: Any) -> int | list[int]:
    if isinstance(parts, list | tuple) or getattr(parts, "ndim", 0) == 1:
        return [require_int("each size in parts", size, 0) for size in _listed("parts", list(parts))]
    return require_int("parts", parts, 1)


def _checked_devices(given: Any) -> list[torch.device]:
    return [devices.target(device).device for device in _listed("devices", given)]


def routes_of(mover: Mover) -> Routes:
    """How each type is handled, by what is registered now."""
    return mover._registered.routes


def options_of(mover: Mover) -> Mapping[str, Any]:
    """The arguments that it was made with. They must not be changed."""
    return mover._given


def move_rules(mover: Mover) -> MoveRules:
    """Its compiled `keep` and `dtype` rules."""
    return mover._move_rules


def new_reader(mover: Mover) -> Reader:
    """One with the mover's `dims` and an empty memory, for a wrapper that sees batches of its own."""
    return Reader(mover._registered, patterns.parse_dims(mover._given["dims"]), Memory())


@operation("move")
def move_shard(mover: Mover, shard: Any, device: DeviceLike) -> Any:
    """Move a shard, which comes from one device and goes to another as a matter of course."""
    return mover._moved(shard, device, is_shard=True)


def gather_outputs(
    mover: Mover, shards: Sequence[Any], device: DeviceLike, axis: int = 0, inputs: Scattered | None = None
) -> Any:
    """`Mover.gather`. A wrapper also gives its batch axis, and what it knows of the inputs."""
    moved = [move_shard(mover, shard, device) for shard in shards]
    return operations.gather(mover._layout_reader, mover._pad_rule, moved, devices.target(device).device, axis, inputs)


def reorder(mover: Mover, shards: Sequence[Any], sizes: Sequence[int], order: Sequence[int]) -> Any:
    """Join shards of known `sizes`, and take the samples at the positions in `order`."""
    return operations.reorder(mover._layout_reader, mover._pad_rule, shards, sizes, order)


def with_options(mover: Mover, **changes: Any) -> Mover:
    """A new `Mover`, which remembers nothing of the batches that `mover` has seen."""
    return Mover(**mover._given | changes)


def checked_mover(name: str, mover: object) -> Mover:
    """The argument or setting `name`, which is a `Mover` or `None`."""
    if mover is not None and not isinstance(mover, Mover):
        raise UsageError(f"{name} must be a batchmove.Mover, such as Mover(keep=[...]), not {quoted(mover)}.")
    return PLAIN if mover is None else mover


def mover_for(options: Mapping[str, Any]) -> Mover:
    """The compiled form of `options`, cached so that a warning given once is not given on every call."""
    if not options:
        return PLAIN
    if unknown := options.keys() - Options.__annotations__.keys():
        raise UsageError(f"there is no option {min(unknown)!r}. The options are {', '.join(Options.__annotations__)}.")
    try:
        return _cached(tuple((name, _frozen(value)) for name, value in options.items()))
    except UsageError:
        raise
    except TypeError:  # an unhashable option, which Mover will name
        return _without_memory(Mover(**options))


def _frozen(value: Any) -> tuple[type, Any]:
    if isinstance(value, Mapping):
        return dict, tuple(value.items())
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list, tuple(value)
    return type(value), value


@functools.lru_cache(maxsize=256)
def _cached(options: tuple[tuple[str, tuple[type, Any]], ...]) -> Mover:
    thawed: dict[str, Any] = {name: kind(value) if kind in (dict, list) else value for name, (kind, value) in options}
    return _without_memory(Mover(**thawed))


def _without_memory(mover: Mover) -> Mover:
    """The plain functions serve unrelated batches, so what they learnt from one must not affect another."""
    mover._layout_reader.memory = None
    return mover


PLAIN = _without_memory(Mover())
