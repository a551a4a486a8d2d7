"""Training with related tables, and scoring the model through every interface."""

import json
import pickle

import pandas as pd
import pytest

import sqltree
from sqltree import Aggregate, Related, SqltreeError
from tests.support.cli import invoke_cli

ORDER_COUNT = 900
ORDERS = pd.DataFrame(
    {
        "order_id": range(ORDER_COUNT),
        "customer_id": [index * 7 % 50 for index in range(ORDER_COUNT)],
        "ordered_at": pd.Timestamp("2024-01-01")
        + pd.to_timedelta([index**3 % 8761 for index in range(ORDER_COUNT)], unit="h"),
        "amount": [1.5 + index % 13 for index in range(ORDER_COUNT)],
        "channel": [("web", "{{ shop }}", "web")[index % 3] for index in range(ORDER_COUNT)],
    }
)
RECENT_COUNT = "count(orders, last 30 days)"
AGGREGATES = [
    Aggregate("count", window=30),
    Aggregate("count", where=("channel", "{{ shop }}")),
    Aggregate("max", "amount"),
]


def make_cases():
    """Return four snapshots of each customer, who has lapsed with at most one order in the last 30 days."""
    dates = pd.date_range("2024-06-01", periods=4, freq="2MS")
    cases = pd.merge(pd.Series(range(50), name="customer_id"), pd.Series(dates, name="as_of"), how="cross")
    pairs = cases.merge(ORDERS)
    is_recent = (pairs.as_of - pairs.ordered_at).between(pd.Timedelta(0), pd.Timedelta(days=30), "right")
    cases["lapsed"] = is_recent.groupby([pairs.customer_id, pairs.as_of]).sum().to_numpy() <= 1
    return cases


CASES = make_cases()


def create_tables(db):
    for name, frame in (("orders", ORDERS), ("cases", CASES)):
        db.engine.register("new_rows", frame)
        db.sql(f"DROP TABLE IF EXISTS {name}; CREATE TABLE {name} AS SELECT * FROM new_rows")
        db.engine.unregister("new_rows")


def train_declared(db, source="orders", **options):
    related = {"orders": Related(source, "customer_id", "ordered_at", AGGREGATES)}
    return db.train("cases", "lapsed", date="as_of", related=related, **{"prune": "none", **options})


@pytest.fixture(scope="module")
def shop():
    with sqltree.connect() as db:
        create_tables(db)
        yield db


@pytest.fixture(scope="module")
def model(shop):
    trained = shop.train(
        "cases", "lapsed", date="as_of", related={"orders": Related("orders", "customer_id", "ordered_at")}
    )
    return sqltree.Model.from_json(trained.to_json())


def assert_predicts_target(frame):
    assert len(frame) == len(CASES) and list(frame.prediction) == list(frame.lapsed)


def test_generated_candidates_find_the_window_and_omit_identifiers(model):
    assert f"{RECENT_COUNT} <= 1" in str(model) and model.n_leaves == 2
    assert not [feature for feature in model.features if "_id" in feature.name]


def test_screening_keeps_the_informative_aggregate(shop, monkeypatch):
    monkeypatch.setattr("sqltree.training.related.features.MAX_SURVIVORS", 3)
    monkeypatch.setattr("sqltree.training.related.screening.MAX_SURVIVORS", 3)
    monkeypatch.setattr("sqltree.training.related.features.MAX_SCREENED_CASES", 120)
    monkeypatch.setattr("sqltree.training.related.screening.MAX_SCREENED_CASES", 120)
    related = {"orders": {"on": "customer_id", "time": "ordered_at"}}
    screened = shop.train(
        "cases",
        "lapsed",
        date="as_of",
        related=related,
        exclude=["orders.channel"],
        monotone={"sum(orders.amount)": 1},
    )
    names = [feature.name for feature in screened.features if "orders" in feature.name]
    assert {RECENT_COUNT, "sum(orders.amount)"} <= set(names) and len(names) <= 4
    assert screened.root.row_count == len(CASES) and "on 120 rows" in str(screened)
    assert len(shop.rank_features("cases", "lapsed", date="as_of", related=related)) > 20


