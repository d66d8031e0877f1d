"""Path patterns, compiled into a state machine that a traversal steps once per key.

Matching `keep=["targets.*.name"]` against the whole path of every part would be slow. A `Rule` is instead what is left
of the patterns at one place, and `rule.step(key)` gives the next. Where no pattern can match any more it is `None`, and
costs nothing.

The patterns are first laid out as a tree of their steps, in which those that begin alike share a `_Branch`. A rule is
the few branches that the path has reached, so its size does not grow with the number of patterns.
"""

import collections
import enum
import functools
import numbers
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from batchmove._core.errors import UsageError, brief, is_hashable, is_scalar_array
from batchmove._core.paths import Argument, Path
from batchmove._core.ragged import Ragged, key_path
from batchmove._pickles import lasting

PatternLike = str | tuple[Hashable, ...]
UNSET: Any = object()

LONGEST_STEP = 4096
"""Characters in one step of a pattern. No file's path is longer."""
_HOLD_BELOW = ("dtype", "pad")
"""The options whose patterns also cover everything below their match."""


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


def parse(option: str, pattern: object, value: object = None) -> Pattern:
    """A pattern as the user wrote it, checked. `option` is the argument that it was given in."""
    if isinstance(pattern, str):
        steps: Path = tuple(pattern.split(".")) if pattern else ()
        if "" in steps:
            raise UsageError(
                f"the {option} pattern {brief(pattern)} has an empty step. "
                f"For a key that holds dots, give a tuple of steps: {brief((pattern,))}."
            )
    elif isinstance(pattern, tuple) and is_hashable(pattern):
        steps = pattern
    elif type(pattern) is int:
        steps = (pattern,)
    else:
        raise UsageError(
            f'a {option} pattern is a string such as "targets.*.boxes" or a tuple of steps, not {brief(pattern)}.'
        )
    if (longest := max((len(step) for step in steps if isinstance(step, str)), default=0)) > LONGEST_STEP:
        raise UsageError(
            f"a step of a {option} pattern has {longest:,} characters, and the limit is {LONGEST_STEP:,}. "
            'To match so long a key, use "*".'
        )
    return Pattern(option, steps, value)


def parse_keep(keep: object) -> tuple[Pattern, ...]:
    if keep is None:
        return ()
    if isinstance(keep, str):
        keep = [keep]
    if not isinstance(keep, Iterable) or isinstance(keep, Mapping) or is_scalar_array(keep):
        raise UsageError(f'keep must be a list of patterns, such as keep=["lengths"], not {brief(keep)}.')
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
                f"patterns to one or None, not {brief(value)}."
            )
    return tuple(parse("dtype", pattern, value) for pattern, value in rules.items())


def parse_dims(dims: object) -> tuple[Pattern, ...]:
    """The user's patterns, followed by one for the part that each `Ragged` names."""
    if dims is None:
        return ()
    if not isinstance(dims, Mapping) or any(type(v) not in (int, type(None), Ragged) for v in dims.values()):
        raise UsageError(
            f'dims must map patterns to an axis, None or a Ragged, such as {{"text": 1}}, not {brief(dims)}.'
        )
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
        raise UsageError(f'pad must be a number, or map patterns to one, such as {{"labels": -100}}, not {brief(pad)}.')
    return tuple(parse("pad", pattern, value) for pattern, value in rules.items())


class _Branch:
    """The place in the tree of patterns that some first steps lead to."""

    def __init__(self, repeats: bool = False) -> None:
        self.repeats = repeats
        """Whether the last of those steps is "**", so that any key leads here again."""
        self.by_step: dict[Hashable, _Branch] = {}
        self.by_key: dict[Hashable, list[_Branch]] = {}
        """Where each key that a pattern names leads. The key 0 takes the steps 0 and "0"."""
        self.cursors: list[tuple[Pattern, int]] = []
        self.ends: list[tuple[int, Pattern]] = []
        """The patterns that have no further step, each with its place in the order in which they were given."""

    def grow(self, step: Hashable) -> "_Branch":
        if step not in self.by_step:
            branch = self.by_step[step] = _Branch(repeats=step == "**")
            for key in () if step in ("*", "**") else _spellings(step):
                self.by_key.setdefault(key, []).append(branch)
        return self.by_step[step]

    def after(self, key: Hashable) -> Iterator["_Branch"]:
        yield from self.by_key.get(key, ())
        if "*" in self.by_step:
            yield self.by_step["*"]
        if self.repeats:
            yield self

    def with_empty_matches(self) -> Iterator["_Branch"]:
        """This branch, and those that "**" leads to by matching no step. One that leads only there is left out."""
        branch: _Branch | None = self
        while branch is not None:
            if branch.ends or branch.by_key or "*" in branch.by_step:
                yield branch
            branch = branch.by_step.get("**")


