"""A wrapped module's arguments as one batch, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchmove._core.paths import Argument

Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_batch(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[Any, Any]:
    """All the arguments as one batch, so that they share one size and one packed copy."""
    return {**{Argument(position): arg for position, arg in enumerate(args)}, **(kwargs or {})}


def as_call(batch: Mapping[Any, Any]) -> Call:
    args = tuple(value for key, value in batch.items() if isinstance(key, Argument))
    return args, {key: value for key, value in batch.items() if not isinstance(key, Argument)}
