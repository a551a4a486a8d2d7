"""Training on star joins, whose dimensions are copied and binned once. The size thresholds are lowered."""

import re
from collections import Counter

import duckdb
import pytest

import sqltree
from sqltree.engines.temp_tables import TempTableScope
from sqltree.sources.resolution import resolve_source
from sqltree.training.preprocessing import bin_encoder, bit_packing, packing_queries, star_recognition
from sqltree.training.preprocessing.selected_rows import SelectedRows
from sqltree.training.queries import row_pool, subsample
from tests.support.engine_tables import list_temp_tables

# Some sales have a NULL or unmatched shop. Shops from 40 have no sales, and extreme values that must not affect the
# bins. All the sales of shop 5, the only one of its kind, have no target.
SCHEMA_SQL = """
CREATE TABLE regions AS SELECT i AS region_id, 'r' || i AS region, i * 1.5 AS tax FROM range(4) r(i);
CREATE TABLE shops AS SELECT i AS shop_id, i % 5 AS region_id,
  CASE WHEN i >= 40 THEN 1e9 WHEN i % 11 = 3 THEN 'NaN'::DOUBLE ELSE hash(i) % 1000 / 7 END AS area,
  CASE WHEN i >= 40 THEN 'unused' WHEN i = 5 THEN 'closed' WHEN i % 9 > 0 THEN 'k' || i % 4 END AS kind,
  CASE WHEN i < 40 THEN (i % 6)::VARCHAR ELSE 'none' END AS floors, DATE '2010-01-01' + 97 * i::INT AS opened
FROM range(50) r(i);
DELETE FROM shops WHERE shop_id = 7;
INSERT INTO shops (shop_id, area) VALUES (NULL, 1e9), (-3, 1e9);
CREATE TABLE items AS SELECT i - 9 AS item_id, 'b' || i % 20 AS brand, i // 20 AS line,
  hash(i) % 900 / 9 AS price, i % 3 = 0 AS is_new
FROM range(300) r(i);
CREATE TABLE sales AS SELECT CASE WHEN i % 23 > 0 THEN (hash(i) % 42)::INT - 2 END AS shop_id, 'b' || i % 20 AS brand,
  (hash(hash(i, 1)) % 15)::INT AS line, hash(hash(i, 2)) % 100000 / 1000 AS x, 0.5 + i % 4 / 3 AS w,
  x + 30 * (coalesce(shop_id, 0) % 4 = 1)::INT + 30 * (i % 3 = 0)::INT + 2 * line AS amount,
  CASE WHEN shop_id IS DISTINCT FROM 5 THEN amount + hash(hash(i, 3)) % 40 > 105 END AS y,
  20 * line + i % 20 - 9 AS item_id
FROM range(2400) r(i);
CREATE VIEW star AS SELECT * EXCLUDE (shop_id, region_id, item_id, brand, line)
FROM sales LEFT JOIN shops USING (shop_id) LEFT JOIN regions USING (region_id) JOIN items USING (item_id);
CREATE VIEW composite_star AS SELECT * EXCLUDE (shop_id, region_id, item_id, brand, line)
FROM sales LEFT JOIN shops USING (shop_id) LEFT JOIN regions USING (region_id) JOIN items USING (brand, line);
CREATE TABLE materialized AS FROM star;

CREATE TABLE repeated AS FROM shops UNION ALL SELECT * REPLACE (area + 1 AS area) FROM shops WHERE shop_id < 9;
CREATE TABLE offsetting AS SELECT CASE WHEN id = 0 THEN partner ELSE id END AS id, id AS score
FROM (SELECT DISTINCT item_id AS id FROM sales),
  (SELECT item_id AS partner FROM sales GROUP BY 1 HAVING count(*) = (
    SELECT count(*) FROM sales WHERE item_id = 0) AND item_id <> 0 LIMIT 1);
CREATE TABLE brands AS SELECT upper('b' || i) COLLATE NOCASE AS brand, i AS age, i % 2 AS tier FROM range(20) r(i);
CREATE TABLE shadowing AS SELECT *, 1 AS rowid FROM shops;
CREATE VIEW renamed (a, b, c) AS SELECT x, area, kind FROM sales JOIN shops USING (shop_id);
CREATE SCHEMA other;
CREATE TABLE main.twin AS FROM shops;
CREATE TABLE other.twin AS SELECT * REPLACE (-area AS area) FROM shops;
CREATE TABLE other.outlets AS FROM other.twin;
CREATE VIEW other.ambiguous AS SELECT x, area, kind FROM sales JOIN twin USING (shop_id);
CREATE VIEW other.unambiguous AS SELECT x, outlets.area, kind FROM sales LEFT JOIN outlets USING (shop_id);
CREATE MACRO main.rescale(v) AS v * 2;
CREATE MACRO other.rescale(v) AS v * 3;
CREATE VIEW other.with_macro AS SELECT rescale(x) AS x, area, kind FROM sales JOIN shops USING (shop_id);
"""
SHOP_JOIN = "FROM sales LEFT JOIN shops USING (shop_id)"
STAR_COLUMNS = "area,kind,floors,opened,region,tax,price,is_new"

