"""Tree learning algorithms, written in NumPy on statistics that the database has aggregated.

The learner never reads a row. `dataset.py` declares the protocols through which it requests aggregates, and
`sqltree.training` implements them in SQL. To follow one fit, start at `fit.fit_tree`.
"""
