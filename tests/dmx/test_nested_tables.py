"""Nested tables as inputs: TABLE columns, SHAPE and nested singletons."""

import re

import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.dmx import fetch_rows, fetch_scalar
from tests.support.engine_fixtures import create_table

MEMBER_COUNT = 240
MEMBERS = pd.DataFrame(
    {
        "id": range(MEMBER_COUNT),
        "age": [20 + index % 7 for index in range(MEMBER_COUNT)],
        # A member renews who did yoga, or spun more than 3 times.
        "renewed": [
            int(index % 3 == 0 or (index % 2 == 0 and index % 5 > 2)) for index in range(MEMBER_COUNT)
        ],
    }
)
BOOKINGS = pd.DataFrame(
    [(index, "Yoga", 1 + index % 4) for index in range(0, MEMBER_COUNT, 3)]
    + [(index, "Spin", 1 + index % 5) for index in range(0, MEMBER_COUNT, 2)]
    + [(index, "Men's Swim", 1) for index in range(0, MEMBER_COUNT, 11)]
    + [(4, "Spin", 1), (1, None, 9), (999, "Yoga", 1)],  # a repeated key, a NULL key and an unknown member
    columns=["member_id", "activity", "visits"],
)
SHAPE = """SHAPE {OPENQUERY(dw, 'SELECT id, age, renewed FROM members')}
           APPEND ({OPENQUERY(dw, 'SELECT member_id, activity, visits FROM bookings')} RELATE id TO member_id) AS Bookings"""
COLUMNS = """Id LONG KEY, Age LONG CONTINUOUS, Renewed LONG DISCRETE {},
             Bookings TABLE (Activity TEXT KEY, Visits LONG CONTINUOUS)"""
INSERT_LIST = "(Id, Age, Renewed, Bookings (SKIP, Activity, Visits))"
CREATE_STRUCTURE = f"""
CREATE MINING STRUCTURE empty ({COLUMNS.format("")});
CREATE MINING STRUCTURE club ({COLUMNS.format("")}) WITH HOLDOUT (25 PERCENT);
ALTER MINING STRUCTURE club ADD MINING MODEL m (Id, Age, Renewed PREDICT, Bookings (Activity, Visits))
USING Microsoft_Decision_Trees (MINIMUM_SUPPORT = 2, prune = none) WITH DRILLTHROUGH;
ALTER MINING STRUCTURE club ADD MINING MODEL busy (Renewed PREDICT, Bookings (Activity) WITH FILTER (Visits > 3))
USING cart (prune = none) WITH DRILLTHROUGH, FILTER (EXISTS (SELECT * FROM Bookings WHERE Activity <> 'x') AND Age > 20);
INSERT INTO club {INSERT_LIST} {SHAPE}
"""
SINGLETON = "SELECT {} FROM m NATURAL PREDICTION JOIN (SELECT ({}) AS Bookings) AS t"


def create_tables(db):
    create_table(db, "members", MEMBERS)
    create_table(db, "bookings", BOOKINGS)


@pytest.fixture(scope="module")
def db():
    with sqltree.connect() as session:
        create_tables(session)
        session.sql(CREATE_STRUCTURE)
        yield session


def test_nested_table_trains_and_scores_on_every_engine(any_engine_db):
    db = any_engine_db
    create_tables(db)
    db.sql(f"""CREATE MINING MODEL m ({COLUMNS.format("PREDICT")}) USING cart (missing = learned, prune = none);
               INSERT INTO m {INSERT_LIST} {SHAPE}""")
    query = f"""SELECT FLATTENED t.id, Predict(Renewed), (SELECT TOP 1 activity FROM Bookings ORDER BY visits DESC)
                FROM m NATURAL PREDICTION JOIN {SHAPE} AS t"""
    rows = sorted(fetch_rows(db, query))
    assert [renewed for _, renewed, _ in rows] == list(MEMBERS.renewed)
    assert (rows[5][2], rows[66][2]) == (None, "Yoga")
    nested_rows = "SELECT 'Spin' AS Activity, 5 AS Visits UNION SELECT 'Golf' AS Activity, 1 AS Visits"
    assert fetch_scalar(db, SINGLETON.format("Renewed", nested_rows)) == 1


