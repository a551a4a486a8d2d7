"""Convert a source's columns to a table of bin indices, packed into BIGINT columns.

The rows pass through three forms, each with fixed column names:

1. Selected: `column_0`, `column_1`, ... and `is_validation`, with the source's own types.
2. Staged (`StagedRows`): `feature_0`, `feature_1`, ..., `target`, `weight` and `is_validation`.
3. Encoded (`EncodedTable`): `word_0`, `word_1`, ..., `target` and, where needed, `weight` and `is_validation`.

Staged and encoded rows also have `unit_hash` if rows must share a fold, and `date_value` with the option `date`.
The selected and staged rows of a star join also have the keys `dimension_0`, `dimension_1`, ...
"""
