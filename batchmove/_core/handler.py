"""The handler protocol: `Handler`, which users write, and the extension of it that the traversals call.

Every operation must open the same types in the same way, or a batch could move but not split. So what is known of a
type is in one handler, and the traversals know only the protocol.
"""

import enum
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from batchmove._core import object_state
from batchmove._core.patterns import Rule
from batchmove._pickles import public

T = TypeVar("T")
Children = Mapping[Any, Any]
Bounds = Sequence[int]
"""Where shards begin and end: `[0, 3, 5]` is two shards, of three samples and of two."""


@public
class Handler(Generic[T]):
    """Says how one type comes apart and goes back together.

    Define `flatten` and `rebuild`. A type whose samples are not the rows of its tensors also defines
    `size`, `take` and `concat`: all three, or none.
    """

    def flatten(self, obj: T) -> Mapping[Hashable, Any]:
        """Take an object apart, one level deep.

        Args:
            obj: An instance of the registered class.

        Returns:
            Its children, by key. The keys are the steps that patterns and messages use.
        """
        raise NotImplementedError

    def rebuild(self, obj: T, children: Mapping[Hashable, Any]) -> T:
        """Put an object back together. It must leave `obj` as it is.

        Args:
            obj: The original, for whatever `flatten` left out.
            children: The new children, under the keys that `flatten` gave.

        Returns:
            A new object like `obj` that holds `children`.
        """
        raise NotImplementedError

    def size(self, obj: T) -> int:
        """Count an object's samples.

        Args:
            obj: An instance of the registered class.

        Returns:
            The number of samples.
        """
        raise NotImplementedError

    def take(self, obj: T, start: int, stop: int) -> T:
        """Cut a run of samples out of an object.

        Args:
            obj: An instance of the registered class.
            start: The position of the first sample.
            stop: The position after the last.

        Returns:
            An object like `obj` with only those samples.
        """
        raise NotImplementedError

    def concat(self, shards: Sequence[T]) -> T:
        """Join objects, which undoes `take`.

        Args:
            shards: Instances of the registered class.

        Returns:
            One object with the samples of all the shards, in order.
        """
        raise NotImplementedError


def defines(handler: Handler[Any], method: str) -> bool:
    """Whether a user's handler has a method of its own by that name."""
    return object_state.definer(type(handler), method) is not Handler or method in object_state.attributes(handler)


@dataclass(frozen=True, slots=True)
class Traits:
    """Facts about a handler that let the traversals save work, or that they must act on."""

    inline: type | None = None
    """`dict`, `list` or `tuple` for exactly those, and `object` for a record that is just its `__dict__`.
    The walker opens and rebuilds these itself, without a call."""
    rebuild_reads_values: bool = False
    """Whether `rebuild` may look at its tensors' values, which a packed copy fills in only after the walk."""
    is_guess: bool = False
    """Whether the type is opened by its attributes only because nothing else applies."""
    keep: Rule | None = None
    """The type's own `keep` rules."""
    size_attribute: str | None = None
    """An attribute that repeats the number of samples, and so must be set in each shard."""


class Samples(enum.Enum):
    """Where an object has its samples."""

    IN_CHILDREN = enum.auto()
    """In its children, as in a dict of tensors. Each child is cut, and the object is rebuilt."""
    OWN = enum.auto()
    """Only its handler knows, as with a batch of graphs: use `size`, `take` and `concat`."""
    OWN_OR_SHARED = enum.auto()
    """As `OWN` if its size is the batch's. Otherwise all samples share it, as they do a look-up table."""
    NOWHERE = enum.auto()
    """It has none, whatever the shapes of its tensors, and every shard gets all of it."""


@dataclass(frozen=True, slots=True)
class Along:
    """What the `dims` rules say about an object that is being counted, cut or joined."""

    axis: int = 0
    rule: Rule | None = None
    joining: bool = False
    memo: dict[Any, Any] = field(default_factory=dict)
    """Lasts for one operation, so that objects that share a part can go on sharing it."""


FIRST_AXIS = Along()


class ExtendedHandler(Handler[Any]):
    """A `Handler`, with what the traversals need besides. Users' handlers are adapted to it."""

    name = "object"
    """What `describe` calls it."""
    traits = Traits()

    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.IN_CHILDREN

    def size(self, obj: Any, along: Along = FIRST_AXIS) -> int:
        raise NotImplementedError

    def take(self, obj: Any, start: int, stop: int, along: Along = FIRST_AXIS) -> Any:
        return self.take_each(obj, [start, stop], along)[0]

    def take_each(self, obj: Any, bounds: Bounds, along: Along) -> Sequence[Any]:
        """`take` for every shard. Define either: this one if the shards have work in common."""
        return [self.take(obj, start, stop, along) for start, stop in itertools.pairwise(bounds)]

    def concat(self, shards: Sequence[Any], along: Along = FIRST_AXIS) -> Any:
        raise NotImplementedError

    def own_dims(self, obj: Any) -> Rule | None:
        """The type's own `dims` rules."""
        return None

    def is_one_sample(self, obj: Any) -> bool:
        """Whether this is a single sample, such as one graph, so that a list of them is a batch."""
        return False

    def items(self, obj: Any) -> list[Any] | None:
        """The items, if this is a sequence that could hold one item per sample."""
        return None

    def with_items(self, obj: Any, items: list[Any]) -> Any:
        """A sequence like `obj` that holds these items, however many they are."""
        raise NotImplementedError

    def rebuild_into(self, empty: Any, rebuilt: Any) -> None:
        """Close a cycle: turn `empty`, which the children already point at, into `rebuilt`."""
        object_state.fill(empty, object_state.contents(rebuilt), object_state.attributes(rebuilt))
