"""`Layout`: the one value that says how a batch is laid out, and all that cutting and joining need to know.

Take `{"text": text, "names": ["a", "b"], "rate": 0.5}` with `dims={"text": 1}`. Its `PartTree` has the parts that could
be cut, each with its axis: the tensor and the list, but not the number. Its `Layout` adds that there are two samples,
and that the list has one item for each.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from batchmove._core.handler import Along, Children, ExtendedHandler
from batchmove._core.paths import Argument, Path
from batchmove._core.ragged import Ragged

MIXED = -1
"""The `rows` of a container whose parts disagree."""


def array_shape(obj: Any) -> tuple[int, ...] | None:
    """The shape of a tensor or an array, and `None` for anything else."""
    has_one = isinstance(obj, np.ndarray) or (isinstance(obj, torch.Tensor) and not obj.is_nested)
    return tuple(obj.shape) if has_one else None


class Part:
    """Something in a batch that could be cut, with its handler and what the rules say about it."""

    rows: int | None = None
    """The number of samples if no list in it is per sample. `None` if nothing in it has rows."""

    def __init__(self, obj: Any, path: Path, handler: ExtendedHandler, along: Along) -> None:
        self.obj, self.path, self.handler, self.along = obj, path, handler, along

    @property
    def shape(self) -> tuple[int, ...] | None:
        return array_shape(self.obj)


class Rows(Part):
    """A tensor, an array, or an object that its handler cuts."""

    rows: int


class LookupTable(Part):
    """An object that is cut if its `length` is the batch's size, and shared otherwise."""

    length: int


class Container(Part):
    """An object whose children are cut."""

    children: Children
    parts: dict[Any, Part]
    shared: Collection[Any] = ()
    """The keys of the children that `dims` gives whole to every shard."""


class List(Container):
    """A list or a tuple. It holds either samples, like `[caption, caption]`, or fields, like `[x, y]`."""

    items: list[Any]
    by_rule: bool | None = None
    """Whether it is per sample, if a `dims` rule or a handler says."""
    is_private = False
    """Whether it is under an attribute such as `_names`, in an object that has no handler."""


class Loop(Part):
    """A reference to one of its own ancestors."""

    target: Container


@dataclass(eq=False)
class RaggedGroup:
    """The parts that share one `Ragged` rule."""

    rule: Ragged
    owner: Any
    """The batch, or the object whose `Fields` has the rule."""
    key: Part | None = None
    """The part that the rule's path names, if it has a path."""
    flats: list["Flat"] = field(default_factory=list)
    lengths: Any = None
    """What the rule's function gave."""


class _Member(Part):
    """A part of a `RaggedGroup`, which the tree holds. Holding it here too would be a cycle that keeps the batch."""

    @property
    def group(self) -> RaggedGroup:
        group = self._group()
        assert group is not None
        return group

    @group.setter
    def group(self, group: RaggedGroup) -> None:
        self._group = weakref.ref(group)


class Flat(_Member):
    """A part with a `Ragged` rule."""

    is_named = True
    """A list of values inside a ragged container is not. It is cut only if it has an item for each row."""


class Key(_Member):
    """The index, offsets or ends of a `Ragged` rule, which are renumbered in each shard."""


@dataclass(eq=False)
class PartTree:
    """A batch's parts. `root` is `None` if it has nothing that could be cut."""

    batch: Any
    root: Part | None = None
    parts: list[Part] = field(default_factory=list)
    """Every part once, children before their parents."""
    groups: list[RaggedGroup] = field(default_factory=list)

    @functools.cached_property
    def lists(self) -> list[List]:
        return [part for part in self.parts if isinstance(part, List)]

    @functools.cached_property
    def top(self) -> Part | None:
        """The batch itself. In a wrapped module's call with one positional argument, that is the argument."""
        root = self.root
        if isinstance(root, Container) and len(root.parts) == 1 and isinstance(next(iter(root.parts)), Argument):
            return next(iter(root.parts.values()))
        return root


@dataclass(frozen=True, eq=False)
class Layout:
    """A `PartTree` in which every list has been decided."""

    tree: PartTree
    size: int | None
    """The number of samples. `None` if nothing in the batch has any, or if a model's outputs do not agree on one."""
    per_sample: frozenset[Part] = frozenset()
    """The lists and tables that have one item for each sample. Other lists are opened, and other tables shared."""

    @functools.cached_property
    def reached(self) -> list[Part]:
        """The parts that are not inside a sample."""
        return list(descend(self.tree.root, lambda part: part not in self.per_sample))

    @property
    def lists(self) -> dict[Path, bool]:
        """Whether each list is per sample, by its path, so that it can be said of another batch of this structure."""
        return {part.path: part in self.per_sample for part in self.reached if isinstance(part, List)}


def descend(start: Part | None, enter: Callable[[Container], bool] = lambda part: True) -> Iterator[Part]:
    """`start` and the parts below it, once each and parents first, going into the containers that `enter` accepts."""
    stack, seen = [] if start is None else [start], set()
    while stack:
        part = stack.pop()
        if part not in seen:
            seen.add(part)
            yield part
            if isinstance(part, Container) and enter(part):
                stack += reversed(part.parts.values())
