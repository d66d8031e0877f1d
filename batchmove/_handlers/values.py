"""The types of Python and torch that are never opened."""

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

from batchmove._core.routes import SharedState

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
