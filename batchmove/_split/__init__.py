"""Counting the samples of a batch, cutting it into shards, and joining shards.

`layout.py` is the seam. On one side of it, `scan`, `contract`, `memory`, `checks` and `reader` find out how a batch is
laid out. On the other, `cut` and `join` do as a `Layout` says, and decide nothing. `probes` and
`infer` find `dims` rules by asking a collate function.
"""
