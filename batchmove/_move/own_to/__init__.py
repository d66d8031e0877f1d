"""Call a class's own `.to` so that it cannot change the caller's object, even if it works in place."""

from batchmove._move.own_to.calling import call_shielded, moved_in_a_trial, reach_of
from batchmove._move.own_to.links import run_within_reach

__all__ = ["call_shielded", "moved_in_a_trial", "reach_of", "run_within_reach"]
