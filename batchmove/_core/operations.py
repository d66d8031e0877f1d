"""How our operations appear to torch's own tools: under a label in the profiler, and not at all to Dynamo.

Our code is Python that goes by types and ids, which there is no gain in compiling. And without a label, a profile shows
only the many small copies, and not who asked for them.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from batchmove._torch_compat import hidden_from_dynamo, is_profiling

P = ParamSpec("P")
R = TypeVar("R")


def operation(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`torch.profiler` shows each call as "batchmove.NAME", and `torch.compile` runs it as plain Python."""
    label = f"batchmove.{name}"

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def labelled(*args: P.args, **kwargs: P.kwargs) -> R:
            if not is_profiling():
                return function(*args, **kwargs)
            with torch.profiler.record_function(label):
                return function(*args, **kwargs)

        return hidden_from_dynamo(labelled)

    return decorate
