"""Call a class's own `.to` so that it cannot change the caller's object, even if it works in place.

Many a `.to` does `self.x = self.x.to(device)` and returns `self`, which would change the batch that the caller still
holds. So it runs on a copy (`shield.py`), and what it did not change is put back (`restore.py`).
"""

from batchmove._move.own_to.calling import call_shielded, moved_in_a_trial, reach_of
from batchmove._move.own_to.links import run_within_reach

__all__ = ["call_shielded", "moved_in_a_trial", "reach_of", "run_within_reach"]
