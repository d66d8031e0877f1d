"""`Splitter`: the base of handlers that add a way of cutting to a type that is opened in the usual way.

A batch of graphs moves like any object, but its samples are not the rows of its tensors. Its integration need only say
how to count, cut and join it.
"""

from typing import Any

from batchmove._core.errors import Refusal
from batchmove._core.handler import Along, Children, ExtendedHandler, Samples
from batchmove._core.paths import type_name


class Splitter(ExtendedHandler):
    """`inner` opens and rebuilds the object. A subclass defines `size`, `take` and `concat`."""

    def __init__(self, inner: ExtendedHandler) -> None:
        self.inner, self.name, self.traits = inner, inner.name, inner.traits

    def flatten(self, obj: Any) -> Children:
        return self.inner.flatten(obj)

    def rebuild(self, obj: Any, children: Children) -> Any:
        return self.inner.rebuild(obj, children)

    def samples(self, obj: Any, along: Along) -> Samples:
        return Samples.OWN


class Closed(ExtendedHandler):
    """The `inner` handler of a type that is written in C, and so has nothing to open."""

    def flatten(self, obj: Any) -> Children:
        return {}

    def rebuild(self, obj: Any, children: Children) -> Any:
        return obj


def refuse_rules_inside(obj: Any, along: Along) -> None:
    if along.rule is not None and along.rule.points_inside:
        raise Refusal(
            f"a dims pattern points inside it, but a {type_name(obj)} is cut as a whole. "
            "Remove the pattern, or take that entry out of it."
        )
