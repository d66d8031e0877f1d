"""Count the samples of a batch, cut it into shards, and join shards.

Cutting every tensor on axis 0 is wrong for a list of images, for time-major text and for flat rows, and a wrong shard
raises nothing. So the work has two steps, with a `Layout` between them.

`operations` is the way in. `scan`, `contract`, `memory`, `checks` and `reader` find the `Layout` or raise, and `cut`
and `join` only follow it. `probes` and `infer` find `dims` rules by asking a collate function.
"""
