"""Which of Python's and torch's types are never opened, and how any other object looks as Python stores it.

A check or a message must sometimes look inside an object without running a user's handler on it, as when `keep` has
said to leave it alone. `STORAGE_ROUTES` show its items and its attributes, whatever is registered for it.
"""

import array
import enum
import functools
import logging
import numbers
import pathlib
import threading
import types
from collections import UserString
from collections.abc import Iterator

import numpy as np
import torch
from torch.utils import data

from batchmove._core import object_state
from batchmove._core.routes import ARRAY, SHARED, TENSOR, VALUE, Route, Routes, SharedState, opened_by
from batchmove._handlers import containers, records

SHARED_TYPES = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(data.Dataset, data.DataLoader, data.Sampler),
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(functools.partial, Iterator, enum.Enum, logging.Logger, threading.Thread, SharedState),
)
"""A batch may point at these, but they are no part of it."""

VALUE_TYPES = (range, memoryview, array.array, UserString, torch.Size, pathlib.PurePath, type(None))
"""These hold no tensor."""

TEXT_AND_NUMBERS = (str, bytes, bytearray, numbers.Number, np.generic)
"""Nor do these, except in the attributes of a subclass."""


def _route(cls: type) -> Route:
    if issubclass(cls, torch.Tensor | np.ndarray):
        return TENSOR if issubclass(cls, torch.Tensor) else ARRAY
    if issubclass(cls, SHARED_TYPES) or object_state.definer(cls, "__del__"):
        return SHARED
    if issubclass(cls, VALUE_TYPES):
        return VALUE
    if handler := containers.container_handler(cls):
        return opened_by(handler)
    return opened_by(records.RecordHandler("object", cls)) if object_state.has_attributes(cls) else VALUE


STORAGE_ROUTES = Routes(_route)
