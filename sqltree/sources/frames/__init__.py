"""pandas, Polars and Arrow frames as sources.

`conversion` turns a frame into an Arrow table that every engine reads alike, `frame` keeps what SQL cannot represent
(the index, the dtypes and the exact column names), and `result` restores that in the rows of a query.
"""
