"""What dispatch decides for a type, in the form that the traversals use."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.errors import Refusal
from batchmove._core.patterns import Rule

Children = Mapping[Any, Any]
Bounds = Sequence[int]
"""Where shards begin and end: `[0, 3, 5]` is two shards."""


class Stuck(Refusal):
    """An object that holds tensors cannot be rebuilt. Moving warns and goes on with `result`."""

    def __init__(self, reason: str, result: Any = None) -> None:
        super().__init__(reason)
        self.result = result


class SharedState:
    """Marks the package's own classes that a traversal must never enter."""

    __slots__ = ()


class Opener:
    """A handler, with the hooks that only built-in ones need."""

    name = "object"
    inline: type | None = None
    """`dict`, `list` or `tuple` for exactly those, and `object` for a record that is just its `__dict__`.
    The walker opens and rebuilds these itself, without a call."""
    inert = True
    """Whether `rebuild` is sure not to read its children's values, which a packed copy fills in late."""
    guessed = False
    """Whether the type is opened only because nothing else applies."""
    keeps: Rule | None = None
    size_attribute: str | None = None
    """An attribute that repeats the number of samples."""

    def flatten(self, obj: Any) -> Children:
        raise NotImplementedError

    def rebuild(self, obj: Any, children: Children) -> Any:
        raise NotImplementedError

    def become(self, shell: Any, rebuilt: Any) -> None:
        """Close a cycle: turn `shell`, which the children already point at, into `rebuilt`."""
        object_state.fill(shell, object_state.contents(rebuilt), object_state.attributes(rebuilt))

    def axes(self, obj: Any) -> Rule | None:
        """The type's own `dims` rules."""
        return None

    def items(self, obj: Any) -> list[Any] | None:
        """The items, if this is a sequence that could hold one item per sample."""
        return None

    def with_items(self, obj: Any, items: list[Any]) -> Any:
        raise NotImplementedError

    def count(self, obj: Any, axis: int) -> int | None:
        """The number of samples, if `cut` and `join` are to be used instead of the children's rows."""
        return None

    def is_one_sample(self, obj: Any) -> bool:
        return False

    def cut(self, obj: Any, bounds: Bounds, axis: int, rule: Rule | None) -> Sequence[Any]:
        raise NotImplementedError

    def join(self, shards: Sequence[Any], axis: int, rule: Rule | None) -> Any:
        raise NotImplementedError


class Kind(enum.Enum):
    VALUE = enum.auto()  # holds no tensor
    SHARED = enum.auto()  # never entered
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    OPEN = enum.auto()
    FUNCTION = enum.auto()
    OWN_TO = enum.auto()
    OPAQUE = enum.auto()  # can be moved, but nothing can open it


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    kind: Kind
    name: str
    opener: Opener = Opener()  # noqa: RUF009 - stateless
    call: Callable[..., Any] | None = None
    """For FUNCTION and OWN_TO: `call(obj, device, non_blocking)`."""
    inline: type | None = None
    """The opener's `inline`, where the walker can read it quickest."""


VALUE = Route(Kind.VALUE, "value")
SHARED = Route(Kind.SHARED, "shared state")
TENSOR = Route(Kind.TENSOR, "tensor")
ARRAY = Route(Kind.ARRAY, "array")


class Routes(dict[type, Route]):
    """A cache from type to route, for one state of one registry."""

    def __init__(self, resolve: Callable[[type], Route], opening: "Routes | None" = None) -> None:
        self._resolve = resolve
        self.opening = self if opening is None else opening
        """The routes for every operation but moving: they pass over functions and a class's own `.to`."""
        self.leaves: set[type] = set()
        """The types seen so far that hold no tensor, for checking a long list in one call."""
        self.plain_tensor = torch.Tensor if self[torch.Tensor] is TENSOR else None
        """`torch.Tensor`, unless the user has registered something for it."""

    def holds_only_values(self, items: Iterable[Any]) -> bool:
        return all(self[cls] is VALUE for cls in set(map(type, items)))

    def __missing__(self, cls: type) -> Route:
        if len(self) >= 4096:  # some programs make a class per batch
            self.clear()
            self.leaves.clear()
        route = self[cls] = self._resolve(cls)
        if route is VALUE:
            self.leaves.add(cls)
        return route
