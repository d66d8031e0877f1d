"""A wrapped module's arguments as one batch, and back.

`model(x, mask=m)` has two arguments, which must be cut at the same samples. As one dict, they are counted, split and
moved together.
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from batchmove._core.paths import Argument
from batchmove._core.patterns import parse_dims

Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_batch(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[Any, Any]:
    """All the arguments as one batch, so that they share one size and one packed copy."""
    return {**{Argument(position): arg for position, arg in enumerate(args)}, **(kwargs or {})}


def as_call(batch: Mapping[Any, Any]) -> Call:
    args = tuple(value for key, value in batch.items() if isinstance(key, Argument))
    return args, {key: value for key, value in batch.items() if not isinstance(key, Argument)}


def rules_name_positions(dims: Mapping[Any, Any] | None, args: Sequence[Any]) -> bool:
    """Whether rules such as `{"0": 1, "1": 0}` are for the arguments themselves, as in the call `model(*batch)`.

    Patterns start at each argument, so they are only if no argument is a sequence with such parts of its own.
    """
    positions = {*range(len(args)), *map(str, range(len(args)))}
    names_one = any(pattern.steps[:1] and pattern.steps[0] in positions for pattern in parse_dims(dims))
    sequences = (arg for arg in args if isinstance(arg, list | tuple))
    holds_parts = any(not isinstance(item, str | numbers.Number) for sequence in sequences for item in sequence)
    has_such_a_key = any(isinstance(arg, Mapping) and not positions.isdisjoint(arg) for arg in args)
    return len(args) > 1 and names_one and not holds_parts and not has_such_a_key


def by_position(batch: Mapping[Any, Any]) -> dict[Any, Any]:
    """The arguments under their numbers, which patterns can name."""
    return {key.position if isinstance(key, Argument) else key: value for key, value in batch.items()}
