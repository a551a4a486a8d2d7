"""One model gives one prediction for one file, whichever program reads the file."""

from pathlib import Path

import pandas as pd
import pytest

import sqltree
from tests.support.files import write_text_file

pytestmark = pytest.mark.usefixtures("workdir")
CLASS_BY_SECTOR = {"Private": "+ve", "State": "-ve", "Zu\u0308rich": "other", "": "unknown"}
PADDED_TEXT = (
    "n, sector, y\n" + "".join(f"1, {sector}, {label}\n" for sector, label in CLASS_BY_SECTOR.items()) * 8
)
EXPECTED_PREDICTIONS = list(CLASS_BY_SECTOR.values()) * 8


def fetch_values(db, query):
    return [value for (value,) in db.engine.fetch_all(query)]


@pytest.mark.parametrize("is_split", [False, True])
def test_padded_file_gets_same_predictions_by_every_route(db, is_split):
    path = write_text_file(PADDED_TEXT)
    source = db.split(path, key=False)[0] if is_split else path
    model = sqltree.Model.from_json(db.train(source, "y", min_leaf=1, prune="none").to_json())
    db.save("m", model)
    predictions_by_route = {
        "file": db.predict(model, path).df().prediction.tolist(),
        "pandas": db.predict(model, pd.read_csv(path)).df().prediction.tolist(),
        "join": db.sql("SELECT Predict(y) AS p FROM m NATURAL PREDICTION JOIN 't.csv' AS t").df().p.tolist(),
        "export": fetch_values(db, f"SELECT {model.to_sql()} FROM read_csv('t.csv')"),
        "macro": fetch_values(db, "SELECT prediction FROM m_predict('t.csv')"),
    }
    assert predictions_by_route == dict.fromkeys(predictions_by_route, EXPECTED_PREDICTIONS)


def test_clean_file_needs_no_trimming_and_signed_classes_are_read_back(db):
    path = write_text_file("sector,y\n" + "Private,+ve\nState,-ve\n" * 8)
    model = db.train(path, "y", algorithm="id3")
    assert "TRIM" not in model.to_sql()
    db.predict(model, path).to_file("o.csv")
    assert Path("o.csv").read_text().splitlines()[1].startswith("Private,'+ve,'+ve")
    assert db.evaluate(model, "o.csv").accuracy == 1


def test_exported_sql_matches_words_that_the_reader_types_as_boolean(db):
    model = db.train(write_text_file("partner,y\n" + "Yes,a\nNo,b\n" * 8), "y", algorithm="id3")
    for reader_sql in ("read_csv('t.csv')", "read_csv('t.csv', all_varchar = true)"):
        assert fetch_values(db, f"SELECT {model.to_sql()} FROM {reader_sql}") == ["a", "b"] * 8
        dbt_sql = model.to_dbt("rows").replace("{{ ref('rows') }}", reader_sql)
        assert fetch_values(db, f"SELECT prediction FROM ({dbt_sql})") == ["a", "b"] * 8


def test_prediction_join_parses_only_columns_that_it_computes_with(db):
    db.save("m", db.train("SELECT range AS x, x > 5 AS y FROM range(12)", "y", algorithm="id3"))
    write_text_file("x,code,price\n9,250.10,7.50\n1,12E3,10.00\n")
    join_sql = "FROM m NATURAL PREDICTION JOIN 't.csv' AS t"
    for query, expected_row in {
        f"SELECT t.* {join_sql}": [9, "250.10", "7.50"],
        f"SELECT t.code, price * 2, Predict(y) {join_sql}": ["250.10", 15, True],
        f"SELECT code AS c, t.price AS p {join_sql} ORDER BY p": ["250.10", 7.5],
        f"SELECT t.price {join_sql} ORDER BY 1": [7.5],
    }.items():
        assert db.sql(query).df().iloc[0].tolist() == expected_row


def test_char_padding_is_not_part_of_a_category(any_engine_db):
    db = any_engine_db
    table_format = " USING parquet" if db.engine.dialect.keeps_char_padding else ""
    db.engine.fetch_all(f"CREATE TABLE padded (sector CHAR(8), y CHAR(4)){table_format}")
    db.engine.fetch_all("INSERT INTO padded VALUES " + ", ".join(["('Private', 'a'), ('State', 'b')"] * 4))
    clean_rows = pd.DataFrame({"sector": ["Private", "State"] * 4, "y": ["a", "b"] * 4})
    padded_model = db.train("padded", "y", algorithm="id3")
    query = f"SELECT {padded_model.to_sql(dialect=db.engine.dialect.name)} FROM padded"
    assert sorted(fetch_values(db, query)) == sorted(clean_rows.y)
    with sqltree.connect() as local_db:
        assert local_db.evaluate(padded_model, clean_rows).accuracy == 1
        clean_model = local_db.train(clean_rows, "y", algorithm="id3")
    assert db.evaluate(clean_model, "padded").accuracy == 1
    db.engine.fetch_all("DROP TABLE padded")