_Ranked = tuple[frozenset[_Branch], ...]
"""A set of branches for the caller's patterns, and then one for each handler's. The earlier outrank the later."""


class Rule:
    """What the patterns say about one place in a batch. `None` stands for "nothing, here or below"."""

    __slots__ = ("_named_keys", "_next", "_ranked", "axis", "dtype", "is_named", "keep", "matched")

    def __init__(self, ranked: _Ranked) -> None:
        self._ranked = ranked
        ends = (sorted(end for branch in branches for end in branch.ends) for branches in ranked)
        self.matched = tuple(dict.fromkeys(pattern for in_order in ends for _, pattern in in_order))
        first = {pattern.option: pattern for pattern in reversed(self.matched)}
        self.keep = "keep" in first
        self.dtype: torch.dtype | None = first["dtype"].value if "dtype" in first else None
        self.axis: int | Ragged | None = first["dims"].value if "dims" in first else UNSET
        # {"images": 0} names the list at `images`, and so makes it per sample. {"**": 0} names nothing.
        self.is_named = "dims" in first and first["dims"].steps[-1:] != ("**",)
        # One set is quicker to ask than several tables, but a copy of large ones in every rule would add up.
        tables = [branch.by_key for branches in ranked for branch in branches]
        are_small = sum(map(len, tables)) <= 32
        self._named_keys: Container[Hashable] = set().union(*tables) if are_small else _either(tables)
        self._next: dict[Hashable, Rule | None] = {}

    @property
    def cursors(self) -> Iterator[tuple[Pattern, int]]:
        """Each pattern that matches here or may yet match below, with how many of its steps the path has used up."""
        return (cursor for branches in self._ranked for branch in branches for cursor in branch.cursors)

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
        if key not in self._named_keys:
            if type(key) is Argument:
                return self
            if isinstance(key, enum.Enum):
                return self.step(key.name)
            key = UNSET  # all unnamed keys lead to one state, so the cache stays small
        try:
            return self._next[key]
        except KeyError:
            ranked = ([new for branch in branches for new in branch.after(key)] for branches in self._ranked)
            rule = self._next[key] = _rule_at(ranked)
            return rule


def _either(tables: list[dict[Hashable, list[_Branch]]]) -> Container[Hashable]:
    filled = [table for table in tables if table]
    return filled[0] if len(filled) == 1 else collections.ChainMap(*filled)


def step_along(rule: Rule | None, path: Path) -> Rule | None:
    """The rule at `path`, or the `keep` rule that holds above it."""
    for key in path:
        rule = rule if rule is None or rule.keep else rule.step(key)
    return rule


def _spellings(step: Hashable) -> tuple[Hashable, ...]:
    if isinstance(step, str) and step.removeprefix("-").isdecimal():
        return step, int(step)
    return (step,)


def _rule_at(ranked: Iterable[Iterable[_Branch]]) -> Rule | None:
    sets: list[frozenset[_Branch]] = []
    for branches in ranked:
        reached = frozenset(same for branch in branches for same in branch.with_empty_matches())
        if new := reached.difference(*sets):
            sets.append(new)
    return _one_rule(tuple(sets)) if sets else None


_one_rule = functools.lru_cache(maxsize=4096)(Rule)
"""Equal rules are one object, since traversals tell them apart by identity."""


def compile_rule(patterns: Iterable[Pattern]) -> Rule | None:
    """The rule at the root. Earlier patterns outrank later ones."""
    return _compiled(tuple(patterns))


@functools.lru_cache(maxsize=1024)
def _compiled(patterns: tuple[Pattern, ...]) -> Rule | None:
    root = _Branch()
    for rank, pattern in enumerate(patterns):
        branch = root
        for used, step in enumerate(pattern.steps):
            branch.cursors.append((pattern, used))
            branch = branch.grow(step)
        if pattern.option in _HOLD_BELOW:
            branch = branch.grow("**")
        branch.cursors.append((pattern, len(pattern.steps)))
        branch.ends.append((rank, pattern))
    return _rule_at([[root]])


def merge(outer: Rule | None, inner: Rule | None) -> Rule | None:
    """Add a handler's own rules to the caller's, which outrank them."""
    if outer is None or inner is None:
        return outer or inner
    return _merged(outer, inner)


@functools.lru_cache(maxsize=4096)
def _merged(outer: Rule, inner: Rule) -> Rule | None:
    return _rule_at(outer._ranked + inner._ranked)
