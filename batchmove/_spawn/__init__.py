"""Pickling for other processes: lambdas, local classes, and library objects that the standard pickler fails on."""

from batchmove._spawn.errors import pickled, unpicklable
from batchmove._spawn.pickler import Pickler
from batchmove._spawn.portable import Portable
from batchmove._spawn.sealed import Sealed

__all__ = ["Pickler", "Portable", "Sealed", "pickled", "unpicklable"]
