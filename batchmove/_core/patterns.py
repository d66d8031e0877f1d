"""Path patterns, compiled into a state machine that a traversal steps once per key.

Matching `keep=["targets.*.name"]` against the whole path of every part would be slow. A `Rule` is instead what is left
of the patterns at one place, and `rule.step(key)` gives the next. Where no pattern can match any more it is `None`, and
costs nothing.
"""

import enum
import functools
import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import UsageError
from batchmove._core.paths import Argument, Path
from batchmove._core.ragged import Ragged, key_path
from batchmove._pickles import lasting

PatternLike = str | tuple[Hashable, ...]
UNSET: Any = object()


@lasting("Pattern")
class Pattern(NamedTuple):
    """One pattern of one option. `dims={"a.b": 1}` gives `Pattern("dims", ("a", "b"), 1)`."""

    option: str
    steps: Path
    value: Any = None

    @property
    def matches_everything(self) -> bool:
        return self.steps == ("**",)

    @property
    def has_wildcard(self) -> bool:
        return "*" in self.steps or "**" in self.steps

    @property
    def source(self) -> PatternLike:
        """What `parse` would make this from."""
        names = [step for step in self.steps if isinstance(step, str) and step and "." not in step]
        return ".".join(names) if len(names) == len(self.steps) else self.steps


_Match = tuple[Pattern, int]  # a pattern, and how many of its steps the path has used up


def parse(option: str, pattern: object, value: object = None) -> Pattern:
    """A pattern as the user wrote it, checked. `option` is the argument that it was given in."""
    if isinstance(pattern, str):
        steps: Path = tuple(pattern.split(".")) if pattern else ()
        if "" in steps:
            raise UsageError(
                f"the {option} pattern {pattern!r} has an empty step. "
                f"For a key that holds dots, give a tuple of steps: {(pattern,)!r}."
            )
    elif isinstance(pattern, tuple) and all(isinstance(step, Hashable) for step in pattern):
        steps = pattern
    elif type(pattern) is int:
        steps = (pattern,)
    else:
        raise UsageError(
            f'a {option} pattern is a string such as "targets.*.boxes" or a tuple of steps, not {pattern!r}.'
        )
    return Pattern(option, steps, value)


def parse_keep(keep: object) -> tuple[Pattern, ...]:
    if keep is None:
        return ()
    if isinstance(keep, str):
        keep = [keep]
    if not isinstance(keep, Iterable) or isinstance(keep, Mapping):
        raise UsageError(f'keep must be a list of patterns, such as keep=["lengths"], not {keep!r}.')
    return tuple(parse("keep", pattern) for pattern in keep)


def parse_dtype(dtype: object) -> tuple[Pattern, ...]:
    """A bare dtype is the rule for every part."""
    if dtype is None:
        return ()
    rules = dtype if isinstance(dtype, Mapping) else {"**": dtype}
    for value in rules.values():
        if value is not None and not (isinstance(value, torch.dtype) and value.is_floating_point):
            raise UsageError(
                f"dtype must be a floating-point torch.dtype, such as torch.bfloat16, or a dict from "
                f"patterns to one or None, not {value!r}."
            )
    return tuple(parse("dtype", pattern, value) for pattern, value in rules.items())


def parse_dims(dims: object) -> tuple[Pattern, ...]:
    """The user's patterns, followed by one for the part that each `Ragged` names."""
    if dims is None:
        return ()
    if not isinstance(dims, Mapping) or any(type(v) not in (int, type(None), Ragged) for v in dims.values()):
        raise UsageError(f'dims must map patterns to an axis, None or a Ragged, such as {{"text": 1}}, not {dims!r}.')
    raggeds = dict.fromkeys(value for value in dims.values() if isinstance(value, Ragged))
    keys = [parse("Ragged", path, ragged) for ragged in raggeds if (path := key_path(ragged)) is not None]
    for key in keys:
        if key.has_wildcard:
            raise UsageError(f"{key.value!r} must name one part, so its path cannot hold a wildcard.")
    return (*(parse("dims", pattern, axis) for pattern, axis in dims.items()), *keys)


def parse_pad(pad: object) -> tuple[Pattern, ...]:
    """A bare number is the rule for every part."""
    if pad is None:
        return ()
    rules = pad if isinstance(pad, Mapping) else {"**": pad}
    if not all(value is None or isinstance(value, numbers.Number) for value in rules.values()):
        raise UsageError(f'pad must be a number, or map patterns to one, such as {{"labels": -100}}, not {pad!r}.')
    return tuple(parse("pad", pattern, value) for pattern, value in rules.items())