# Each source, and the comma-separated columns that are stored once for each key of a dimension.
SOURCES_READ_IN_PLACE = {
    "star": STAR_COLUMNS,
    "SELECT * FROM (FROM star AS s WHERE s.x > 9) WHERE w < 1 -- comment": STAR_COLUMNS,
    "FROM sales s LEFT JOIN shops ON (shops.shop_id = s.shop_id)": "shop_id_1,region_id,area,kind,floors,opened",
    f"SELECT coalesce(kind, 'no') AS k, floors::INT * 2 AS f, area IS NULL AS n, -x AS x, shop_id {SHOP_JOIN}": "k,f,n",
    f"SELECT x, tax FROM (SELECT * {SHOP_JOIN}) LEFT JOIN regions USING (region_id)": "tax",
    "other.unambiguous": "area,kind",
}
SOURCES_WITH_COPIED_FACTS = {
    "composite_star": STAR_COLUMNS,
    "SELECT * FROM star WHERE tax < 4": STAR_COLUMNS,
    "SELECT x, price FROM sales_frame JOIN items USING (item_id)": "price",
    'SELECT x, "S s".AREA AS "a ""b", Kind FROM main.shops "S s", sales WHERE "S s".shop_id = sales.shop_id': 'a "b,kind',
    f"SELECT coalesce(kind, 'no') AS k, x * area AS mixed, (random() < 2)::INT + area AS r {SHOP_JOIN}": "k",
    f"SELECT coalesce(line, region_id) AS c, kind NOT IN ('k1') < (area > 50) AS b, area {SHOP_JOIN}": "area",
    f"SELECT shops.* REPLACE (area + x AS area) {SHOP_JOIN} WHERE x IN (SELECT x FROM sales WHERE y)": (
        "shop_id,region_id,kind,floors,opened"
    ),
    "SELECT x, area FROM sales JOIN shops USING (shop_id)": "area",
    "SELECT x, area FROM sales LEFT JOIN repeated USING (shop_id)": "area",
    # The join drops as many facts as its repeated key adds.
    "SELECT x, score FROM sales JOIN offsetting ON item_id = id": "score",
    "SELECT x, age FROM sales JOIN brands USING (brand)": "age",
    "SELECT x, area FROM sales s LEFT JOIN shops ON s.shop_id = shops.shop_id AND area < x": "area",
    "SELECT a.area, b.area FROM sales s JOIN shops a ON s.shop_id::VARCHAR = floors JOIN shops b ON b.shop_id = line": (
        "area,area_1"
    ),
}
SOURCES_COPIED_WHOLE = (
    "other.ambiguous",
    "other.with_macro",
    "renamed",
    "SELECT x, area FROM sales JOIN shadowing USING (shop_id)",
    f"SELECT DISTINCT x > 50 AS high, line, kind, floors {SHOP_JOIN}",
    f"SELECT line, kind, floors, count(*) AS n {SHOP_JOIN} GROUP BY ALL",
    f"SELECT x, area, kind {SHOP_JOIN} ORDER BY 1, 2, 3 LIMIT 1000",
    "SELECT x, area FROM sales FULL JOIN shops USING (shop_id)",
    "SELECT hash(s) AS h, area FROM star s",
    "SELECT #1 AS x, area FROM star",
    "SELECT * FROM star WHERE COLUMNS(*) IS NOT NULL",
    f"WITH shops AS (FROM other.twin) SELECT x, area {SHOP_JOIN}",
)


@pytest.fixture(scope="module")
def star_db():
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute(SCHEMA_SQL)
        connection.register("sales_frame", connection.table("sales").df())
        yield sqltree.connect(connection)


@pytest.fixture(autouse=True)
def lower_star_thresholds(monkeypatch):
    monkeypatch.setattr(star_recognition, "MIN_FACT_ROWS", 0)
    monkeypatch.setattr(star_recognition, "estimate_row_count", count_rows)


