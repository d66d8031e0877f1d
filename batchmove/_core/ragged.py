"""`Ragged`: the `dims` rule for a part whose rows are not one to a sample."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from batchmove._core.errors import UsageError
from batchmove._pickles import public

_Path = str | int | tuple[Hashable, ...]


@public
@dataclass(frozen=True, kw_only=True, repr=False)
class Ragged:
    """A value in `dims`, for a part that holds the rows of all the samples, one sample after another.

    Give exactly one argument, as a path from the batch. What it names needs no rule of its own.

    Args:
        index: For each row, the number of its sample, as with boxes and their image.
        lengths: For each sample, its number of rows. It may also be a function of the batch.
        offsets: For each sample, its first row. The total number of rows may follow, as in `cu_seqlens`.
    """

    index: _Path | None = None
    lengths: _Path | Callable[[Any], Any] | None = None
    offsets: _Path | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) != 1:
            raise UsageError('Ragged takes exactly one of index, lengths and offsets, as in Ragged(index="batch_idx").')
        name, value = argument_of(self)
        if not (type(value) in (str, int, tuple) or (name == "lengths" and callable(value))):
            raise UsageError(
                f'the {name} of a Ragged is a path in the batch, such as "targets.{name}", '
                f"not a {type(value).__name__}."
            )

    def __repr__(self) -> str:
        return "Ragged({}={!r})".format(*argument_of(self))


def argument_of(ragged: Ragged) -> tuple[str, Any]:
    """The name and the value of the one argument that was given."""
    return next((name, value) for name, value in vars(ragged).items() if value is not None)
