"""The largest and smallest values of each type, as features and as classes."""

import pytest

from sqltree import Model, SqltreeError

VALUES_BY_TYPE = {
    "DATE": ["-infinity", "0001-01-01", "9999-12-31", "infinity"],
    "TIMESTAMP": ["-infinity", "0001-01-01", "9999-12-31", "9999-12-31 23:59:59.999999", "infinity"],
    "TIME": ["00:00", "23:59:59.999999", "24:00"],
    "UHUGEINT": [1, 2**60, 2**60 + 1, 2**127 - 2, 2**127 - 1],
}


def select_values(sql_type, values):
    rows = ", ".join(f"('{value}')" for value in values)
    return f"SELECT CAST(v AS {sql_type}) AS x, CAST(v AS {sql_type}) AS y FROM (VALUES {rows}) AS t (v)"


@pytest.mark.parametrize("categorical", [[], ["x"]], ids=["numeric", "categorical"])
@pytest.mark.parametrize("sql_type", VALUES_BY_TYPE)
def test_every_extreme_value_predicts_itself(db, sql_type, categorical):
    source = select_values(sql_type, VALUES_BY_TYPE[sql_type])
    options = {"algorithm": "cart", "prune": "none", "min_leaf": 1, "min_split": 2, "task": "classification"}
    model = Model.from_json(db.train(source, "y", categorical=categorical, **options).to_json())
    assert db.engine.fetch_all(f"FROM ({db.predict(model, source).sql}) WHERE prediction <> y") == []


@pytest.mark.parametrize(
    ("sql_type", "values", "message"),
    [
        ("DATE", ["2020-01-01", "12000-01-01", "infinity"], "finite values outside 0001-01-01 to 9999-12-31"),
        ("UHUGEINT", [1, 2**127], r"integers of 2\^127 or more"),
    ],
)
def test_unsupported_value_is_refused_by_column_name(db, sql_type, values, message):
    for role_name, other_name in ("xy", "yx"):
        source = f"SELECT {role_name}, 1 AS {other_name} FROM ({select_values(sql_type, values)})"
        with pytest.raises(SqltreeError, match=f"'{role_name}' has {message}"):
            db.train(source, "y")
