"""What every operation has in common: finding the parts of a batch, and naming them.

`{"targets": [{"boxes": b}]}` has a tensor at the path `targets.0.boxes` (`paths.py`), which the pattern `"**.boxes"`
matches (`patterns.py`). To get there, a traversal asks each type's route (`routes.py`) for the handler that opens it
(`handler.py`). `walk.py` is the traversal that rebuilds the batch, and `inspect.py` the one that only reads.
"""