def test_features_are_aggregates_of_a_related_table(db):
    model = db.load("m")
    assert {feature.name for feature in model.features} >= {
        "exists(Bookings where Activity = 'Men''s Swim')",
        "max(Bookings.Visits where Activity = 'Spin')",
    }
    bookings = "SELECT member_id AS id, activity, visits FROM bookings"
    expected = db.predict(model, "members", related={"Bookings": bookings}).df()
    query = f"SELECT m.* FROM m NATURAL PREDICTION JOIN {SHAPE} AS t ORDER BY t.id"
    pd.testing.assert_frame_equal(db.sql(query).df(), expected[["prediction", "leaf", "probability"]])


def test_on_maps_nested_columns(db):
    query = """
        SELECT m.Renewed FROM m PREDICTION JOIN
        SHAPE {members} APPEND ({SELECT visits AS n, activity AS sport, member_id FROM bookings} RELATE id TO member_id) AS b
        AS t ON m.Bookings.Activity = t.b.sport AND t.[b].[n] = [m].[Bookings].[Visits] ORDER BY t.id"""
    assert [renewed for (renewed,) in fetch_rows(db, query)] == list(MEMBERS.renewed)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("SELECT 'Yoga' AS Activity UNION SELECT 'Spin' AS Activity", 1),
        ("SELECT 'Spin' AS Activity, 2 AS Visits", 0),
        ("SELECT 'Golf' AS Activity", 0),
        ("SELECT NULL AS Activity", 0),
        ("SELECT activity, visits FROM bookings WHERE member_id = 4", 1),
    ],
)
def test_singleton_gives_nested_rows(db, rows, expected):
    assert fetch_scalar(db, SINGLETON.format("Renewed", rows)) == expected


def test_omitted_nested_input_is_unknown_and_not_absent(db):
    probability = "PredictProbability(Renewed, 1)"
    without_table = fetch_scalar(
        db, f"SELECT {probability} FROM m NATURAL PREDICTION JOIN (SELECT 1 AS Id) AS t"
    )
    assert without_table == pytest.approx(fetch_scalar(db, f"SELECT {probability} FROM m"), abs=0.03)
    few, unknown, many = (
        fetch_scalar(db, SINGLETON.format(probability, f"SELECT 'Spin' AS Activity{visits}"))
        for visits in (", 1 AS Visits", "", ", 5 AS Visits")
    )
    assert few < unknown < many


def test_filters_select_cases_and_nested_rows(db):
    expected = db.engine.fetch_all(
        "SELECT id, activity, visits FROM members JOIN bookings ON id = member_id "
        "WHERE visits > 3 AND age > 20 AND activity IS NOT NULL ORDER BY ALL"
    )
    query = "SELECT FLATTENED Id, (SELECT Activity, StructureColumn('Visits') FROM Bookings) FROM busy.CASES"
    assert sorted(fetch_rows(db, query)) == expected
    assert all(feature.name.startswith("exists(") for feature in db.load("busy").features)


def test_cases_reach_the_nodes_that_counted_them(db):
    query = "SELECT count(*) FROM m.CASES WHERE IsTrainingCase() AND IsInNode('Renewed:1')"
    assert fetch_scalar(db, query) == db.load("m").nodes[1].row_count
    assert set(fetch_rows(db, "SELECT DISTINCT Bookings.Activity FROM m")) == {
        (None,),
        ("Yoga",),
        ("Spin",),
        ("Men's Swim",),
    }


def test_accuracy_and_table_functions_read_nested_tables(db):
    measures = db.sql("CALL SystemGetCrossValidationResults(club, m, 2, 0, 'Renewed')").df()
    assert measures[measures.Measure == "Pass"].Value.sum() > 170
    assert dict(fetch_rows(db, f"EVALUATE MINING MODEL m ON {SHAPE}"))["accuracy"] == 1
    assert fetch_scalar(db, "SELECT value FROM sqltree.evaluate(m) WHERE measure = 'rows'") == 60
    assert (
        fetch_scalar(db, f"SELECT count(*) FROM sqltree.explain(m, {SHAPE}) WHERE prediction = renewed")
        == MEMBER_COUNT
    )


def test_model_with_only_nested_inputs_survives_export_and_reprocessing(db, tmp_path):
    db.sql(f"""
        CREATE MINING MODEL own (Id LONG KEY, Renewed LONG DISCRETE PREDICT,
            Bookings TABLE (Activity TEXT KEY, Visits LONG DISCRETE)) USING cart (prune = none, MAXIMUM_INPUT_ATTRIBUTES = 4);
        INSERT INTO own (Id, SKIP, Renewed, Bookings (SKIP, Activity, Visits)) {SHAPE};
        INSERT INTO MINING STRUCTURE own_Structure;
        EXPORT MINING MODEL own@2 TO '{tmp_path / "own.json"}' WITH DEPENDENCIES;
        IMPORT MINING MODEL twin FROM '{tmp_path / "own.json"}'""")
    assert [feature.feature_type for feature in db.load("twin").features] == ["categorical"] * 4
    query = f"SELECT count(*) FROM twin NATURAL PREDICTION JOIN {SHAPE} AS t WHERE twin.Renewed = t.renewed"
    assert fetch_scalar(db, query) == MEMBER_COUNT


