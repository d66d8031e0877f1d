"""The route by which a batch gets from a DataLoader's worker to the loop.

For each tensor of each batch, torch makes a new segment of shared memory. The kernel zeroes it page by page as the
worker writes, the loop's process faults every page in again, and then it is all freed. That costs about ten times the
one copy that is needed. Here, large tensors travel in a few blocks that are used again, and small ones travel together.

In the order in which a batch meets them:

- `collate.py` runs the user's collate function. `batch_memory.py` has `default_collate` stack straight into a block.
- `pickling.py` pickles the batch without its tensors, and `spans.py` says which of their bytes must travel.
- `parcel.py` puts those bytes in place, and turns them back into the batch in the loop's process.

The pool itself knows nothing of loaders or batches: `blocks.py` says when a block may be written again, `pool.py` is
the worker's side of that, and `borrowing.py` the loop's. `failures.py` gets a worker's errors to the loop.
"""
