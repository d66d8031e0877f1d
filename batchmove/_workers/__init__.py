"""The route out of a DataLoader's worker. torch sends each tensor alone, and `PackedCollate` a batch in one piece."""