def test_predict_computes_only_used_aggregates_and_keeps_row_order(shop, model):
    result = shop.predict(model, "cases")
    assert "amount" not in result.sql
    frame = result.df()
    assert list(frame) == [*CASES, "prediction", "leaf", "probability"]
    assert list(frame.customer_id) == list(CASES.customer_id)
    assert_predicts_target(frame)


def test_other_operations_read_the_related_table(shop, model):
    assert shop.evaluate(model, CASES).accuracy == 1
    assert shop.refresh(model, "cases").nodes[1].row_count == model.nodes[1].row_count
    assert shop.drift(model, "cases").df().psi[0] == pytest.approx(0, abs=1e-6)
    shop.explain(model, "cases").to_table("explained")
    for rule in model.rules().itertuples():
        assert shop.engine.fetch_all(f"SELECT count(*) FROM explained WHERE {rule.where}") == [(rule.rows,)]


def test_related_names_other_rows(shop, model):
    assert shop.predict(model, "cases", related={"orders": ORDERS.iloc[:0]}).df().prediction.all()
    with pytest.raises(SqltreeError, match="no related table 'order'"):
        shop.predict(model, "cases", related={"order": "orders"})
    with pytest.raises(SqltreeError, match="temporary data"):
        shop.predict(model, "cases", related={"orders": ORDERS}).to_view("scores")


def test_query_source_stays_out_of_the_json(shop):
    trained = train_declared(shop, "SELECT * FROM orders WHERE channel <> 'secret'")
    assert "secret" not in trained.to_json()
    assert shop.replay(trained, "cases").features == trained.features
    with pytest.raises(SqltreeError, match="related="):
        shop.predict(sqltree.Model.from_json(trained.to_json()), "cases")
    shop.save("unnamed", trained)
    assert_predicts_target(shop.sql("FROM unnamed_predict('cases', orders := 'orders')").df())
    with pytest.raises(SqltreeError, match="orders :="):
        shop.sql("FROM unnamed_predict('cases')").df()


def test_cases_without_a_date_are_scored_as_of_now(shop, model):
    customers = pd.DataFrame({"customer_id": [1, 2]})
    times = pd.Timestamp.now() + pd.to_timedelta([-2, -3, -2, 2], unit="D")
    orders = pd.DataFrame({"customer_id": [1, 1, 2, 2], "ordered_at": times})
    assert list(shop.predict(model, customers, related={"orders": orders}).df().prediction) == [False, True]
    with pytest.raises(SqltreeError, match=r"no column 'as_of'.*no recent row"):
        shop.predict(model, customers)
    with pytest.raises(SqltreeError, match=r"no column 'as_of'.*what happened after"):
        shop.evaluate(model, CASES.drop(columns="as_of"), related={"orders": orders})


def test_cross_validation_tuning_and_validation_derive_features(shop):
    options = {
        "date": "as_of",
        "related": {"orders": Related("orders", "customer_id", "ordered_at", AGGREGATES)},
    }
    assert shop.cross_validate("cases", "lapsed", k=2, prune="none", **options).accuracy == 1
    search = shop.tune("cases", "lapsed", space={"max_depth": [1]}, validation=CASES, **options)
    assert RECENT_COUNT in str(search.model)
    assert shop.rank_features("cases", "lapsed", **options).feature[0] == RECENT_COUNT


@pytest.mark.parametrize(
    ("related", "options", "message"),
    [
        (Related("orders", "customer_id"), {"date": "as_of"}, "has 'ordered_at', so a case could see"),
        (Related("orders", "customer_id"), {}, "time='ordered_at' and date='as_of'"),
        (Related("SELECT customer_id, 2024 AS yearID FROM orders", "customer_id"), {}, "has 'yearID'"),
        (Related("SELECT customer_id, '2024-01-31' AS d FROM orders", "customer_id"), {}, "has 'd'"),
        (Related("orders", "customer_id", "ordered_at"), {}, "each case needs a date"),
        (Related("orders", "customer_id", "order_id"), {"date": "as_of"}, "or both integer periods"),
        (Related("orders", {"customer_id": "channel"}, False), {}, "cannot be joined"),
        (Related("FROM orders WHERE customer_id < 0", "customer_id", False), {}, "has no row in which"),
        (
            Related("orders", "customer_id", False, [Aggregate("sum", "channel")]),
            {},
            "needs a numeric column",
        ),
        (Related("orders", "customer_id", False), {"features": ["count(orders, x)"]}, "related feature"),
        ("orders", {}, "must be a sqltree.Related"),
    ],
)
def test_unsafe_or_invalid_declaration_is_refused(shop, related, options, message):
    with pytest.raises(SqltreeError, match=message):
        shop.train("cases", "lapsed", related={"orders": related}, **options)


