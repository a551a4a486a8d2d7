"""`explain`, `drift` and `refresh` on the server engines and on the command line."""

import pandas as pd

import sqltree
from tests.support.cli import run_command_line
from tests.support.engine_fixtures import create_table
from tests.support.markdown import extract_code_blocks
from tests.support.paths import ROOT
from tests.support.scoring_data import C45, CART, NEW_ROWS, TRAINING_ROWS, train_customer_model


def test_server_engine_matches_duckdb(db, server_db):
    create_table(server_db, "monitoring_training_rows", TRAINING_ROWS)
    create_table(server_db, "monitoring_new_rows", NEW_ROWS)
    stump_options = {"bins": 4, "prune": "none", "max_depth": 0, "guide": {"column": "income", "at": 47.25}}
    server_stump = train_customer_model(server_db, "bad", "monitoring_training_rows", **stump_options)
    assert server_stump.tree == train_customer_model(db, "bad", **stump_options).tree
    assert server_stump.distributions.features.keys() == {"income"}
    fractional_tree = train_customer_model(db, "band", **C45)
    forest = train_customer_model(db, "spend", algorithm="forest", n_trees=2)
    surrogate_tree = train_customer_model(db, "bad", **CART)

    def iter_results(session, baseline, source):
        for model in (fractional_tree, forest, surrogate_tree):
            explained = session.explain(model, source, reasons=2).df()
            yield explained.sort_values("spend").iloc[:, NEW_ROWS.shape[1] :]
        yield session.drift(fractional_tree, source, "day").df().astype({"period": "datetime64[ns]"})
        yield session.drift(forest, source, baseline=baseline, by_leaf=True).df()
        calibrated_forest = session.calibrate(forest, source)
        yield session.predict(calibrated_forest, source, interval=0.8).df().sort_values("spend").iloc[:, -2:]
        yield pd.DataFrame(
            [node.class_counts for node in session.refresh(fractional_tree, source).tree.nodes]
        )

    def normalize_frame(frame):
        return frame.reset_index(drop=True).astype(object).fillna(-1).infer_objects()

    for actual, expected in zip(
        iter_results(server_db, "monitoring_training_rows", "monitoring_new_rows"),
        iter_results(db, TRAINING_ROWS, NEW_ROWS),
        strict=True,
    ):
        pd.testing.assert_frame_equal(normalize_frame(actual), normalize_frame(expected), check_dtype=False)


def test_documented_monitoring_commands_write_expected_files(workdir):
    for line in extract_code_blocks(ROOT / "docs" / "monitoring.md", "sh")[0].strip().splitlines():
        run_command_line(line)
    assert list(pd.read_csv("why.csv").filter(like="reason_")) == ["reason_1", "reason_2"]
    assert pd.read_csv("drift.csv").rows.tolist() == [110, 114, 120]
    assert sqltree.Model.from_json((workdir / "fresh.json").read_text()).root.row_count == 117