def count_rows(engine, source):
    return engine.fetch_all(f"SELECT count(*) FROM {source.sql}")[0][0]


@pytest.mark.parametrize(
    "user_source", [*SOURCES_READ_IN_PLACE, *SOURCES_WITH_COPIED_FACTS, *SOURCES_COPIED_WHOLE]
)
def test_facts_and_dimensions_have_rows_of_source(star_db, user_source):
    engine = star_db.engine
    source = resolve_source(engine, user_source)
    with TempTableScope(engine) as temp_tables:
        selected = SelectedRows(temp_tables, source, None, [column.name for column in source.columns], [])
        selected_rows, expected_rows = (
            Counter(map(repr, engine.fetch_all(f"FROM {sql}")))
            for sql in (selected.describe_training_rows().sql, source.sql)
        )
    assert selected_rows == expected_rows
    assert selected.reads_user_table == (user_source in SOURCES_READ_IN_PLACE)
    expected_names = (SOURCES_READ_IN_PLACE | SOURCES_WITH_COPIED_FACTS).get(user_source)
    dimension_names = {name for dimension in selected.dimensions for name in dimension.column_names}
    assert dimension_names == set(expected_names.split(",") if expected_names else ())


def assert_same_model_as_materialized(db, views=("star",), target="y", **options):
    """Assert that each of `views` trains as a star join, and gives the model of its copy. Return that model."""
    excluded_names = list({"y", "amount", "w"} - {target, options.get("weight")})
    options = {"exclude": excluded_names, "max_depth": 3, "key": False, **options}
    expected = db.train("materialized", target, **options)
    assert {feature.name for feature in expected.body.used_features} - {"x"}
    for view in views:
        with db.trace() as statements:
            assert db.train(view, target, **options) == expected
        assert any("packed_dimension" in statement for statement in statements)
    assert not list_temp_tables(db)
    return expected


def test_exact_tree_equals_that_of_materialized_join(star_db):
    assert_same_model_as_materialized(
        star_db, ["star", "composite_star"], bins="exact", prune="none", max_depth=4
    )


def test_weighted_forest_equals_that_of_materialized_join(star_db):
    assert_same_model_as_materialized(
        star_db, algorithm="forest", n_trees=2, bins=8, weight="w", weight_type="sample"
    )


def test_subsampled_tree_without_fact_features_equals_that_of_materialized_join(star_db, monkeypatch):
    monkeypatch.setattr(bin_encoder, "MAX_EXACT_ROWS", 1000)
    monkeypatch.setattr(subsample, "MIN_ROWS_TO_SUBSAMPLE", 100)
    monkeypatch.setattr(subsample, "_MAX_SAMPLE_FRACTION", 0.99)
    monkeypatch.setattr("sqltree.learn.subsampling._MIN_MEAN_SAMPLED_ROWS_PER_NODE", 800)
    model = assert_same_model_as_materialized(
        star_db, target="amount", algorithm="cart", prune="none", features=STAR_COLUMNS.split(",")
    )
    assert any("chosen on" in note for note in model.notes)


def test_sampled_boosting_packed_in_batches_equals_that_of_materialized_join(star_db, monkeypatch):
    monkeypatch.setattr(row_pool, "_MAX_ROUND_ROW_COUNT", 250)
    monkeypatch.setattr(row_pool, "_MAX_WEIGHT_ERROR", 0.2)
    monkeypatch.setattr(bit_packing, "_WORD_BITS", 16)
    monkeypatch.setattr(packing_queries, "JOIN_BATCH_SIZE", 1)
    model = assert_same_model_as_materialized(star_db, algorithm="boosting", n_trees=2, early_stopping=0)
    assert any("drawn by" in note for note in model.notes)


@pytest.mark.parametrize(("float_sql", "expected_attempts"), [("i / 7", 1), ("(i % 2 * i) / 7", 2)])
def test_quantile_sample_of_wide_table_hashes_more_columns_if_floats_repeat(db, float_sql, expected_attempts):
    integer_items = ", ".join(f"i + {index} AS n{index}" for index in range(12))
    with db.trace() as statements:
        db.train(
            f"SELECT {float_sql} AS x, {integer_items}, i % 9 > 4 AS y FROM range(51000) r(i)",
            "y",
            algorithm="cart",
            prune="none",
            max_depth=1,
            key=False,
        )
    assert (
        sum(bool(re.match(r"CREATE.*quantile_sample", statement)) for statement in statements)
        == expected_attempts
    )
