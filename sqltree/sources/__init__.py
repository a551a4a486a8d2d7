"""The inputs and outputs of an operation: tables, queries, files and data frames as SQL relations.

Start with `resolution.resolve_source`. `coercion` converts a source's columns to a model's types, `weights`
validates a weight column, and `result` holds a query that has not run yet.
"""
