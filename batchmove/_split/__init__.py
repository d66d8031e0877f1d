"""Counting the samples of a batch, cutting it into shards, and joining shards.

`operations` is the way in, and `layout` is the seam. `scan`, `contract`, `memory`, `checks` and `reader` find out how a
batch is laid out, and `cut` and `join` only follow that. `probes` and `infer` find `dims` rules by asking a collate
function.
"""
