"""Find out whether a spawned child could load a value from multiprocessing's own pickle, with no help from us.

That pickle names a function, where ours copies any function of the main script. A copy has globals of its own.
"""

import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import torch

from batchmove._spawn.pickler import child_defines, needs_help
from batchmove._spawn.sealed import stays_outside


class _SpawnTrial(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if needs_help(type(obj)):
            raise pickle.PicklingError("it would be pickled, but not load")
        if stays_outside(type(obj)) and not isinstance(obj, torch.nn.Module):
            return tuple, ()  # really pickling a tensor or a queue would set a descriptor aside for the child
        if issubclass(type(obj), type | FunctionType) and obj.__module__ == "__main__":
            outermost = getattr(sys.modules["__main__"], obj.__qualname__.partition(".")[0])
            if not child_defines(outermost):
                raise pickle.PicklingError("the child's run of the script does not define it")
        return NotImplemented


def child_can_load(value: Any) -> bool:
    trial = _SpawnTrial(io.BytesIO())
    trial.dispatch_table = ForkingPickler(io.BytesIO()).dispatch_table
    try:
        trial.dump(value)
    except Exception:
        return False
    return True
