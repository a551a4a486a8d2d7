"""SQL implementations of the protocols in `sqltree.learn.dataset`. Start with `dataset.SqlDataset`.

The relation of a `RowPartition` has these columns:

- `node_key`: node index * number of classes + class index, or only the node index for a numeric target.
- `word_0`, `word_1`, ...: the row's bit-packed bin indices.
- `stat_0`, `stat_1`, ...: the row's quantized contribution to each sum. An unweighted row has no `stat_0`.

A variable named `*_sql` that holds a relation is a table name or a parenthesized query, without an alias.
"""
