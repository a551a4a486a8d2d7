"""Draw the hash sample of a large table from which the edges of quantile bins are chosen."""

import math
from collections.abc import Mapping, Sequence

from sqltree.engines.temp_tables import TempTableScope
from sqltree.model.schema import DataType
from sqltree.training.preprocessing.staging import StagedRows

_SAMPLE_ROWS = 20_000
_MAX_HASHED_COLUMNS = 32  # enough to distinguish the rows of a wide table
_MIN_COLUMNS_TO_HASH_FLOATS = 13  # with fewer, hashing them all costs less than a second attempt may
_HASHED_FLOAT_COUNT = 3
_MAX_SIZE_ERROR = 0.02  # relative to `_SAMPLE_ROWS`


def create_quantile_sample(
    temp_tables: TempTableScope, staged: StagedRows, data_types: Mapping[str, DataType]
) -> str:
    """Return a new temporary table with `weight` and the staged columns `data_types` for about `_SAMPLE_ROWS` rows.

    In a wide table only the first few float columns are hashed, if they prove to distinguish the rows.
    """
    engine, columns = temp_tables.engine, list(data_types)

    def sample_rows(hashed_columns: Sequence[str]) -> tuple[str, int]:
        is_sampled = engine.dialect.build_sample_predicate(_SAMPLE_ROWS / staged.row_count, *hashed_columns)
        return temp_tables.create_table(
            "quantile_sample",
            f"SELECT {', '.join(columns)}, weight FROM {staged.relation_sql} AS staged WHERE {is_sampled}",
        )

    float_columns = [column for column in columns if data_types[column] is DataType.FLOAT][
        :_HASHED_FLOAT_COUNT
    ]
    if float_columns and len(columns) >= _MIN_COLUMNS_TO_HASH_FLOATS:
        table, row_count = sample_rows(float_columns)
        [(distinct_count,)] = engine.fetch_all(
            f"SELECT count(DISTINCT {engine.dialect.hash_values(*float_columns)}) FROM {table}"
        )
        if all(abs(count / _SAMPLE_ROWS - 1) <= _MAX_SIZE_ERROR for count in (row_count, distinct_count)):
            return table
        temp_tables.drop_table(table)
    return sample_rows(columns[:: math.ceil(len(columns) / _MAX_HASHED_COLUMNS)])[0]
