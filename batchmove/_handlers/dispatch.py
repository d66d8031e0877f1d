"""Choose the handler for a type. The order is the one in docs/custom-types.md."""

import array
import enum
import functools
import logging
import numbers
import pathlib
import threading
import types
from collections import UserString
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.utils import data

from batchmove._core import object_state
from batchmove._core.handler import Handler
from batchmove._core.routes import ARRAY, SHARED, TENSOR, VALUE, Kind, Opener, Route, Routes, SharedState
from batchmove._handlers import containers, objects, tensors, user
from batchmove._integrations import huggingface, pyg, tensordict
from batchmove._integrations import pytree as pytrees
from batchmove._integrations.torchtext import batch as torchtext
from batchmove._registry import Registry, Snapshot

# By name, so that no optional library is imported.
_BUILT_IN: dict[str, Callable[[type], Opener]] = {
    "torch.nn.utils.rnn.PackedSequence": lambda cls: tensors.PackedSequence(),
    "torchtext.data.batch.Batch": lambda cls: torchtext.Batch(),
    "torchtext.legacy.data.batch.Batch": lambda cls: torchtext.Batch(),
    "torch_geometric.data.data.BaseData": lambda cls: pyg.Data(),
    "transformers.tokenization_utils_base.BatchEncoding": lambda cls: objects.Wrapper(cls, ("_n_sequences",)),
    "transformers.feature_extraction_utils.BatchFeature": lambda cls: objects.Wrapper(cls, ("skip_tensor_conversion",)),
    "transformers.utils.generic.ModelOutput": lambda cls: containers.DictLike(),
    "transformers.cache_utils.Cache": lambda cls: huggingface.Cache(),
    "transformers.cache_utils.CacheLayerMixin": lambda cls: huggingface.Cache(),
    "tensordict._td.TensorDict": lambda cls: tensordict.TensorDict(),
    "tensordict._lazy.LazyStackedTensorDict": lambda cls: tensordict.LazyStack(),
}
_SHARED = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(data.Dataset, data.DataLoader, data.Sampler),
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(functools.partial, Iterator, enum.Enum, logging.Logger, threading.Thread, SharedState),
)
_SHARED_NAMES = {
    "datasets.arrow_dataset.Dataset",
    "lightning.pytorch.trainer.trainer.Trainer",
    "pytorch_lightning.trainer.trainer.Trainer",
}
_EMPTY = Registry()
_SHARED_TORCHTEXT = {"RawField", "Vocab", "Vectors", "Iterator"}
_TEXT_AND_NUMBERS = (str, bytes, bytearray, numbers.Number, np.generic)
_VALUES = (range, memoryview, array.array, UserString, torch.Size, pathlib.PurePath, type(None))


def routes_of(registry: Registry) -> Routes:
    """The routes for moving. Those for every other operation are its `.opening`."""
    snapshot = registry._snapshot
    routes = snapshot.routes
    if routes is None:
        opening = Routes(functools.partial(_resolve, snapshot, moving=False))
        routes = snapshot.routes = Routes(functools.partial(_resolve, snapshot, moving=True), opening)
    return routes


def built_in_routes() -> Routes:
    """For seeing an object as Python stores it, whatever the user has registered."""
    return routes_of(_EMPTY).opening


def _resolve(snapshot: Snapshot, cls: type, moving: bool) -> Route:
    to_owner = object_state.definer(cls, "to") if user.has_own_to(cls) else None
    own_to = None
    moves_only = False
    for base in cls.__mro__:
        handler = snapshot.find(base)
        if handler is not None and not isinstance(handler, Handler):
            if moving and own_to is None:
                return Route(Kind.FUNCTION, "registered function", call=user.call_function(handler))
            moves_only, handler = True, None
        route = _opened(user.Registered(handler, cls)) if handler is not None else _built_in(cls, base)
        if route is not None:
            # A library's `.to` does not outrank our handler for that same library.
            if moving and own_to is not None and (handler is not None or _library(own_to) != _library(base)):
                return _own_to(cls)
            return route
        if base is to_owner:
            own_to = base

    if _is_shared(cls):
        return SHARED
    opener = pytrees.pytree_opener(cls) or _by_shape(cls)
    if opener is not None and object_state.definer(cls, "__del__"):
        return _opened(objects.Resource(opener))
    if moving and own_to is not None:
        return _own_to(cls)
    if opener is not None:
        return _opened(opener)
    if (moves_only or own_to is not None) and not issubclass(cls, _TEXT_AND_NUMBERS + _VALUES):
        return Route(Kind.OPAQUE, "opaque")
    return VALUE


def _built_in(cls: type, base: type) -> Route | None:
    if base is torch.Tensor:
        return TENSOR
    if base is np.ndarray:
        return ARRAY
    # A tensorclass has no common base, and is given a `.to` unless its author wrote one.
    if "_is_tensorclass" in vars(base) and _library(vars(base).get("to")) in ("tensordict", ""):
        return _opened(tensordict.TensorClass())
    make = _BUILT_IN.get(object_state.full_name(base))
    return None if make is None else _opened(make(cls))


def _by_shape(cls: type) -> Opener | None:
    if issubclass(cls, _VALUES):
        return None
    if issubclass(cls, _TEXT_AND_NUMBERS):
        return objects.Plain(cls) if cls.__dictoffset__ else None
    return containers.container_opener(cls) or objects.object_opener(cls)


def _is_shared(cls: type) -> bool:
    return (
        issubclass(cls, _SHARED)
        or any(object_state.full_name(base) in _SHARED_NAMES for base in cls.__mro__)
        or bool(object_state.torchtext_kind(cls) & _SHARED_TORCHTEXT)
    )


def _opened(opener: Opener) -> Route:
    return Route(Kind.OPEN, opener.name, opener, inline=opener.inline)


def _own_to(cls: type) -> Route:
    return Route(Kind.OWN_TO, "its own .to", call=user.call_own_to(cls))


def _library(thing: object) -> str:
    return getattr(thing, "__module__", "").partition(".")[0]
