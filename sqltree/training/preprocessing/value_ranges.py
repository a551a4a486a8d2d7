"""Refuse the extreme values that a fit cannot represent."""

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.learn.bin_mapper import INFINITY_EPOCH_VALUES, epoch_to_iso
from sqltree.model.schema import Feature
from sqltree.sources.source import Column, Source
from sqltree.training.preprocessing.column_statistics import ColumnStatistics
from sqltree.training.preprocessing.columns import compile_training_value


def check_integer_range(engine: Engine, source: Source, column: Column) -> None:
    """Raise `SqltreeError` if `column` of `source` has an integer beyond the largest signed type, HUGEINT."""
    column_sql = engine.dialect.quote_identifier(column.name)
    if column.sql_type == "UHUGEINT" and engine.fetch_all(
        f"SELECT 1 FROM {source.sql} AS source_rows WHERE {column_sql} >> 127 = 1 LIMIT 1"
    ):
        raise SqltreeError(
            f"The column {column.name!r} has integers of 2^127 or more, which a model cannot compare exactly. "
            "Cast it to DOUBLE or VARCHAR, or exclude it."
        )


def check_date_range(
    engine: Engine,
    relation_sql: str,
    alias: str,
    column: Column | Feature,
    statistics: ColumnStatistics | None = None,
) -> None:
    """Raise `SqltreeError` if a finite date ties with, or sorts beyond, the epoch value of an infinity in `column`.

    `alias` is its name in `relation_sql`. No query runs if its type, or its range in `statistics`, rules that out.
    """
    name, data_type = column.name, column.data_type
    if data_type is None or data_type not in INFINITY_EPOCH_VALUES:
        return
    low, high = INFINITY_EPOCH_VALUES[data_type]
    if (
        statistics
        and statistics.minimum is not None
        and low < statistics.minimum <= statistics.maximum < high
    ):
        return
    epoch_sql = compile_training_value(engine.dialect, alias, data_type)
    is_infinite_sql = (
        f"({alias} = 'infinity' OR {alias} = '-infinity')" if engine.dialect.has_infinite_dates else "false"
    )
    [(infinite_count, extreme_count, tied_count)] = engine.fetch_all(
        f"SELECT count(*) FILTER (WHERE is_infinite), count(*) FILTER (WHERE NOT is_infinite), "
        f"count(*) FILTER (WHERE NOT is_infinite AND epoch_value IN ({low}, {high})) "
        f"FROM (SELECT {epoch_sql} AS epoch_value, {is_infinite_sql} AS is_infinite FROM {relation_sql} AS selected) "
        f"AS epoch_values WHERE epoch_value <= {low} OR epoch_value >= {high}"
    )
    if tied_count or (infinite_count and extreme_count):
        raise SqltreeError(
            f"The column {name!r} has finite values outside {epoch_to_iso(low + 1, data_type)} to "
            f"{epoch_to_iso(high - 1, data_type)}, which a fit cannot order beside infinity. Replace them in a query."
        )
