"""Unknown keywords and other libraries' option names, in every interface."""

import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.report.html.page import Report
from tests.support.cli import run_command_line
from tests.support.scoring_data import train_on_values

ROWS_SQL = "SELECT 1 AS x, 'a' AS y"


def test_unknown_keyword_of_any_method_is_named(db):
    model = train_on_values(db, "(1, 'a'), (2, 'b')")
    evaluation = db.evaluate(model, ROWS_SQL)
    for function in (
        sqltree.connect,
        sqltree.File,
        db.predict,
        db.save,
        db.sql,
        db.predict(model, ROWS_SQL).to_file,
        db.sql("SET threads = 1").to_table,
        model.to_sql,
        sqltree.Model.from_json,
        Report("").save,
        evaluation.gain_at,
        evaluation.f_score,
    ):
        with pytest.raises(SqltreeError, match="no option 'colour'"):
            function(colour=1)
    with pytest.raises(SqltreeError, match="Did you mean 'probabilities'"):
        db.predict(model, ROWS_SQL, probability=True)
    with pytest.raises(SqltreeError, match=r"'test_size'.* is 'test'"):
        db.split(ROWS_SQL, test_size=0.2)
    with pytest.raises(SqltreeError, match=r"'sample_weight'.* is 'weight'"):
        db.evaluate(model, ROWS_SQL, sample_weight="x")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("n_estimators", "n_trees"), ("min_samples_leaf", "min_leaf"), ("num_leaves", "max_leaves")],
)
def test_other_librarys_option_is_refused_with_sqltrees_name(db, name, expected):
    for call in (
        lambda: db.train(ROWS_SQL, "y", **{name: 5}),
        lambda: db.cross_validate(ROWS_SQL, "y", **{name: 5}),
        lambda: db.sql(f"CREATE MINING MODEL m PREDICT y USING forest ({name.upper()} = 5) AS {ROWS_SQL}"),
        lambda: sqltree.TreeClassifier(**{name: 5}),
        lambda: sqltree.TreeRegressor().set_params(**{name: 5}),
    ):
        with pytest.raises(SqltreeError, match=f"'{name}'.* option for that is '{expected}'"):
            call()
    output = run_command_line(f"train rows.csv --target y --{name.replace('_', '-')} 5", exit_code=2).output
    assert f"option for that is --{expected.replace('_', '-')}" in output
