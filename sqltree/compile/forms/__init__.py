"""The SQL that scores a model from its tables.

`selection` chooses a form. Each form routes a row to its exits and aggregates an `ExitTable` over them, either by joins
(`row_join`) or in expressions over arrays (`array_traversal`).
"""
