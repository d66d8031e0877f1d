"""Send a loader, a module or a batch to another process, whatever it holds.

Spawning a worker or a rank pickles the user's objects, and the standard pickler fails on everyday things such as
`sort_key=lambda example: len(example.text)`. `pickler.py` can pickle those. Where the pickler is not ours to choose,
`sealed.py` carries a value through it as bytes, and `portable.py` does that for an object's attributes.
"""

from batchmove._spawn.pickler import Pickler, pickled, unpicklable
from batchmove._spawn.portable import Portable
from batchmove._spawn.sealed import Sealed

__all__ = ["Pickler", "Portable", "Sealed", "pickled", "unpicklable"]
