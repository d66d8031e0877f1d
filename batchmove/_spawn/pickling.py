"""The former home of these names. Import them from `batchmove._spawn`."""

from batchmove._spawn import Pickler, Portable, Sealed, unpicklable

__all__ = ["Pickler", "Portable", "Sealed", "unpicklable"]
