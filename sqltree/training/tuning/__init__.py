"""The search for the best training options, by successive halving on rows that are encoded once.

`space` lists the trials, and `search` runs the halving and refits the best. An `evaluator` computes the trials' losses
on `validation_rows`, in the way of `trees`, `boosting` or `forests`.
"""
