"""With no option, a timestamp contributes its date parts, and every route predicts the same with them."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree.estimators import TreeClassifier
from tests.support.engine_fixtures import create_table


def make_orders(seed, first_day, day_count, row_count=3000):
    """Return `ordered_at`, a noise column and `y`. P(y = 1) is 0.9 on Saturday and Sunday, and otherwise 0.07."""
    rng = np.random.default_rng(seed)
    seconds = np.sort(rng.integers(0, day_count * 86_400, row_count))
    ordered_at = pd.Timestamp(first_day) + pd.to_timedelta(seconds, unit="s")
    rate = np.where(ordered_at.day_of_week >= 5, 0.9, 0.07)
    y = (rng.random(row_count) < rate).astype(int)
    return pd.DataFrame({"ordered_at": ordered_at, "amount": rng.normal(size=row_count), "y": y})


def assert_only_split_is_weekend(db, model, later_orders):
    assert model.n_leaves == 2
    assert model.root.split.feature.name == "day_of_week(ordered_at)"
    scored = db.predict(model, later_orders).df()
    assert scored.prediction.tolist() == (later_orders.ordered_at.dt.day_of_week >= 5).astype(int).tolist()


def test_weekend_effect_in_120_days_gives_one_split_on_day_of_week(db):
    model = db.train(make_orders(101, "2025-01-01", 120), "y")
    assert_only_split_is_weekend(db, model, make_orders(201, "2025-05-01", 60))


def test_date_column_contributes_its_date_parts(db):
    model = db.train(make_orders(102, "2025-01-01", 120), "y", date="ordered_at")
    assert_only_split_is_weekend(db, model, make_orders(202, "2025-05-01", 60))


def test_weekend_of_zoned_timestamps_is_learned_and_scored_in_utc(any_engine_db):
    db = any_engine_db
    orders, later_orders = make_orders(103, "1969-11-01", 120), make_orders(203, "1970-03-01", 60)
    for frame in (orders, later_orders):
        frame["ordered_at"] = frame.ordered_at.dt.as_unit("us").dt.tz_localize("UTC")
    create_table(db, "orders", orders)
    db.engine.fetch_all("SET TIME ZONE 'Pacific/Auckland'")
    max_depth = 2 if db.engine.dialect.name == "spark" else None  # each level takes seconds there
    model = db.train("orders", "y", max_depth=max_depth)
    db.engine.fetch_all("SET TIME ZONE 'America/Los_Angeles'")
    assert_only_split_is_weekend(db, model, later_orders)


@pytest.mark.parametrize(
    "options",
    [{}, {"algorithm": "boosting", "n_trees": 3, "max_depth": 2, "learning_rate": 0.5}],
    ids=["tree", "boosting"],
)
def test_every_route_gives_same_probability(db, tmp_path, options):
    orders = make_orders(104, "2025-01-01", 120, row_count=600)
    orders["y"] |= orders.ordered_at.dt.hour < 6
    orders.loc[::50, "ordered_at"] = None
    features = orders.drop(columns="y")
    estimator = TreeClassifier(label=1, **options).fit(features, orders.y)
    model = sqltree.Model.from_json(estimator.model_.to_json())
    assert {"hour(ordered_at)", "day_of_week(ordered_at)"} <= {
        feature.name for feature in model.used_features
    }
    features = features.assign(id=features.index)
    create_table(db, "t", features)
    features.to_csv(tmp_path / "t.csv", index=False)
    db.save("m", model)

    queries = {
        "exported SQL": f"SELECT id, {model.to_sql('probability')} AS probability FROM t",
        "dbt": model.to_dbt("t").replace("{{ ref('t') }}", "t"),
        "scalar function": "SELECT id, m_probability(t) AS probability FROM t",
        "table function": "FROM m_predict('t')",
        "natural join": "SELECT * FROM m NATURAL PREDICTION JOIN t",
        "join with ON": """SELECT * FROM m PREDICTION JOIN (SELECT id, amount, ordered_at AS ts FROM t) AS s
                           ON m.ordered_at = s.ts AND m.amount = s.amount""",
    }
    results = {name: db.sql(query) for name, query in queries.items()} | {
        "table": db.predict(model, "t"),
        "frame": db.predict(model, features),
        "file": db.predict(model, tmp_path / "t.csv"),
        "explain": db.explain(model, "t"),
    }
    expected = pytest.approx(estimator.predict_proba(orders.drop(columns="y"))[:, 1].tolist())
    for name, result in results.items():
        assert result.df().sort_values("id").probability.tolist() == expected, name
    with closing(sqlite3.connect(":memory:")) as connection:
        features.to_sql("t", connection)
        rows = connection.execute(
            f"SELECT {model.to_sql('probability', dialect='sqlite')} FROM t ORDER BY id"
        )
        assert [probability for (probability,) in rows] == expected
