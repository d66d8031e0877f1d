"""`Memory`: what earlier batches showed, so that a short last batch is read as the full ones were.

`[a, b, c, d]` with four lengths can only be four samples. The epoch's last batch, `[e, f]`, looks like an input and
its target, unless one remembers. A lesson holds for a list at the same path, in a batch with the same keys and types.
"""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

from batchmove._core.paths import Path
from batchmove._split.contract import FEW, Reading, Reason, is_alike, value_kind
from batchmove._split.layout import Container, List, Part, Tree

_MOST = 4096

Shape = tuple[int | None, ...]
"""`None` is an axis whose size varies."""


class _Lesson(NamedTuple):
    per_sample: bool
    length: int | None
    """The length of the list, if the lesson holds only for that. Five class names say nothing of a list of eight."""
    shape: Shape
    """What the samples had in common. Spectrograms of `(80, None)` say nothing of a pair of `(32, 10)`."""

    def holds_for(self, part: List, shape: Shape) -> bool:
        if self.length not in (None, len(part.items)) or _common([self.shape, shape]) != self.shape:
            return False
        return not self.per_sample or part.rows is None or is_alike(part)


class Memory:
    """It holds no part of any batch. A race between threads can lose a lesson, and nothing worse."""

    def __init__(self) -> None:
        self._lessons: dict[Hashable, _Lesson] = {}
        self.knows_a_batch_of_samples = False
        """Whether an earlier batch was itself a list of samples, so that a pair may be two of them."""
        self.shared_values: set[Path] = set()
        """The values, such as `"num_samples": 4`, that an earlier batch showed not to follow its size."""

    def recall(self, tree: Tree) -> dict[List, bool]:
        outline, known = _outline(tree), {}
        for part in tree.lists if self._lessons else ():
            answers = {self._answer((outline, mark), part, shape) for mark, shape in _marks(part, FEW).items()}
            if answers in ({True}, {False}):
                known[part] = True in answers
        return known

    def _answer(self, key: Hashable, part: List, shape: Shape) -> bool | None:
        lesson = self._lessons.get(key)
        return lesson.per_sample if lesson is not None and lesson.holds_for(part, shape) else None

    def learn(self, reading: Reading) -> None:
        if len(self._lessons) + len(self.shared_values) > _MOST:
            self._lessons, self.shared_values = {}, set()
        if not reading.reasons or reading.doubts:
            return
        layout = reading.layout
        outline = _outline(layout.tree)
        for part, reason in reading.reasons.items():
            could_be_either = layout.size == 1 and reason is Reason.RULE
            if reason is Reason.KNOWN or could_be_either or not part.items:
                continue
            per_sample = part in layout.per_sample
            are_surely_fields = reason is Reason.SIZES and bool(part.parts) and not _is_bare(part)
            length = None if per_sample or are_surely_fields else len(part.items)
            self.knows_a_batch_of_samples |= per_sample and part is layout.tree.top
            for mark, shape in _marks(part, len(part.items)).items():
                self._keep((outline, mark), _Lesson(per_sample, length, shape))

    def _keep(self, key: Hashable, lesson: _Lesson) -> None:
        earlier = self._lessons.get(key)
        if not lesson.per_sample:
            lesson = lesson._replace(shape=())  # fields have the batch's size, and its padding
        elif earlier is not None and earlier.per_sample:
            lesson = lesson._replace(shape=_common([earlier.shape, lesson.shape]))
        self._lessons[key] = lesson


def _outline(tree: Tree) -> Hashable:
    """What batches of one structure have in common at the top, whatever their size."""
    top = tree.top
    keys = frozenset(top.children) if type(top) is Container else None
    return _name(tree.batch if top is None else top.obj), keys


def _is_bare(part: List) -> bool:
    """Whether no name leads to it, so that unrelated batches have a list at the same path."""
    return not any(isinstance(step, str) for step in part.path)


def _marks(part: List, count: int) -> dict[Hashable, Shape]:
    """What the list is known by. A bare one is known by the kinds of its first `count` items, each with a shape."""
    place = part.path, _name(part.obj)
    if not _is_bare(part):
        first = None if part.rows is None else next(iter(part.parts.values()), None)
        return {(place, first and (_name(first.obj), len(first.shape or ()))): ()}
    shapes: dict[Hashable, list[Shape]] = {}
    for key, item in itertools.islice(part.children.items(), count):
        inner = part.parts.get(key)
        if item is not None and not (isinstance(inner, List) and not inner.items):
            shapes.setdefault((place, _kind(item, inner)), []).append(_shape(inner))
    return {mark: _common(found) for mark, found in shapes.items()}


def _kind(item: Any, part: Part | None, depth: int = 2) -> Hashable:
    if part is None:
        return value_kind(item).__qualname__
    if not isinstance(part, Container) or not depth:
        return _name(item), part.shape and (len(part.shape), item.dtype)
    if isinstance(part, List):
        first = itertools.islice(part.children.items(), FEW)
        return _name(item), frozenset(_kind(child, part.parts.get(key), depth - 1) for key, child in first)
    return _name(item), frozenset((key, _kind(inner.obj, inner, depth - 1)) for key, inner in part.parts.items())


def _shape(part: Part | None) -> Shape:
    return (len(part.items),) if isinstance(part, List) else (part and part.shape) or ()


def _common(shapes: list[Shape]) -> Shape:
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False))


def _name(obj: object) -> str:
    return type(obj).__qualname__  # not the class, since some programs make one for each batch
