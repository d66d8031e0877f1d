"""`ListMemory`: how the lists of earlier batches were read, so that a short last batch is read as the full ones."""

from collections.abc import Hashable
from typing import NamedTuple

from batchmove._split.list_facts import is_alike, is_strings
from batchmove._split.lists import IN_DOUBT, KNOWN, ONLY_ONE_FITS, Reading
from batchmove._split.tree import Container, List, Tree

_MOST = 4096


class _Lesson(NamedTuple):
    per_sample: bool
    length: int | None
    """The length of the list, if the lesson holds only for that. Five class names say nothing of a list of eight."""


class ListMemory:
    """It holds no part of any batch. A race between threads can lose a lesson, and nothing worse."""

    def __init__(self) -> None:
        self._lessons: dict[Hashable, _Lesson] = {}
        self.knows_a_batch_of_samples = False

    def recall(self, tree: Tree) -> dict[List, bool]:
        outline, known = _outline(tree), {}
        for part in tree.lists if self._lessons else ():
            lesson = self._lessons.get((outline, _signature(part)))
            if lesson is None or lesson.length not in (None, len(part.items)):
                continue
            if not lesson.per_sample or part.rows is None or is_alike(part):
                known[part] = lesson.per_sample
        return known

    def learn(self, tree: Tree, reading: Reading) -> None:
        if any(verdict.reason == IN_DOUBT for verdict in reading.verdicts.values()):
            return
        if len(self._lessons) > _MOST:
            self._lessons = {}
        outline = _outline(tree)
        for part, verdict in reading.verdicts.items():
            could_be_either = reading.size == 1 and verdict.reason != ONLY_ONE_FITS
            if verdict.reason == KNOWN or could_be_either or not part.items:
                continue
            is_certain = verdict.reason == ONLY_ONE_FITS and reading.is_confirmed and bool(part.parts)
            self.knows_a_batch_of_samples |= verdict.per_sample and part is tree.top
            length = None if verdict.per_sample or is_certain else len(part.items)
            self._lessons[outline, _signature(part)] = _Lesson(verdict.per_sample, length)


def _outline(tree: Tree) -> Hashable:
    """What batches of one structure have in common at the top, whatever their size."""
    top = tree.top
    has_keys = isinstance(top, Container) and not isinstance(top, List)
    return _name(tree.batch if top is None else top.obj), frozenset(top.children) if isinstance(
        top, Container
    ) and has_keys else None


def _signature(part: List) -> Hashable:
    first = next(iter(part.parts.values()), None)
    if first is None or part.rows is None:
        holds_strings = not part.path and is_strings(part)
        return part.path, _name(part.obj), holds_strings
    return part.path, _name(part.obj), _name(first.obj), first.shape and len(first.shape)


def _name(obj: object) -> str:
    return type(obj).__qualname__  # not the class, since some programs make one for each batch
