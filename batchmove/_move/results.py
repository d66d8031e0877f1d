"""Remember what registered functions have returned, so that a trainer does not move a batch a second time.

A function such as `lambda pixels, device: Pixels(pixels.x.to(device) / 255)` must run once. But a trainer moves every
batch that it is given, also one that the user's `Prefetcher` has moved already.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from batchmove._core.inspect import tensors_in
from batchmove._core.routes import Routes

_RESULTS: weakref.WeakValueDictionary[tuple[int, torch.device], Any] = weakref.WeakValueDictionary()
_ARE_FINAL = contextvars.ContextVar("results_are_final", default=False)


@contextlib.contextmanager
def results_are_final() -> Iterator[None]:
    """In the block, a move does not call a function on what a function has returned for the same device."""
    token = _ARE_FINAL.set(True)
    try:
        yield
    finally:
        _ARE_FINAL.reset(token)


def remember(result: Any, device: torch.device, routes: Routes) -> None:
    would_be_called_again = routes[type(result)].call is not None
    if would_be_called_again and (token := _token_of(result, routes)) is not None:
        _RESULTS[id(result), device] = token


def is_final(obj: Any, device: torch.device, routes: Routes) -> bool:
    if not _ARE_FINAL.get() or (token := _RESULTS.get((id(obj), device))) is None:
        return False
    return token is _token_of(obj, routes)


def _token_of(obj: Any, routes: Routes) -> Any:
    """What to hold weakly: the object itself, or its first tensor if, like a tuple, it does not allow that."""
    if type(obj).__weakrefoffset__:
        return obj
    return next((place.obj for place in tensors_in(obj, routes)), None)
