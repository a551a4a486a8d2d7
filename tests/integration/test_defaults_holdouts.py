"""With no option, `split`, `cross_validate` and the mining statements never put one observation on both sides."""

import numpy as np
import pandas as pd
import pytest

from tests.support.dmx import fetch_rows
from tests.support.interfaces import make_base_table, make_customer_panel

# An unpruned tree recalls every row that it has seen, so any leak shows in its score.
MEMORIZING = {"algorithm": "cart", "prune": "none", "min_leaf": 1, "min_split": 2, "max_depth": 10}


def make_noise(seed, row_count):
    return make_base_table(seed, row_count).assign(
        y=np.random.default_rng(seed + 1).integers(0, 2, row_count)
    )


def test_survey_weights_keep_rows_whole(db):
    survey = make_noise(201, 200).assign(w=np.random.default_rng(203).integers(500, 3000, 200))
    train, test = (result.df() for result in db.split(survey, weight="w"))
    assert (len(train), len(test), train.w.sum() + test.w.sum()) == (150, 50, survey.w.sum())
    assert set(db.split(survey.assign(w=survey.w / 7), weight="w")[1].df().a) == set(test.a)
    assert db.cross_validate(survey, "y", 2, weight="w", **MEMORIZING).auc < 0.62


def test_rating_cells_weighted_by_exposure_have_no_skill(db):
    rng = np.random.default_rng(204)
    cells = pd.DataFrame(np.indices((4, 4, 4)).reshape(3, -1).T, columns=list("abc"))
    cells = cells.assign(y=rng.normal(size=64), exposure=rng.integers(100, 5000, 64))
    assert db.cross_validate(cells, "y", 2, weight="exposure").r2 <= 0


@pytest.mark.parametrize("options", [{}, {"stratify": "y"}])
def test_split_keeps_copies_together(any_engine_db, options):
    copies = pd.concat([make_noise(205, 300)] * 4).assign(number=range(1200))
    train, test = (result.df() for result in any_engine_db.split(copies, **options))
    assert len(test) == 300
    assert set(train.a).isdisjoint(test.a)


def test_split_keeps_customers_together_unless_key_is_false(db):
    panel = make_customer_panel(206, 100, 4)
    train, test = (set(result.df().customer_id) for result in db.split(panel))
    assert (len(train), len(test)) == (75, 25)
    assert db.split(panel, key=False)[1].df().customer_id.nunique() > 50


def test_rows_without_key_are_assigned_independently(db):
    source = "SELECT i, CASE WHEN i < 200 THEN i % 50 END AS k FROM range(400) t(i)"
    assert 25 < db.split(source, key="k")[1].df().k.isna().sum() < 75


def test_cross_validation_holds_out_customers(db):
    panel = (
        make_noise(207, 150)
        .assign(customer_id=range(150))
        .merge(pd.DataFrame({"month": range(4)}), how="cross")
    )
    result = db.cross_validate(panel, "y", 2, exclude=["customer_id"], **MEMORIZING)
    assert result.auc < 0.65
    assert "values of 'customer_id' that it does not train on" in str(result)


def test_mining_structure_holds_out_customers(any_engine_db):
    db = any_engine_db
    db.engine.register("panel", make_customer_panel(208, 100, 4)[["customer_id", "month", "a", "b", "y"]])
    db.sql("""
        CREATE MINING STRUCTURE s (customer_id LONG KEY, month LONG CONTINUOUS, a DOUBLE CONTINUOUS,
            b DOUBLE CONTINUOUS, y LONG DISCRETE) WITH HOLDOUT (30 PERCENT);
        ALTER MINING STRUCTURE s ADD MINING MODEL m (customer_id, month, a, b, y PREDICT)
            USING cart (prune = 'none', max_depth = 1, surrogates = 0) WITH DRILLTHROUGH;
        INSERT INTO s (customer_id, month, a, b, y) SELECT * FROM panel""")
    test_cases = fetch_rows(db, "SELECT customer_id FROM m.CASES WHERE IsTestCase()")
    assert (len(test_cases), len(set(test_cases))) == (120, 30)
    results = db.sql("CALL SystemGetCrossValidationResults(s, 2, 202, 'y')").df()
    assert set(results["PartitionSize"]) == {100}


def test_mining_statements_follow_key_parameter_and_divide_frequencies(db):
    db.sql("""
        CREATE MINING STRUCTURE s (k LONG DISCRETE, x LONG CONTINUOUS, y LONG DISCRETE) WITH HOLDOUT (25 PERCENT);
        ALTER MINING STRUCTURE s ADD MINING MODEL m (k AS entity, x, y PREDICT) USING cart (key = 'entity', max_depth = 0)
            WITH DRILLTHROUGH;
        INSERT INTO s (k, x, y) SELECT i % 8, i, i % 3 FROM range(80) t(i);
        CREATE MINING MODEL counted (g TEXT DISCRETE, y LONG DISCRETE PREDICT, n LONG CONTINUOUS) USING cart (weight = 'n');
        INSERT INTO counted (g, y, n) VALUES ('p', 0, 900), ('p', 1, 100), ('q', 0, 200), ('q', 1, 800)""")
    assert len(set(fetch_rows(db, "SELECT entity FROM m.CASES WHERE IsTestCase()"))) == 2
    results = db.sql("CALL SystemGetCrossValidationResults(counted_Structure, 2, 0, 'y')").df()
    assert results["Value"][results["Measure"] == "Pass"].sum() == 1700
