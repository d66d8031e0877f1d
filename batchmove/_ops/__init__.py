"""The operations on a batch: moving, the copy path, splitting and joining."""
