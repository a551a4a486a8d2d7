"""The folds of a cross-validation: random sets of rows or entity keys, or consecutive time periods."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sqltree.engines.temp_tables import TempTableScope, make_unique_name
from sqltree.errors import SqltreeError
from sqltree.model.validation_summary import WeightType
from sqltree.sources.source import Column, Source
from sqltree.sources.weights import get_weight_column
from sqltree.training.queries.row_splitter import RowSplitter
from sqltree.training.validation_unit import ValidationUnit


class Fold(NamedTuple):
    """Queries for the rows on which one model is trained, and for those on which it is tested."""

    training_sql: str
    test_sql: str


def create_folds(
    temp_tables: TempTableScope,
    source: Source,
    target_column: Column,
    validation_unit: ValidationUnit,
    fold_count: int,
    options: Mapping[str, Any],
    stratified: bool,
) -> list[Fold]:
    """Copy `source` to a temporary table, and return the training and test queries of `fold_count` folds.

    `validation_unit` says which rows must share a fold. `options` are parsed training options, of which `seed`,
    `weight`, `key` and `date` apply. If `stratified`, random folds balance the classes of
    `target_column`, unless they divide frequency weights. Raise `SqltreeError` if a fold is empty.
    """
    weight_column = get_weight_column(source, options["weight"]) if "weight" in options else None
    weight_or_target_columns = [weight_column] if stratified else [weight_column, target_column]
    splitter = RowSplitter(
        temp_tables,
        source,
        options.get("seed", 0),
        validation_unit,
        list(filter(None, weight_or_target_columns)),
    )
    if "date" in options:
        date_column = get_date_column(source, options["date"])
        return _create_forward_folds(
            temp_tables, splitter, source, date_column, fold_count, bool(options.get("key"))
        )

    if (
        weight_column
        and validation_unit.weight_type is WeightType.FREQUENCY
        and not validation_unit.keeps_rows_whole
    ):
        fold_assignment = splitter.assign_by_weight(weight_column, [1 / fold_count] * fold_count)
    else:
        shuffled_units = splitter.shuffle_units(target_column if stratified else None)
        fold_index_sql = f"{shuffled_units.unit_index_sql} % {fold_count}"
        fold_assignment = splitter.assign_by_expression(
            fold_index_sql, fold_count, shuffled_units.relation_sql
        )
    fold_sizes_sql = ", ".join(f"sum({fold_size_sql})" for fold_size_sql in fold_assignment.unit_counts)
    [fold_sizes] = temp_tables.engine.fetch_all(f"SELECT {fold_sizes_sql} FROM {fold_assignment.table}")
    if not all(fold_sizes):
        raise _make_empty_fold_error(
            source, f"values of {validation_unit.key!r}" if validation_unit.key else "rows", fold_count
        )
    return [
        Fold(
            fold_assignment.select_folds(
                [other_fold_index for other_fold_index in range(fold_count) if other_fold_index != fold_index]
            ),
            fold_assignment.select_folds([fold_index]),
        )
        for fold_index in range(fold_count)
    ]


def get_date_column(source: Source, name: str) -> Column:
    """Return the column `name` of `source`. Raise `SqltreeError` unless it is a date, a time or a number."""
    column = source.get_column(name)
    if not (column.data_type and (column.data_type.is_temporal or column.data_type.is_numeric)):
        raise SqltreeError(
            f"The column {column.name!r} in {source.description} is {column.sql_type}, not a date, time or "
            "number. Cast it in a query."
        )
    return column


def make_null_date_error(temp_tables: TempTableScope, date_name: str, null_count: int) -> SqltreeError:
    """Return the error for `null_count` rows that cannot be ordered by the column `date_name`."""
    return SqltreeError(
        f"The date {date_name!r} is NULL in {null_count:,} of the rows, which belong on neither side. Fill it in, "
        f"or select the rows WHERE {temp_tables.engine.dialect.quote_identifier(date_name)} IS NOT NULL."
    )


def _create_forward_folds(
    temp_tables: TempTableScope,
    splitter: RowSplitter,
    source: Source,
    date_column: Column,
    fold_count: int,
    holds_out_keys: bool,
) -> list[Fold]:
    """Return time-series folds over `fold_count` + 1 periods of `date_column`: each tests on one, and trains on all
    earlier ones.

    As in scikit-learn's TimeSeriesSplit, the first period takes the remainder. If `holds_out_keys`, a fold also tests
    only on its own share of the entity keys (such as customer ids), and trains only on the other keys.
    """
    engine, dialect = temp_tables.engine, temp_tables.engine.dialect
    date_sql = splitter.compile_column(date_column)
    [(date_count, null_count)] = engine.fetch_all(
        f"SELECT count(DISTINCT {date_sql}), count(*) - count({date_sql}) FROM {source.sql} AS source_rows"
    )
    if null_count:
        raise make_null_date_error(temp_tables, date_column.name, null_count)
    if date_count <= fold_count:
        raise _make_empty_fold_error(source, f"values of {date_column.name!r}", fold_count)

    period_column, key_fold_column = make_unique_name("period"), make_unique_name("key_fold")
    later_date_count_sql = f"dense_rank() OVER (ORDER BY {date_sql} DESC) - 1"
    later_period_count_sql = dialect.integer_divide(later_date_count_sql, date_count // (fold_count + 1))
    select_items, relation_sql = f"{fold_count - 1} - {later_period_count_sql} AS {period_column}", source.sql
    if holds_out_keys:
        shuffled_units = splitter.shuffle_units()
        select_items += f", {shuffled_units.unit_index_sql} % {fold_count} AS {key_fold_column}"
        relation_sql = shuffled_units.relation_sql
    column_list_sql = ", ".join(dialect.quote_identifier(column.name) for column in source.columns)
    folds_table, _ = temp_tables.create_table(
        "folds", f"SELECT {column_list_sql}, {select_items} FROM {relation_sql} AS source_rows"
    )

    fold_predicate_pairs = [
        (f"{period_column} < {fold_index}", f"{period_column} = {fold_index}")
        for fold_index in range(fold_count)
    ]
    if holds_out_keys:
        fold_predicate_pairs = [
            (
                f"{is_earlier_period_sql} AND {key_fold_column} <> {fold_index}",
                f"{is_test_period_sql} AND {key_fold_column} = {fold_index}",
            )
            for fold_index, (is_earlier_period_sql, is_test_period_sql) in enumerate(fold_predicate_pairs)
        ]
        row_counts_sql = ", ".join(
            f"count(*) FILTER (WHERE {predicate})"
            for predicate_pair in fold_predicate_pairs
            for predicate in predicate_pair
        )
        if not all(engine.fetch_all(f"SELECT {row_counts_sql} FROM {folds_table}")[0]):
            raise _make_empty_fold_error(source, "keys in each period", fold_count)
    return [
        Fold(
            *(
                f"SELECT {column_list_sql} FROM {folds_table} WHERE {predicate}"
                for predicate in predicate_pair
            )
        )
        for predicate_pair in fold_predicate_pairs
    ]


def _make_empty_fold_error(source: Source, counted_noun: str, fold_count: int) -> SqltreeError:
    return SqltreeError(
        f"There are too few {counted_noun} in {source.description} to fill {fold_count} folds. Ask for fewer folds."
    )
