"""Which rows each rank gets in each epoch, and how far it is. Nothing here loads a sample.

`plan.py` and `row_epochs.py` turn a seed and an epoch into batches of row numbers, and deal those out to the ranks that
`ranks.py` finds. `positions.py` knows how far a loader is, and `trainer_epochs.py` fits that to a trainer's way of
counting. `fingerprint.py` and `in_step.py` notice ranks or states that do not belong together.
"""