def test_exports_without_a_join_say_what_to_use(model):
    for export in (
        model.to_sql,
        model.to_pmml,
        lambda: model.predict_row({}),
        lambda: model.to_sql_script("t"),
    ):
        with pytest.raises(SqltreeError, match=r"cannot hold a join\. Use predict"):
            export()


def test_damaged_derivation_is_refused(model):
    document = json.loads(model.to_json())
    derivation = next(each["derivation"] for each in document["features"] if each["name"] == RECENT_COUNT)
    derivation["window"] = "1; DROP TABLE orders"
    with pytest.raises(SqltreeError, match="damaged"):
        sqltree.Model.from_json(json.dumps(document))


def test_views_dbt_and_saved_functions_score_on_every_engine(any_engine_db):
    import jinja2

    db, dialect_name = any_engine_db, any_engine_db.engine.dialect.name
    create_tables(db)
    trained = train_declared(db, guide={"column": "count(orders where channel = '{{ shop }}')", "at": 3})
    assert_predicts_target(db.predict(trained, "cases").df())
    template = jinja2.Template(trained.to_dbt("snapshots", dialect_name, related={"orders": "stg_orders"}))
    frame = db.engine.fetch_df(
        template.render(ref={"snapshots": "cases", "stg_orders": "orders"}.__getitem__)
    )
    assert list(frame) == [*CASES, "prediction", "leaf", "probability"]
    assert_predicts_target(frame)

    db.save("lapse", trained)
    if dialect_name == "spark":
        with pytest.raises(SqltreeError, match="a view of predict"):
            db.engine.fetch_all(
                "SELECT * FROM sqltree_catalog.lapse_predict(customer_id => 1, as_of => NULL)"
            )
    else:
        schema = "sqltree_catalog." if dialect_name == "postgres" else ""
        from_clause = f"cases AS t, {schema}lapse_predict(t)" if schema else "lapse_predict('cases')"
        assert_predicts_target(db.engine.fetch_df(f"SELECT * FROM {from_clause}"))
        with pytest.raises(SqltreeError, match="Use the table function lapse_predict"):
            db.engine.fetch_all(f"SELECT {schema}lapse_prediction(t) FROM cases AS t")
    db.drop("lapse")
    db.sql("DROP TABLE orders; DROP TABLE cases")


def test_command_line_trains_and_scores_files(workdir):
    CASES.to_csv("cases.csv", index=False)
    ORDERS.to_csv("orders.csv", index=False)
    declaration = {"source": "orders.csv", "on": "customer_id", "time": "ordered_at"}
    declaration["aggregates"] = [{"function": "count", "window": 30}]
    training_flags = ["--date", "as_of", "--prune", "none", "--related", json.dumps({"orders": declaration})]
    invoke_cli("train", "cases.csv", "--target", "lapsed", *training_flags, "--out", "model.json")
    invoke_cli("predict", "model.json", "cases.csv", "--related", "orders=orders.csv", "--out", "scores.csv")
    assert_predicts_target(pd.read_csv("scores.csv"))


def test_estimator_scores_after_pickling():
    related = {"orders": Related(ORDERS, "customer_id", "ordered_at", AGGREGATES)}
    inputs = CASES.drop(columns="lapsed")
    estimator = sqltree.TreeClassifier(date="as_of", related=related, prune="none").fit(inputs, CASES.lapsed)
    assert pickle.loads(pickle.dumps(estimator)).score(inputs, CASES.lapsed) == 1
    assert list(estimator.feature_importances_) == [0.5, 0.5]
