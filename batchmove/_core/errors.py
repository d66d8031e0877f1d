"""What the library raises and warns.

An error should name the part at fault, but the code that finds the fault, such as a handler, does not know where in the
batch it is. So that code raises a `Refusal` with the reason, and the traversal adds the path.

Messages quote keys, arguments, files and other libraries' errors. Any of those may hold a terminal's escape codes, so
every error and warning goes through `printable`.
"""

import numbers
import operator
import os
import reprlib
import sys
import warnings
from types import FrameType
from typing import Any

from batchmove._pickles import lasting, public

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@public
class BatchMoveError(RuntimeError):
    """The base of every error that batchmove raises."""

    def __str__(self) -> str:
        return printable(super().__str__())


@public
class BatchMoveWarning(UserWarning):
    """The base of every warning that batchmove gives."""


@lasting("UsageError")
class UsageError(BatchMoveError, TypeError, ValueError):
    """A bad argument. Also the built-in errors that Python callers expect for one."""


@lasting("ShardError")
class ShardError(BatchMoveError, ValueError):
    """Shards that do not match. Also the `ValueError` that torch's `gather` raises for them."""


@lasting("Refusal")
class Refusal(BatchMoveError):
    """A reason from code that does not know the path. The traversal that called it adds the path."""


class CannotRebuild(Refusal):
    """An object that holds tensors cannot be rebuilt. Moving warns and goes on with `result`."""

    def __init__(self, reason: str, result: Any = None) -> None:
        super().__init__(reason)
        self.result = result


def printable(text: str, allowed: str = "\n\t") -> str:
    """The text with each character that a terminal would act on written out, except those in `allowed`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in allowed else ascii(c)[1:-1] for c in text)


def warn(message: str) -> None:
    """Warn at the caller's line, however deep in the package we are."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), BatchMoveWarning, stacklevel=level)


class Seen:
    """How often each thing has come up, so that a loop warns of it once and not on every step.

    Python's own filter does not serve: it goes by the text, which may hold a size or an index, and pytest and notebooks
    reset it. Whatever should warn once, such as a `Mover` or a loader, holds one of these.
    """

    MOST = 1024
    """Past this many, all are forgotten. A batch whose keys change at each step would otherwise fill the memory."""

    def __init__(self) -> None:
        self._times: dict[object, int] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._times

    def count(self, key: object) -> int:
        """Note that `key` has come up, and return how often it has."""
        if key not in self._times and len(self._times) >= self.MOST:
            self._times.clear()
        times = self._times[key] = self._times.get(key, 0) + 1
        return times

    def warn_once(self, message: str, key: object = None) -> None:
        """Warn, unless `key` has come up before. By default the message is its own key."""
        if self.count(message if key is None else key) == 1:
            warn(message)


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 80, 80

    def repr_int(self, number: int, level: int) -> str:
        """Python refuses to print one of over 4,300 digits."""
        return repr(number) if number.bit_length() <= 128 else f"<an integer of {number.bit_length():,} bits>"


brief = _Brief().repr
"""`repr`, cut short. It takes little time whatever the object's size, and does not raise."""


def quoted(argument: object) -> str:
    """A bad argument, for its error. Only its type if it may be a batch or a sample that was put in the wrong place."""
    is_word = isinstance(argument, str) and len(argument) <= 32 and len(argument.split()) <= 1
    if is_word or argument is None or isinstance(argument, numbers.Number):
        return brief(argument)
    return f"a {type(argument).__name__}"


def require_int(name: str, value: object, least: int, most: int | None = None) -> int:
    """The argument `name` as an `int`. NumPy's and torch's integers count, and `True` does not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)  # type: ignore[arg-type]
    except (TypeError, RuntimeError):  # the second is from a tensor that has no values
        number = None
    if number is None or number < least:
        raise UsageError(f"{name} must be an integer of at least {least}, not {quoted(value)}.")
    if most is not None and number > most:
        raise UsageError(f"{name} is {brief(number)}, and the limit is {most:,}.")
    return int(number)


def require_flag(name: str, value: object) -> bool:
    """The argument `name` as a `bool`. Anything will do that is true or false, which a tensor of several is not."""
    try:
        return bool(value)
    except (ValueError, RuntimeError):
        raise UsageError(f"{name} must be True or False, not {quoted(value)}.") from None


def is_hashable(value: object) -> bool:
    """`isinstance(value, Hashable)` is true even of a tuple that holds a list."""
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_scalar_array(value: object) -> bool:
    """A tensor or an array with no axis has `__iter__` and `__len__`, but raises when either is called."""
    return hasattr(type(value), "__array__") and getattr(value, "ndim", None) == 0


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Refuse the argument `name` unless it is one of `choices`, and of that one's type."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {quoted(value)}.")
