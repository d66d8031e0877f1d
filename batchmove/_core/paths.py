"""Paths into a batch, and how they are printed.

A path is the keys on the way to a part, such as `("targets", 0, "boxes")`. A message shows it, and offers it as a
pattern to paste. Keys are the user's, so they may be huge, unprintable, or data that should not reach a log.
"""

import enum
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from batchmove._core.errors import BatchMoveError, Refusal, printable
from batchmove._pickles import lasting

Path = tuple[Hashable, ...]

_LONGEST_KEY = 200

_FIELD_NAME = re.compile(r"(?!.*\d{4})(?!.*\.\w{1,4}$)[^\W\d][\w./:-]{0,63}")
"""One word, with no long number in it, that does not end as the name of a file or a host does."""
_LARGEST_POSITION = 1023

MAX_DEPTH = 256
"""Levels of nesting. Low enough for every traversal to fit in Python's default stack."""


@dataclass(frozen=True)
class Argument:
    """The step to a positional argument of a wrapped module. Patterns start after it."""

    position: int

    def __repr__(self) -> str:
        return f"<argument {self.position}>"


def escape(text: str) -> str:
    """Users' text, made safe for a terminal, and on one line."""
    return printable(text, allowed="")


def shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_KEY else f"{text[:60]}...({len(text):,} characters)"


def dotted(path: Iterable[Hashable]) -> str:
    """A path as text, such as `targets.0.boxes`: safe for a terminal, and shortened if it is very long."""
    steps = [escape(shorten(step if isinstance(step, str) else repr(step))) for step in map(_by_name, path)]
    return ".".join(steps if len(steps) <= 16 else [*steps[:8], "..", *steps[-4:]])


def some(names: Sequence[str], most: int = 8) -> str:
    """The names for a sentence, such as "a, b and 3 more"."""
    listed = ", ".join(names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


def _by_name(step: Hashable) -> Hashable:
    """A key that is a member of an enum goes by its name."""
    return step.name if isinstance(step, enum.Enum) else step


def is_field_name(step: Hashable) -> bool:
    """Whether a step looks like a name from the program, or a position, and not like data such as a person or an id."""
    if isinstance(step, str):
        return _FIELD_NAME.fullmatch(step) is not None
    if type(step) is tuple:  # such as a graph's edge type
        return all(type(part) is str and is_field_name(part) for part in step)
    if type(step) is int:
        return 0 <= step <= _LARGEST_POSITION
    return step is None or isinstance(step, bool | enum.Enum | Argument)


def without_data(path: Path) -> Path:
    """The path for a note that nobody asked for, which may end up in a log. A key that may be data becomes `*`."""
    return tuple(step if is_field_name(step) else "*" for step in path)


def _inside_argument(path: Path) -> Path:
    return path[1:] if path and isinstance(path[0], Argument) else path


def show(path: Path) -> str:
    """A path for use in a sentence."""
    inner = _inside_argument(path)
    if len(inner) == len(path):
        return f"'{dotted(path)}'" if path else "the batch"
    return f"'{dotted(inner)}' of {path[0]!r}" if inner else repr(path[0])


def as_pattern(path: Path) -> str:
    """Python source for the pattern that matches `path`. A key that cannot be written down becomes `*`."""
    steps = tuple(step if _is_literal(step) else "*" for step in map(_by_name, _inside_argument(path)))
    if all(type(step) is int or (isinstance(step, str) and _is_simple(step)) for step in steps):
        return '"' + ".".join(map(str, steps)) + '"'
    return escape(repr(steps))


def has_pattern(path: Path) -> bool:
    """Whether `as_pattern` matches this path and no other."""
    steps = list(map(_by_name, _inside_argument(path)))
    return all(_is_literal(step) and step not in ("*", "**") for step in steps) and (bool(steps) or not path)


def _is_literal(step: Hashable) -> bool:
    if type(step) is tuple:
        return all(map(_is_literal, step))
    is_plain = type(step) in (str, bytes, int, bool, type(None)) or (type(step) is float and math.isfinite(step))
    return is_plain and len(repr(step)) <= _LONGEST_KEY


def _is_simple(step: str) -> bool:
    return bool(step) and step.isprintable() and not set(step) & set('."\\')


def type_name(obj: object) -> str:
    return escape(type(obj).__name__)


@lasting("TooDeep")
class TooDeep(BatchMoveError):
    """A batch is nested more deeply than `MAX_DEPTH`, or than what is left of Python's stack allows."""


def check_depth(verb: str, path: Path) -> None:
    """Every traversal calls this before it opens the container at `path`, so that all stop at the same depth."""
    if len(path) >= MAX_DEPTH:
        raise _too_deep(verb, path)


def _too_deep(verb: str, path: Path) -> TooDeep:
    cure = "keep=[{}]" if verb in ("move", "pin", "cast") else "dims={{{}: None}}"
    return TooDeep(
        f"cannot {verb} this batch: {show(path)} is nested too deeply. The limit is {MAX_DEPTH} levels, or "
        f"what is left of Python's stack.\nFlatten it, or skip it with {cure.format(as_pattern(path[:1]))}."
    )


def reraise(error: Exception, verb: str, path: Path) -> NoReturn:
    """Raise an exception caught at `path`. A foreign one keeps its type and gains a note."""
    if isinstance(error, Refusal):
        raise BatchMoveError(f"cannot {verb} {show(path)}: {error}") from error.__cause__
    if isinstance(error, RecursionError) and len(path) > 16:  # higher up, the fault is in the user's own code
        raise _too_deep(verb, path) from None
    if not isinstance(error, TooDeep):
        error.add_note(f"batchmove: raised while trying to {verb} {show(without_data(path))}.")
    try:
        raise error
    finally:
        del error  # its traceback holds this frame, and that cycle would hold the batch
