"""`split`, at random, by weight, by key and by date."""

import pytest

from sqltree import SqltreeError
from tests.support.evaluation_data import VISITS_SQL, list_temp_tables


def fetch_sorted_rows(db, result):
    return sorted(db.engine.fetch_all(result.sql))


def fetch_test_rows(db, source, **options):
    _, test = db.split(source, **options)
    return fetch_sorted_rows(db, test)


@pytest.mark.parametrize("options", [{}, {"key": "customer"}, {"stratify": "y"}, {"weight": "n"}])
def test_split_depends_on_seed_but_not_on_row_order_or_threads(db, options):
    source = f"SELECT customer, x, y, n FROM ({VISITS_SQL}, range(2))"
    expected = fetch_test_rows(db, source, **options)
    db.engine.fetch_all("SET threads = 1")
    assert fetch_test_rows(db, f"{source} ORDER BY random()", **options) == expected
    assert fetch_test_rows(db, source, seed=1, **options) != expected


def test_shares_are_exact_and_seeds_are_independent(db):
    train, test = (fetch_sorted_rows(db, result) for result in db.split(VISITS_SQL, test=0.3))
    assert len(test) == 300
    assert sorted(train + test) == sorted(db.engine.fetch_all(VISITS_SQL))
    for seed in (1, 2, 3):
        assert 60 < len(set(test) & set(fetch_test_rows(db, VISITS_SQL, test=0.3, seed=seed))) < 120
    assert db.split(VISITS_SQL, stratify="y")[1].df().y.value_counts().to_dict() == {
        "common": 240,
        "rare": 10,
    }


def test_coincident_rows_are_assigned_independently(db):
    counts = db.split("SELECT i % 20 AS x FROM range(4000) t(i)")[1].df().x.value_counts()
    assert len(counts) == 20
    assert counts.between(25, 75).all()
    assert counts.nunique() > 5  # equal counts would make the test rows a copy of the training rows


@pytest.mark.parametrize("weight", [4, 10_000])
def test_frequency_weights_are_divided_binomially(db, weight):
    results = db.split(f"SELECT i, {weight} AS n FROM range(2000) t(i)", weight="n", weight_type="frequency")
    train, test = (result.df().set_index("i").n.reindex(range(2000), fill_value=0) for result in results)
    assert (train + test == weight).all()
    assert test.mean() == pytest.approx(weight / 4, rel=0.07)
    assert test.var() == pytest.approx(weight * 3 / 16, rel=0.15)


def test_fractional_weight_is_not_divided(db):
    train, test = (result.df() for result in db.split("SELECT i, 2.5 AS n FROM range(200) t(i)", weight="n"))
    assert sorted([*train.i, *test.i]) == list(range(200))
    assert set(test.n) == {2.5}


def test_key_assignment_is_stable_when_rows_are_added(db):
    train_keys, test_keys = (set(result.df().customer) for result in db.split(VISITS_SQL, key="customer"))
    _, larger_test = db.split("SELECT i::INT AS customer FROM range(500) t(i)", key="customer")
    assert not train_keys & test_keys
    assert test_keys == set(larger_test.df().customer) & set(range(50))


def test_date_split_holds_out_latest_rows(db):
    assert db.split(VISITS_SQL, date="day", cutoff="2024-04-01")[1].df().id.min() == 910
    assert sorted(db.split(VISITS_SQL, date="day", test=0.203)[1].df().id) == list(range(800, 1000))


def test_volatile_source_is_read_once(db):
    train, test = db.split("SELECT i, random() AS noise FROM range(500) t(i)")
    assert sorted([*train.df().i, *test.df().i]) == list(range(500))
    assert fetch_sorted_rows(db, test) == fetch_sorted_rows(db, test)


def test_temp_table_is_dropped_with_last_result_that_reads_it(db):
    train, test = db.split(VISITS_SQL)
    scored = db.predict(db.train(train, "y", algorithm="cart"), test)
    with pytest.raises(SqltreeError, match="to_table"):
        test.to_view("holdout")
    del train, test
    assert len(list_temp_tables(db)) == 1
    assert len(scored.df()) == 250
    del scored
    assert not list_temp_tables(db)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (VISITS_SQL, {"test": 25}, "between 0 and 1"),
        (VISITS_SQL, {"cutoff": "2024-01-01"}, "needs date"),
        (VISITS_SQL, {"date": "day", "cutoff": "soon"}, "'soon' is not a DATE"),
        (VISITS_SQL, {"date": "day", "cutoff": "2030-01-01"}, "no test rows"),
        (VISITS_SQL, {"date": "y"}, "not a date"),
        (VISITS_SQL, {"key": "customer", "date": "day"}, "not both"),
        (VISITS_SQL, {"test_size": 0.2}, "option for that is 'test'"),
        ("SELECT nullif(i, 3) AS t FROM range(9) r(i)", {"date": "t"}, "NULL in 1 of"),
        ("SELECT 1 WHERE false", {}, "no rows"),
    ],
)
def test_invalid_split_raises_error_and_leaves_no_temp_table(db, source, options, message):
    with pytest.raises(SqltreeError, match=message):
        db.split(source, **options)
    assert not list_temp_tables(db)
