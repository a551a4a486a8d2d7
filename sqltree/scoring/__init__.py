"""Application of a trained model to a source: predictions, explanations, drift monitoring and leaf refitting.

Start with `predict`, which appends a model's outputs to each row. `drift` and `refit` aggregate the rows of
`scored_rows`, as the `evaluation` package does.
"""
