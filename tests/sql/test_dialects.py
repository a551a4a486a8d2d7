"""Dialect lookup, rendering, and the SQL fragments of each engine's dialect, executed on that engine."""

from decimal import Decimal

import numpy as np
import pytest

from sqltree import SqltreeError
from sqltree.model.schema import DataType
from sqltree.sql.builders import make_cast, make_column, make_greatest, make_integer, make_literal, render_sql
from sqltree.sql.dialects import DIALECTS, EngineDialect, get_dialect
from tests.support.engine_tables import TEXT_VALUES


def test_dialect_name_ignores_case_and_accepts_aliases():
    assert get_dialect("PostgreSQL") is get_dialect("postgres")
    assert get_dialect("mssql").name == "sqlserver"


def test_only_dialects_with_an_engine_have_training_methods():
    names = {name for name, dialect in DIALECTS.items() if isinstance(dialect, EngineDialect)}
    assert names == {"duckdb", "postgres", "spark"}


@pytest.mark.parametrize(
    ("dialect_name", "expected"),
    [
        ("duckdb", 'CAST("t"."x" AS UTINYINT)'),
        ("postgres", 'CAST("t"."x" AS SMALLINT)'),
        ("spark", "CAST(`t`.`x` AS SMALLINT)"),
    ],
)
def test_rendering_uses_quotes_and_type_names_of_dialect(dialect_name, expected):
    assert render_sql(make_cast(make_column("x", "t"), "UTINYINT"), get_dialect(dialect_name)) == expected


def test_greatest_of_many_values_is_split_into_nested_calls(db):
    sql = render_sql(make_greatest([make_integer(value) for value in range(250)]), db.engine.dialect)
    assert sql.count("GREATEST(") == 3
    assert db.engine.fetch_all(f"SELECT {sql}") == [(249,)]


@pytest.mark.parametrize(
    ("value", "data_type", "dialect_name", "message"),
    [
        ("a", DataType.TEXT, "postgress", "Did you mean 'postgres'"),
        ("a\0", DataType.TEXT, "postgres", "NUL character .* PostgreSQL cannot hold"),
        ("infinity", DataType.DATE, "spark", "'infinity', which Spark cannot hold"),
    ],
)
def test_unknown_dialect_or_unsupported_literal_is_rejected(value, data_type, dialect_name, message):
    with pytest.raises(SqltreeError, match=message):
        render_sql(make_literal(value, data_type), get_dialect(dialect_name))


def test_casts_and_integer_division_give_same_values_on_every_engine(any_engine_db):
    engine, dialect = any_engine_db.engine, any_engine_db.engine.dialect
    expressions = [
        dialect.integer_divide("n", 2),
        f"2 * {dialect.integer_divide('n + 4', 'n - 3')}",
        f"{dialect.cast('n', 'DOUBLE')} / 2",
        dialect.cast("n", "VARCHAR"),
        dialect.cast("n", "UTINYINT"),
    ]
    rows = engine.fetch_all(f"SELECT {', '.join(expressions)} FROM (SELECT 7 AS n) AS seven")
    assert rows == [(3, 4, 3.5, "7", 7)]


def test_inline_table_preserves_values_exactly(any_engine_db):
    engine, dialect = any_engine_db.engine, any_engine_db.engine.dialect
    text_count = len(TEXT_VALUES)
    columns = {
        "a": ("VARCHAR", [*TEXT_VALUES, None]),
        "b": ("DOUBLE", [*np.random.default_rng(0).random(text_count - 2).tolist(), 5e-324, -np.inf, None]),
        "c": ("DECIMAL(30, 20)", [Decimal("0.1") + Decimal(n) / 10**20 for n in range(text_count + 1)]),
        "d": ("BIGINT", [2**63 - 1 - n for n in range(text_count + 1)]),
        "e": ("BOOLEAN", [True, False] * (text_count // 2) + [None, None]),
    }
    rows = engine.fetch_all(f"SELECT * FROM {dialect.build_inline_table(columns)} AS constants ORDER BY c")
    assert rows == list(zip(*(values for _, values in columns.values()), strict=True))
    assert not engine.fetch_all(
        f"SELECT * FROM {dialect.build_inline_table({'a': ('BIGINT', [])})} AS constants"
    )


def test_sample_predicate_selects_requested_fraction(any_engine_db):
    engine, dialect = any_engine_db.engine, any_engine_db.engine.dialect
    numbers = f"(SELECT {dialect.build_series('0', '20000')} AS n) AS numbers"
    predicate = dialect.build_sample_predicate(0.1, "n", "1")
    [(sample_size,)] = engine.fetch_all(f"SELECT count(*) FROM {numbers} WHERE {predicate}")
    assert 1850 < sample_size < 2150


def test_hashing_twice_makes_seeds_independent(any_engine_db):
    engine, dialect = any_engine_db.engine, any_engine_db.engine.dialect
    numbers = f"(SELECT {dialect.build_series('0', '20000')} AS n) AS numbers"
    first, second = (dialect.hash_values_twice("n", seed) for seed in ("1", "2"))
    [(match_count,)] = engine.fetch_all(f"SELECT count(*) FROM {numbers} WHERE {first} % 2 = {second} % 2")
    assert 9700 < match_count < 10300


def test_projection_can_read_columns_of_earlier_projections(any_engine_db):
    engine = any_engine_db.engine
    from_item = engine.dialect.add_projections("(SELECT 2 AS a)", [{"b": "a + 1"}, {"c": "a * b"}])
    assert engine.fetch_all(f"SELECT * FROM {from_item}") == [(2, 3, 6)]
