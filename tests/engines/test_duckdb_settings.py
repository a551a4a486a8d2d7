"""Results do not depend on the settings of the caller's DuckDB connection."""

import duckdb

import sqltree

SETTINGS = {
    "default_order": "DESC",
    "default_null_order": "NULLS_FIRST",
    "integer_division": True,
    "ieee_floating_point_ops": False,
    "default_collation": "nocase",
    "preserve_identifier_case": False,
    "disable_timestamptz_casts": True,
    "errors_as_json": True,
    "explain_output": "all",
    "python_enable_replacements": False,
    "lock_configuration": True,
}
TABLE_SQL = """
CREATE TABLE loans AS SELECT
  CAST(hash(i, 1) % 700 * 0.1 AS DECIMAL(5, 1)) AS "Rate", if(i % 9 = 0, NULL, hash(i, 2) % 50) AS age,
  ['a', 'A', 'b'][CAST(hash(i, 3) % 3 + 1 AS INT)] AS grade, DATE '2024-01-01' + CAST(i % 90 AS INT) AS day,
  if(("Rate" > 30) <> (hash(i, 4) % 9 = 0) OR encode(grade) = 'A', 'bad', 'good') AS status, "Rate" * 2 + i % 7 AS loss
FROM range(150) t(i)"""


def run_calls(settings, csv_path):
    """Return the outputs of several API calls on a connection with `settings`, by the name of the call."""
    with duckdb.connect() as connection:
        connection.execute(f"{TABLE_SQL}; COPY loans TO '{csv_path}'")
        for name, value in settings.items():
            connection.execute(f"SET GLOBAL {name} = '{value}'")
        db = sqltree.connect(connection)
        tree = db.train("loans", "status", exclude=["loss", "day"], max_depth=2)
        boosting = db.train(
            "loans", "loss", algorithm="boosting", n_trees=2, max_depth=2, row_sample=0.5, date="day"
        )
        db.save("risk", tree)
        db.save("severity", boosting)
        results = {
            "split_by_date": db.split("loans", date="day")[1],
            "split": db.split("loans", stratify="status")[1],
            "csv": db.predict(tree, csv_path),
            "explain": db.explain(tree, "loans"),
            "drift": db.drift(tree, "loans", "day"),
            "saved_function": db.sql("FROM severity_predict('loans')"),
            "content": db.sql("SELECT * FROM risk.CONTENT"),
            "histogram": db.sql("SELECT PredictHistogram(status) FROM risk NATURAL PREDICTION JOIN loans"),
        }
        return {
            "tree": tree.to_json(),
            "boosting": boosting.to_json(),
            "evaluate": str(db.evaluate(tree, "loans")),
            "list": db.list()["name"].tolist(),
            "drift_periods": results["drift"].df()["period"].tolist(),
            **{
                name: sorted(result.df().to_csv(header=False, index=False).splitlines())
                for name, result in results.items()
            },
        }


def test_outputs_are_equal_under_unusual_settings(tmp_path):
    expected = run_calls({}, tmp_path / "loans.csv")
    actual = run_calls(SETTINGS, tmp_path / "loans.csv")
    assert [name for name in expected if actual[name] != expected[name]] == []
