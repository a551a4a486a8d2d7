"""Pruning of a grown tree.

The methods are in `cost_complexity` (CART), `pessimistic` (C4.5 and C5.0), `shrinkage` (prune="auto") and
`bottom_up`. Only `subtree_raising` queries the dataset; the others use statistics that the caller supplies.
"""
