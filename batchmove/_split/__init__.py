"""Counting the samples of a batch, cutting it into shards, and joining shards."""
