"""Model evaluation, train/test splits and cross-validation.

Start with `evaluate`. The database groups the scored rows (`grouping` and the `*_queries` modules), and the report
classes compute every metric from the group sums in NumPy (`result`, `classification` and `regression`).
"""
