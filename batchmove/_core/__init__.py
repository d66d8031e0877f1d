"""What every operation builds on: paths, patterns, the handler protocol and the traversals."""
