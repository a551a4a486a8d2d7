"""Converting a source's columns to the types on which a model was trained."""

import pytest

from sqltree import SqltreeError
from sqltree.sources.coercion import cast_input_columns, coerce_input_types
from sqltree.sources.resolution import open_source
from tests.support.files import write_text_file

pytestmark = pytest.mark.usefixtures("workdir")


def test_file_is_parsed_with_model_types(db):
    rows = "FROM (VALUES ('1', 7, 'a'), ('1', 9, 'b'), ('x', 7, 'c'), ('x', 9, 'c')) t(code, n, y), range(9)"
    model = db.train(rows, "y", algorithm="id3")
    assert db.predict(model, write_text_file("N,Code\n007,1\n009,1\n")).df().prediction.tolist() == ["a", "b"]
    with pytest.raises(SqltreeError, match="'n' holds 'nine', where the model needs"):
        db.predict(model, write_text_file("n,code\n7,1\nnine,1\n"))
    with pytest.raises(SqltreeError, match="no column 'n' in the file"):
        db.predict(model, write_text_file("code,m\n1,7\n"))


def test_cells_are_not_trimmed_if_model_has_padded_categories(db):
    model = db.train("FROM (VALUES (' a', 1), (' b', 0), (' b', 0)) t(x, y)", "y", algorithm="id3")
    assert db.predict(model, write_text_file("n,x\n1, a\n2, b\n")).df().prediction.tolist() == [1, 0]


@pytest.mark.parametrize("text", ["2024-01-31 10:00\n2024-02-13 10:00", "31/01/2024 10:00\n13/02/2024 10:00"])
def test_model_of_nanosecond_timestamps_reads_any_date_format(db, text):
    rows = "FROM (VALUES (TIMESTAMP_NS '2024-01-31', 'a'), (TIMESTAMP_NS '2024-02-13', 'b')) t(x, y)"
    model = db.train(rows, "y", algorithm="cart", min_leaf=1, min_split=2, prune="none")
    assert db.predict(model, write_text_file(f"x\n{text}\n")).df().prediction.tolist() == ["a", "b"]


@pytest.fixture
def integer_model(db):
    return db.train("SELECT range AS x, x > 5 AS y FROM range(12)", "y", algorithm="id3")


@pytest.mark.parametrize("value_sql", ["CAST(NULL AS VARCHAR)", "CAST('NaN' AS DOUBLE)"])
def test_all_null_column_and_nan_become_numeric_null(db, integer_model, value_sql):
    with open_source(db.engine, f"SELECT {value_sql} AS x") as source:
        coerced = coerce_input_types(db.engine, integer_model, source)
        assert coerced.get_column("x").sql_type == "DOUBLE"
        assert db.engine.fetch_all(f"FROM {coerced.sql}") == [(None,)]


def test_text_for_numeric_feature_is_rejected_by_coercion_but_can_be_cast(db, integer_model):
    with open_source(db.engine, "SELECT '7' AS x, 1 AS y, 'kept' AS other") as source:
        with pytest.raises(SqltreeError, match="'x' in the query is VARCHAR"):
            coerce_input_types(db.engine, integer_model, source)
        query = cast_input_columns(db.engine, integer_model, source)
        assert repr(db.engine.fetch_all(query)) == repr([(7.0, True, "kept")])