def test_prediction_join_reads_related_tables_of_a_model_from_python(db):
    related = {"bookings": sqltree.Related("bookings", on={"id": "member_id"})}
    db.save("python_model", db.train("members", "renewed", related=related, algorithm="cart", prune="none"))
    expected = db.predict(db.load("python_model"), "members").df()
    frame = db.sql(
        "SELECT * FROM python_model NATURAL PREDICTION JOIN members WHERE Predict(renewed) >= 0"
    ).df()
    pd.testing.assert_frame_equal(frame, expected)
    query = """SELECT p.renewed FROM python_model p PREDICTION JOIN (SELECT -1 AS id, id AS number, age FROM members) t
               ON p.id = t.number AND p.age = t.age ORDER BY number"""
    assert list(db.sql(query).df().renewed) == list(expected.prediction)


INSERT_INTO = "INSERT INTO empty "


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE MINING MODEL x (k LONG KEY, b TABLE PREDICT (a TEXT KEY)) USING cart", "predictable nested table 'b'"),
        ("ALTER MINING STRUCTURE club ADD MINING MODEL x (Bookings PREDICT) USING cart", "predictable nested table"),
        ("CREATE MINING STRUCTURE x (k LONG KEY, b TABLE (a TEXT DISCRETE))", "exactly one KEY"),
        ("CREATE MINING STRUCTURE x (b TABLE (a TEXT KEY))", "needs a KEY column"),
        (INSERT_INTO + f"(Id, Age, Renewed, Bookings (Activity, Visits)) {SHAPE}", "INSERT lists 2 columns"),
        (INSERT_INTO + f"(Age, Id, Renewed, Bookings (SKIP, Activity, Visits)) {SHAPE}", "KEY must identify each case"),
        (INSERT_INTO + "(SELECT *, 1 AS Bookings FROM members)", "Give its rows with SHAPE"),
        (INSERT_INTO + SHAPE.replace("TO member_id", "TO membr_id"), "Did you mean 'member_id'"),
        (f"CREATE MINING MODEL short PREDICT renewed AS {SHAPE}", "Declare a TABLE column"),
        ("SELECT Renewed FROM m NATURAL PREDICTION JOIN members", "no column 'Bookings'"),
        (f"SELECT Renewed FROM m NATURAL PREDICTION JOIN {SHAPE.replace(', visits', '')} AS t", "no column 'Visits'"),
        (SINGLETON.format("Renewed", "SELECT 'Yoga' AS Activty"), "Did you mean 'Activity'"),
        (SINGLETON.format("Renewed", "SELECT 'Spin' AS Activity, 5 AS Visit"), "Did you mean 'Visits'"),
        (f"SELECT Renewed FROM m PREDICTION JOIN {SHAPE} AS t ON m.Bookings.Visit = t.Bookings.visits", "'Visits'"),
    ],
)  # fmt: skip
def test_invalid_nested_table_error_names_cause(db, sql, message):
    with pytest.raises(SqltreeError, match=re.escape(message)):
        db.sql(sql)


def test_files_in_shape_are_read_again_in_their_new_types(db, tmp_path):
    members_path, bookings_path = tmp_path / "member's.csv", tmp_path / "bookings.csv"
    MEMBERS.to_csv(members_path, index=False)
    BOOKINGS.to_csv(bookings_path, index=False)
    members_literal = db.engine.dialect.quote_string(str(members_path))
    db.sql(f"""
        CREATE MINING STRUCTURE files ({COLUMNS.format("").replace("Visits LONG", "Visits DOUBLE")});
        INSERT INTO files {INSERT_LIST}
        SHAPE {{{members_literal}}} APPEND ({{'{bookings_path}'}} RELATE [id] TO member_id) AS b""")
    BOOKINGS.assign(visits=0.5).to_csv(bookings_path, index=False, sep=";")
    db.sql("INSERT INTO files")
    assert fetch_scalar(db, "SELECT max(Bookings[1].Visits) FROM files.CASES") == 0.5
