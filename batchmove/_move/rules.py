"""Hold the `keep` and `dtype` rules against a batch."""

from collections.abc import Iterable
from typing import Any

import torch

from batchmove._core.errors import warn
from batchmove._core.inspect import Place, places_in
from batchmove._core.paths import Path, as_pattern, show
from batchmove._core.patterns import Pattern, Rule, compile_rule
from batchmove._core.routes import Routes


def step_along(rule: Rule | None, path: Path) -> Rule | None:
    """The rule at `path`, or the `keep` rule that holds above it."""
    for key in path:
        rule = rule if rule is None or rule.keep else rule.step(key)
    return rule


def warn_uncastable(batch: Any, routes: Routes, patterns: Iterable[Pattern]) -> None:
    """Warn of each `dtype` rule that names a part in which there are tensors, but no floating one to cast."""
    keeps = [pattern for pattern in patterns if pattern.option == "keep"]
    for pattern in patterns:
        if pattern.option != "dtype" or pattern.value is None or not pattern.steps or {"*", "**"} & {*pattern.steps}:
            continue
        places = list(places_in(batch, routes, compile_rule([*keeps, pattern]), enter=_is_covered))
        if any(routes[type(place.obj)].call for place in places if _is_covered(place)):
            continue  # a function or a `.to` runs first, and may make floats
        tensors = [p for p in places if isinstance(p.obj, torch.Tensor) and _is_covered(p) and p.rule and p.rule.dtype]
        if tensors and not any(place.obj.is_floating_point() for place in tensors):
            warn(
                f"the dtype rule for {as_pattern(pattern.steps)} casts nothing: {show(tensors[0].path)} is "
                f"{tensors[0].obj.dtype}, and only floating tensors are cast.\nConvert it yourself with "
                f".to({pattern.value}), in the collate function or after the move, or drop the rule."
            )


def _is_covered(place: Place) -> bool:
    return place.rule is not None and not place.kept
