"""The warning for a pattern that matches nothing, which is usually a typo.

With `keep=["lenghts"]`, the lengths would be moved in silence. The warning names the nearest paths that the batch does
have.
"""

import difflib
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from batchmove._core.errors import warn
from batchmove._core.inspect import places_in
from batchmove._core.paths import Path, as_pattern, dotted, some, without_data
from batchmove._core.patterns import Pattern, compile_rule
from batchmove._core.routes import Kind, Routes

_MOST_WARNINGS = 8


def warn_unmatched(batch: Any, routes: Routes, patterns: Iterable[Pattern]) -> None:
    """Warn of each of the patterns that matches no part of the batch."""
    waiting = dict.fromkeys(pattern for pattern in patterns if not pattern.matches_everything)
    rule = compile_rule(waiting)
    for place in places_in(batch, routes, rule, enter=lambda place: place.rule is not None and not place.kept):
        if place.rule is not None:
            # Below a kept part we do not look, so give the benefit of the doubt.
            unseen = place.kept and place.route.kind is Kind.OPEN
            found = [pattern for pattern, _ in place.rule.cursors] if unseen else place.rule.matched
            for pattern in found:
                waiting.pop(pattern, None)
        if not waiting:
            return
    rule = compile_rule(pattern for pattern in patterns if pattern.option == "keep")
    places = places_in(batch, routes, rule, enter=lambda place: not place.kept and len(place.path) < 8)
    paths = [place.path for place in itertools.islice(places, 2000)]
    warn_of_each(list(waiting), paths, "this batch")


def warn_of_each(unmatched: Sequence[Pattern], paths: Collection[Path], where: str) -> None:
    """Finding the nearest paths takes time, so past the first few patterns there is one warning for all."""
    for pattern in unmatched[:_MOST_WARNINGS]:
        hint = _hint(pattern, paths)
        warn(f"the {pattern.option} pattern {as_pattern(pattern.steps)} matches nothing in {where}.{hint}")
    if others := [as_pattern(pattern.steps) for pattern in unmatched[_MOST_WARNINGS:]]:
        warn(f"these patterns match nothing in {where} either: {some(others)}.")


def _hint(pattern: Pattern, paths: Iterable[Path]) -> str:
    """A sentence with those of `paths` that are most like the pattern."""
    known = {dotted(path): path for path in paths if as_pattern(path) != '""'}
    wanted = dotted(pattern.steps)
    last = dotted(pattern.steps[-1:])
    near = [name for name, path in known.items() if path[-1] == pattern.steps]  # a tuple key, taken for steps
    near = near or [name for name in known if name.rpartition(".")[2] == last][:3]
    near = near or difflib.get_close_matches(wanted, known, n=3, cutoff=0.5) or list(known)[:5]
    # A key is quoted if it looks like a field's name, or like what the user wrote. Any other may be data.
    patterns = dict.fromkeys(as_pattern(_quotable(known[name], pattern)) for name in near)
    return f" The nearest paths are {', '.join(patterns)}." if near else ""


def _quotable(path: Path, pattern: Pattern) -> Path:
    written = [dotted(pattern.steps), *(dotted([step]) for step in pattern.steps)]
    steps = zip(path, without_data(path), strict=True)
    return tuple(step if difflib.get_close_matches(dotted([step]), written) else safe for step, safe in steps)
