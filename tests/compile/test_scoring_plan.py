"""Every form of `ScoringPlan` gives the same outputs."""

import pandas as pd
import pytest

from sqltree import SqltreeError
from sqltree.compile.predicates import resolve_by_name
from sqltree.compile.scoring_plan import plan_expressions, plan_normalized_inputs, plan_query
from tests.support.engine_fixtures import create_table
from tests.support.scoring_data import (
    BOOSTING,
    C45,
    CART,
    FOREST,
    NEW_ROWS,
    format_options_id,
    get_customer_model,
)


@pytest.mark.parametrize("options", [CART, C45, {"rules": True}, FOREST, BOOSTING], ids=format_options_id)
def test_all_plan_forms_give_equal_outputs(db, options):
    create_table(db, "customers", NEW_ROWS)
    model, dialect = get_customer_model("band", max_depth=2, **options), db.engine.dialect

    def fetch_outputs(plan):
        outputs = plan.compile_outputs(probabilities=True) | {"all": plan.compile_probability_list()}
        return db.engine.fetch_df(plan.build_query("customers", ["spend"], outputs))

    inline_plan = plan_expressions(model, dialect)
    assert inline_plan.internal_columns == []
    expected = fetch_outputs(inline_plan)
    assert tuple(expected)[1 : 1 + len(inline_plan.output_names)] == inline_plan.output_names
    for plan in (
        plan_query(model, dialect),
        plan_query(model, dialect, with_leaf_columns=True),
        plan_normalized_inputs(model, dialect, resolve_by_name, "internal_"),
    ):
        assert plan.internal_columns
        pd.testing.assert_frame_equal(fetch_outputs(plan), expected)


def test_plan_can_build_several_queries(db):
    plan = plan_query(get_customer_model("bad", **FOREST), db.engine.dialect)
    assert plan.build_from_clause("customers") == plan.build_from_clause("customers")
    assert plan.output_sql == plan.render_outputs()


def test_plan_rejects_outputs_that_model_lacks(db):
    plan = plan_query(get_customer_model("spend", **FOREST), db.engine.dialect)
    assert plan.output_names == ("prediction",)
    with pytest.raises(SqltreeError, match="no one leaf"):
        plan.compile_leaf()
    with pytest.raises(SqltreeError, match="no probabilities"):
        plan.compile_outputs(probabilities=True)
