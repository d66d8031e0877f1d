"""See any object as Python stores it: its items and its attributes, whatever is registered for it."""

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.routes import ARRAY, SHARED, TENSOR, VALUE, Route, Routes, opened_by
from batchmove._handlers import containers, records, values


def _route(cls: type) -> Route:
    if issubclass(cls, torch.Tensor | np.ndarray):
        return TENSOR if issubclass(cls, torch.Tensor) else ARRAY
    if issubclass(cls, values.SHARED_TYPES) or object_state.definer(cls, "__del__"):
        return SHARED
    if issubclass(cls, values.VALUE_TYPES):
        return VALUE
    if handler := containers.container_handler(cls):
        return opened_by(handler)
    return opened_by(records.Record("object", cls)) if object_state.has_attributes(cls) else VALUE


STORAGE_ROUTES = Routes(_route)
