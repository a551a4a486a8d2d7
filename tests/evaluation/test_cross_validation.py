"""`cross_validate`, with stratified, weighted, keyed and forward-chaining folds."""

import pandas as pd
import pytest

from sqltree import SqltreeError
from tests.support.evaluation_data import VISITS_SQL, list_temp_tables


def test_each_row_is_tested_once_in_stratified_folds(db):
    result = db.cross_validate(VISITS_SQL, "y", 4, algorithm="cart", features=["x", "customer"])
    assert [(fold.rows, fold.model.root.row_count) for fold in result.folds] == [(250, 750)] * 4
    assert [fold.confusion.loc["rare"].sum() for fold in result.folds] == [10] * 4
    assert result.accuracy == pytest.approx(sum(fold.accuracy for fold in result.folds) / 4)
    assert not list_temp_tables(db)


def test_weights_are_divided_among_folds(db):
    source = "SELECT * FROM (VALUES ('p', 0, 900), ('p', 1, 100), ('q', 0, 200), ('q', 1, 800)) t(g, y, n)"
    result = db.cross_validate(source, "y", 4, algorithm="cart", weight="n")
    assert sum(fold.rows for fold in result.folds) == 2000
    assert all(fold.rows + fold.model.root.row_count == 2000 for fold in result.folds)
    assert all(0.8 < fold.accuracy < 0.9 for fold in result.folds)


def test_folds_by_key_prevent_leakage_through_identifier(db):
    source = "SELECT i % 90 AS customer, md5((i % 90)::TEXT) AS name, i % 90 % 2 AS y FROM range(900) t(i)"
    assert db.cross_validate(source, "y", 3, algorithm="id3", features=["name"]).accuracy == 1
    assert db.cross_validate(source, "y", 3, algorithm="id3", key="customer").accuracy < 0.7


def test_folds_by_date_train_on_earlier_rows_only(db):
    source = """SELECT DATE '2024-01-01' + (i // 10)::INT AS period, i % 10 AS customer, i % 3 AS x,
        (i // 10)::DOUBLE AS y FROM range(100) t(i)"""
    options = {"date": "period", "algorithm": "cart", "max_depth": 0}
    result = db.cross_validate(source, "y", 2, **options)
    # The periods are 0-3, 4-6 and 7-9, and a root predicts the mean of the earlier ones.
    assert [(fold.model.root.row_count, fold.rows) for fold in result.folds] == [(40, 30), (70, 30)]
    assert [fold.bias for fold in result.folds] == pytest.approx([1.5 - 5, 3 - 8])
    assert "later values of 'period'" in str(result)
    with_key = db.cross_validate(source, "y", 2, key="customer", **options)
    assert [(fold.model.root.row_count, fold.rows) for fold in with_key.folds] == [(20, 15), (35, 15)]


def test_invalid_fold_count_raises_error_and_leaves_no_temp_table(db):
    with pytest.raises(SqltreeError, match="k must be"):
        db.cross_validate(VISITS_SQL, "y", 1)
    with pytest.raises(SqltreeError, match="too few values of 'n'"):
        db.cross_validate(VISITS_SQL, "y", 5, key="n")
    with pytest.raises(SqltreeError, match="too few values of 'day'"):
        db.cross_validate(VISITS_SQL, "y", 100, date="day")
    with pytest.raises(SqltreeError, match="'t' is NULL in 1 of"):
        db.cross_validate(f"SELECT *, if(id = 3, NULL, day) AS t FROM ({VISITS_SQL})", "y", date="t")
    assert not list_temp_tables(db)


def test_target_keeps_its_name_beside_one_in_another_letter_case(db):
    frame = pd.DataFrame({"t": range(40), "T": ["low"] * 20 + ["high"] * 20})
    result = db.cross_validate(frame, "T", 2, algorithm="cart", features=["t"])
    assert str(result).startswith("2-fold cross-validation of cart for T\n")
    assert result.accuracy > 0.8
