"""Stage a star join without widening it: each fact has keys, and each dimension the rows that facts use."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from sqltree.engines.temp_tables import TempTableScope, make_unique_name
from sqltree.training.preprocessing.star_recognition import StarJoin


@dataclass(frozen=True)
class DimensionTable:
    """A temporary table with the source's columns `column_names`, aliased, for each value of the facts' `key_column`.

    It also has that key, and the number of facts with it, `fact_count`. A key may stand for no matching row.
    """

    table: str
    key_column: str
    column_names: frozenset[str]


def stage_star_join(
    temp_tables: TempTableScope,
    star_join: StarJoin,
    names: Sequence[str],
    compile_select_item: Callable[[str], str],
) -> tuple[str, tuple[DimensionTable, ...]]:
    """Return a relation of the facts of `star_join`, copied unless they are rescannable, and a copy of each dimension.

    Each of the source's columns `names` is in one of them, as `compile_select_item` selects it. The facts also have
    each dimension's key, which is never NULL, and `is_validation`.
    """
    dialect = temp_tables.engine.dialect
    dimensions = {f"dimension_{index}": dimension for index, dimension in enumerate(star_join.dimensions)}
    dimension_names = {name for dimension in dimensions.values() for name in dimension.column_expressions}
    select_items = [
        *(compile_select_item(name) for name in names if name not in dimension_names),
        *(
            f"coalesce(CAST({dimension.key_column} AS INTEGER), {dimension.unused_key}) AS {key_column}"
            for key_column, dimension in dimensions.items()
        ),
    ]
    query = (
        f"SELECT {', '.join(select_items)}, false AS is_validation FROM {star_join.facts_sql} AS source_rows"
    )
    facts_sql = f"({query})" if star_join.is_rescannable else temp_tables.create_table("facts", query)[0]
    dimension_tables = []
    for key_column, dimension in dimensions.items():
        expressions = dimension.column_expressions
        computed_items = ", ".join(
            f"{sql} AS {dialect.quote_identifier(name)}" for name, sql in expressions.items()
        )
        key_alias, count_alias = make_unique_name("key"), make_unique_name("count")  # beside the user's names
        used_keys_sql = (
            f"(SELECT {key_column} AS {key_alias}, nullif({key_column}, {dimension.unused_key}) AS fact_key, "
            f"count(*) AS {count_alias} FROM {facts_sql} AS facts GROUP BY {key_column}) AS used_keys"
        )
        # The left joins compute the columns of unmatched facts from NULLs, as the user's query does.
        table, _ = temp_tables.create_table(
            "dimension",
            f"SELECT {key_alias} AS {key_column}, {count_alias} AS fact_count, "
            f"{', '.join(map(compile_select_item, expressions))}\n"
            f"FROM (SELECT {key_alias}, {count_alias}, {computed_items}\n"
            f"FROM {used_keys_sql}{dimension.joins_sql}) AS source_rows",
        )
        dimension_tables.append(DimensionTable(table, key_column, frozenset(expressions)))
    return facts_sql, tuple(dimension_tables)


def join_dimensions(facts_sql: str, dimensions: Sequence[DimensionTable], names: Collection[str]) -> str:
    """Return a relation of `facts_sql` joined to those of `dimensions` that have any of the source's columns `names`."""
    joins = "".join(
        f" JOIN (SELECT * EXCLUDE (fact_count) FROM {dimension.table}) USING ({dimension.key_column})"
        for dimension in dimensions
        if not dimension.column_names.isdisjoint(names)
    )
    return f"(SELECT * FROM {facts_sql}{joins})" if joins else facts_sql
