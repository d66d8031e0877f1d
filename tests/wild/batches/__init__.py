"""Importing this fills `CASES`. Each batch imports its own library when it is made."""

from tests.wild.batches import graphs, reinforcement, speech, tables, text, time_series, torch_types, vision

__all__ = ["graphs", "reinforcement", "speech", "tables", "text", "time_series", "torch_types", "vision"]
