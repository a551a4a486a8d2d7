"""A model as tables of data, built with NumPy and cached for each model.

`routing` derives the engine-independent tables from the splits' conditions, and the other modules derive from those.
`storage` decides where a query finds a table.
"""