class Rule:
    """What the patterns say about one place in a batch. `None` stands for "nothing, here or below"."""

    __slots__ = ("_for_any_key", "_for_key", "_next", "axis", "cursors", "dtype", "is_named", "keep", "matched")

    def __init__(self, cursors: tuple[_Match, ...]) -> None:
        self.cursors = cursors
        self.matched = tuple(pattern for pattern, used in cursors if used == len(pattern.steps))
        first = {pattern.option: pattern for pattern in reversed(self.matched)}
        self.keep = "keep" in first
        self.dtype: torch.dtype | None = first["dtype"].value if "dtype" in first else None
        self.axis: int | Ragged | None = first["dims"].value if "dims" in first else UNSET
        # {"images": 0} names the list at `images`, and so makes it per sample. {"**": 0} names nothing.
        self.is_named = "dims" in first and first["dims"].steps[-1:] != ("**",)
        # Positions in `cursors`, so that a step looks only at the patterns that it can advance.
        self._for_any_key: list[int] = []
        self._for_key: dict[Hashable, list[int]] = {}
        for position, (pattern, used) in enumerate(cursors):
            if pattern.steps[used : used + 1] in ((), ("*",), ("**",)):
                self._for_any_key.append(position)
            else:
                for key in _spellings(pattern.steps[used]):
                    self._for_key.setdefault(key, []).append(position)
        self._next: dict[Hashable, Rule | None] = {}

    @property
    def points_inside(self) -> bool:
        """Whether a pattern names something below this place, as "graph.x" does at `graph`."""
        steps = (pattern.steps[: used + 1] for pattern, used in self.cursors if used < len(pattern.steps))
        return any("**" not in start for start in steps)

    @property
    def may_point_inside(self) -> bool:
        """As `points_inside`, but "**.x" counts too."""
        return any(set(pattern.steps[used:]) - {"**"} for pattern, used in self.cursors)

    def cast_of(self, tensor: torch.Tensor) -> torch.dtype | None:
        """The dtype that a tensor here is cast to, or `None` if it stays as it is. Only floating tensors are cast."""
        dtype = self.dtype
        if dtype is None or tensor.dtype is dtype:
            return None
        return dtype if tensor.is_floating_point() else None

    def step(self, key: Hashable) -> "Rule | None":
        if key not in self._for_key:
            if type(key) is Argument:
                return self
            if isinstance(key, enum.Enum):
                return self.step(key.name)
            key = UNSET  # all unnamed keys lead to one state, so the cache stays small
        try:
            return self._next[key]
        except KeyError:
            rule = self._next[key] = _state(tuple(self._advance(key)))
            return rule

    def _advance(self, key: Hashable) -> Iterable[_Match]:
        for position in sorted(self._for_any_key + self._for_key.get(key, [])):
            pattern, used = self.cursors[position]
            if used == len(pattern.steps):
                if pattern.option in ("dtype", "pad"):  # it holds for everything below its match
                    yield pattern, used
            else:
                yield pattern, used if pattern.steps[used] == "**" else used + 1


def step_along(rule: Rule | None, path: Path) -> Rule | None:
    """The rule at `path`, or the `keep` rule that holds above it."""
    for key in path:
        rule = rule if rule is None or rule.keep else rule.step(key)
    return rule


def _spellings(step: Hashable) -> tuple[Hashable, ...]:
    if isinstance(step, str) and step.removeprefix("-").isdecimal():
        return step, int(step)
    return (step,)


@functools.lru_cache(maxsize=4096)
def _state(cursors: tuple[_Match, ...]) -> Rule | None:
    closed: dict[_Match, None] = {}
    for pattern, used in cursors:
        closed[pattern, used] = None
        while pattern.steps[used : used + 1] == ("**",):  # `**` also matches no step at all
            used += 1
            closed[pattern, used] = None
    if tuple(closed) != cursors:
        return _state(tuple(closed))
    return Rule(cursors) if cursors else None


def compile_rule(patterns: Iterable[Pattern]) -> Rule | None:
    """The state at the root. Earlier patterns outrank later ones."""
    return _state(tuple((pattern, 0) for pattern in patterns))


def merge(outer: Rule | None, inner: Rule | None) -> Rule | None:
    """Add a handler's own rules to the caller's, which outrank them."""
    if outer is None or inner is None:
        return outer or inner
    return _state(outer.cursors + inner.cursors)
