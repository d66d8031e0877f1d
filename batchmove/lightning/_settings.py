"""Turn `batch_mover`, which may be plain data from a YAML file, into a `Mover`, and keep that for the next step.

`{"dtype": {"x": "bfloat16"}}` means `Mover(dtype={"x": torch.bfloat16})`. The attribute stays as the user set it, so
that it can be a hyperparameter, and it may be changed at any time. So the compiled form is kept here, apart from it.
"""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from batchmove._core.errors import UsageError, quoted
from batchmove._core.ragged import Ragged
from batchmove._mover import PLAIN, Mover, Options, with_options


class Rules:
    """One owner's `batch_mover`, compiled."""

    def __init__(self, given: Any) -> None:
        self._given = _plain(given)
        self.mover = _compiled(self._given)
        self.splitting = with_options(self.mover)  # a copy, so that each owner has a memory of its own

    def are_for(self, given: Any) -> bool:
        return given is self._given or bool(given == self._given) or _plain(given) == self._given


_RULES: dict[int, Rules] = {}  # by the id of the owner, so that they are never pickled or copied with it


def rules_of(owner: Any) -> Rules:
    """They last as long as the owner, or until its `batch_mover` changes."""
    given, rules = owner.batch_mover, _RULES.get(id(owner))
    if rules is not None and rules.are_for(given):
        return rules
    _RULES[id(owner)] = new = Rules(given)
    if rules is None:
        weakref.finalize(owner, _RULES.pop, id(owner), None)
    return new


def _plain(value: Any) -> Any:
    """A copy made of dicts and lists, also of a configuration library's own containers."""
    if isinstance(value, Mapping):
        return {key: _plain(member) for key, member in value.items()}
    is_list = isinstance(value, Sequence) and not isinstance(value, str | tuple)
    return list(map(_plain, value)) if is_list else value


def _compiled(given: Any) -> Mover:
    if given is None or isinstance(given, Mover):
        return given or PLAIN
    if not isinstance(given, dict):
        raise UsageError(
            f'batch_mover must be a batchmove.Mover or a dict of its options, such as {{"keep": ["lengths"]}}, '
            f"not {quoted(given)}."
        )
    if unknown := [name for name in given if name not in Options.__annotations__]:
        raise UsageError(
            f"batch_mover has no option {unknown[0]!r}. The options are {', '.join(Options.__annotations__)}."
        )
    return Mover(**{name: _from_data(name, value) for name, value in given.items()})


def _from_data(option: str, value: Any) -> Any:
    """YAML has no dtypes, tuples or `Ragged`. So it gives a dtype's name, a list of steps and a dict of arguments."""
    if option == "keep" and isinstance(value, list):
        return list(map(_path, value))
    if option == "dtype":
        return {key: _dtype(name) for key, name in value.items()} if isinstance(value, dict) else _dtype(value)
    if option == "dims" and isinstance(value, dict):
        return {key: _ragged(key, rule) if isinstance(rule, dict) else rule for key, rule in value.items()}
    return value


def _path(path: Any) -> Any:
    return tuple(path) if isinstance(path, list) else path


def _dtype(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise UsageError(f'the dtype {name!r} in batch_mover is not one of torch\'s, such as "bfloat16" or "float32".')
    return dtype


def _ragged(pattern: Any, arguments: dict[Any, Any]) -> Ragged:
    names = {field.name for field in dataclasses.fields(Ragged)}
    if not arguments.keys() <= names or len(arguments.keys() - {"column"}) != 1:
        raise UsageError(
            f"the dims rule for {pattern!r} in batch_mover must have one of the keys index, lengths, offsets, ends, "
            f'each and blocks, as in {{"index": "batch_idx"}}, not {arguments!r:.80}. Only index may have a column too.'
        )
    return Ragged(**{name: _path(value) for name, value in arguments.items()})
