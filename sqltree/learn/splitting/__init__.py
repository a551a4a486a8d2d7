"""Split search: find the best partition of every feature at every node of one tree level.

`splitter.find_best_splits` is the entry point. It reads and writes a `context.SplitContext`, whose module
docstring defines the terms entry, segment and gain.
"""
