"""`Memory`: what earlier batches showed, so that a short last batch is read as the full ones were.

`[a, b, c, d]` with four lengths can only be four samples. The epoch's last batch, `[e, f]`, looks like an input and
its target, unless one remembers. A lesson holds for a list at the same path, in a batch with the same keys and types.
"""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

from batchmove._core.paths import Path
from batchmove._split.contract import FEW, BatchReading, Reason, is_alike, value_kind
from batchmove._split.layout import Container, List, Part, PartTree

_MOST = 4096

Shape = tuple[int | None, ...]
"""`None` is an axis whose size varies."""


class _Lesson(NamedTuple):
    per_sample: bool
    length: int | None
    """The length of the list, if the lesson holds only for that. Five class names say nothing of a list of eight."""
    shape: Shape
    """What the samples had in common. Spectrograms of `(80, None)` say nothing of a pair of `(32, 10)`."""

    def holds_for(self, part: List) -> bool:
        if self.length not in (None, len(part.items)) or _common([self.shape, _shape(part)]) != self.shape:
            return False
        is_named_list_of_values = part.rows is None and not _is_bare(part)
        return not self.per_sample or is_named_list_of_values or is_alike(part)


class Memory:
    """It holds no part of any batch. A race between threads can lose a lesson, and nothing worse."""

    def __init__(self) -> None:
        self._lessons: dict[Hashable, dict[Hashable, _Lesson]] = {}
        """By the batch's outline, and then by the list's key."""
        self._count = 0
        self.knows_a_batch_of_samples = False
        """Whether an earlier batch was itself a list of samples, so that a pair may be two of them."""
        self.shared_values: set[Path] = set()
        """The values, such as `"num_samples": 4`, that an earlier batch showed not to follow its size."""

    def recall(self, tree: PartTree) -> dict[List, bool]:
        """Whether each list is per sample, for those that an earlier batch has taught."""
        lessons = self._lessons.get(_outline(tree)) if self._lessons and tree.lists else None
        found = ((part, lessons.get(_lesson_key(part))) for part in tree.lists) if lessons else ()
        return {part: lesson.per_sample for part, lesson in found if lesson and lesson.holds_for(part)}

    def learn(self, reading: BatchReading) -> None:
        """Keep the verdicts on a batch's lists, unless any was in doubt."""
        if self._count + len(self.shared_values) > _MOST:
            self._lessons, self.shared_values, self._count = {}, set(), 0
        if reading.doubts or not reading.reasons:
            return
        layout = reading.layout
        lessons = self._lessons.get(outline := _outline(layout.tree), {})
        for part, reason in reading.reasons.items():
            could_be_either = layout.size == 1 and reason is Reason.TIE_BREAK
            if reason is Reason.KNOWN or could_be_either or not part.items:
                continue
            key = _lesson_key(part)
            self._count += key not in lessons
            if part in layout.per_sample:
                earlier = lessons.get(key)
                shapes = [_shape(part), *([earlier.shape] if earlier and earlier.per_sample else [])]
                lessons[key] = _Lesson(True, None, _common(shapes))
                self.knows_a_batch_of_samples |= part is layout.tree.top
            else:
                are_surely_fields = reason is Reason.SIZES and bool(part.parts) and not _is_bare(part)
                lessons[key] = _Lesson(False, None if are_surely_fields else len(part.items), ())
        if lessons:
            self._lessons[outline] = lessons


def _is_bare(part: List) -> bool:
    """Whether no name leads to it, so that unrelated batches have a list at the same path."""
    return not any(isinstance(step, str) for step in part.path)


def _outline(tree: PartTree) -> Hashable:
    """What a batch is known by: its type and its keys."""
    top = tree.top
    return top and (type(top.obj).__qualname__, frozenset(top.children) if type(top) is Container else None)


def _lesson_key(part: List) -> Hashable:
    """What a list is known by: its path, its type, and the kind of its first item."""
    depth = 3 if _is_bare(part) else int(part.rows is not None)  # with no name, more of its items must tell
    return part.path, _kind(part.obj, part, depth, items=1)


def _kind(obj: Any, part: Part | None, depth: int, items: int = FEW) -> Hashable:
    name = value_kind(obj).__qualname__  # not the class, since some programs make one for each batch
    if not isinstance(part, Container) or not depth:
        return name, part and part.shape and (len(part.shape), obj.dtype)
    filled = (key for key, item in part.children.items() if item is not None and not (type(item) is list and not item))
    keys = itertools.islice(filled, items) if isinstance(part, List) else part.parts
    kinds = {key: _kind(part.children[key], part.parts.get(key), depth - 1) for key in keys}
    return name, frozenset(kinds.values() if isinstance(part, List) else kinds.items())


def _shape(part: List) -> Shape:
    items = part.parts.values() if _is_bare(part) else ()
    return _common([(len(item.items),) if isinstance(item, List) else item.shape or () for item in items])


def _common(shapes: list[Shape]) -> Shape:
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False))
