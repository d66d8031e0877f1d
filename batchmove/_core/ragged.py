"""`Ragged`: the `dims` rule for a part whose rows are not one to a sample.

A batch of two images may hold five boxes in one tensor. Nothing in that tensor says which image a box is in, so a rule
must: `dims={"boxes": Ragged(index="batch_idx")}`. This module holds the rule. `_split/ragged.py` applies it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from typing import Any

from batchmove._core.errors import UsageError, is_hashable, require_int
from batchmove._pickles import lasting, public

_WrittenPath = str | int | tuple[Hashable, ...]
_FORMS = ("index", "lengths", "offsets", "ends", "each", "blocks")


@public
@dataclass(frozen=True, kw_only=True, repr=False)
class Ragged:
    """A value in `dims`, for a part that holds any number of rows for each sample.

    Give exactly one argument, or `index` with `column`. A path starts at the batch, and the part that it names needs
    no rule of its own. An index, offsets and ends are renumbered in each shard.

    Args:
        index: The path of a vector with, for each row, the position of its sample in the batch.
        lengths: The path of a vector with each sample's number of rows, or a function of the batch that gives one.
        offsets: The path of a vector with each sample's first row. The total may follow, as in `cu_seqlens`.
        ends: The path of a vector with, for each sample, the row after its last.
        each: Every sample has this many rows, side by side, as with a query's passages.
        blocks: There are this many blocks, each with one row for every sample, as in `cat([view1, view2])`.
        column: `index` names a matrix, and the positions are in this column of it, as in YOLO's targets.

    Raises:
        BatchMoveError: If the arguments are not one of those forms.
    """

    # An older pickle lacks the later fields, and then reads these defaults from the class.
    index: _WrittenPath | None = None
    lengths: _WrittenPath | Callable[[Any], Any] | None = None
    offsets: _WrittenPath | None = None
    ends: _WrittenPath | None = None
    each: int | None = None
    blocks: int | None = None
    column: int | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, form) is not None for form in _FORMS) != 1:
            raise UsageError(f'Ragged takes exactly one of {", ".join(_FORMS)}, as in Ragged(index="batch_idx").')
        name, value = argument_of(self)
        is_a_path = type(value) in (str, int, tuple) and is_hashable(value)
        is_a_function = name == "lengths" and callable(value)
        if name in ("each", "blocks"):
            object.__setattr__(self, name, require_int(f"the {name} of a Ragged", value, 1))
        elif not is_a_path and not is_a_function:
            raise UsageError(
                f'the {name} of a Ragged is a path in the batch, such as "targets.{name}", '
                f"not a {type(value).__name__}."
            )
        if self.column is not None and (name != "index" or type(self.column) is not int):
            raise UsageError(
                'the column of a Ragged is an integer, and goes with index, as in Ragged(index="targets", column=0).'
            )

    def __repr__(self) -> str:
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        return f"Ragged({', '.join(f'{name}={value!r}' for name, value in arguments.items() if value is not None)})"


def argument_of(ragged: Ragged) -> tuple[str, Any]:
    """The name and the value of the argument that gives the rule its form."""
    return next((form, getattr(ragged, form)) for form in _FORMS if getattr(ragged, form) is not None)


def key_path(ragged: Ragged) -> _WrittenPath | None:
    """The path of the part that tells the samples' rows apart. A function, `each` and `blocks` have none."""
    name, value = argument_of(ragged)
    return None if name in ("each", "blocks") or callable(value) else value


@lasting("LengthsFunction")
@dataclass(frozen=True, repr=False)
class LengthsFunction:
    """A function for `lengths` that `infer_dims` wrote. Kept as source, it pickles, and runs what it prints."""

    source: str

    def __call__(self, batch: Any) -> Any:
        return eval(self.source, {"batch": batch})

    def __repr__(self) -> str:
        return f"lambda batch: {self.source}"
