"""The option `by`: one tree per group."""

import numpy as np
import pytest

from tests.support.ensemble_data import make_frame, predict_frame


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("regression", {"algorithm": "cart"}),
        ("multiclass", {"algorithm": "cart", "cp": 0.03}),
        ("binary", {"algorithm": "c45"}),
    ],
)
def test_group_subtree_equals_separately_trained_tree(db, task, options):
    rows = make_frame(task)
    rows.loc[rows.region == "west", "region"] = None
    model = db.train(rows, "y", by="REGION", max_depth=2, **options)
    assert model.options["by"] == "region"
    for child, (_, group_rows) in zip(
        model.tree.get_children(model.root), rows.groupby("region", dropna=False), strict=True
    ):
        group_model = db.train(group_rows, "y", exclude=["region"], max_depth=2, **options)
        assert child.row_count == len(group_rows)
        assert predict_frame(db, model, group_rows) == pytest.approx(
            predict_frame(db, group_model, group_rows)
        )
    assert predict_frame(db, model, rows[:1].assign(region="south"))[0] == model.get_prediction(model.root)


@pytest.mark.parametrize(
    "options", [{}, {"prune": "reduced_error"}, {"algorithm": "cart", "prune": "one_se"}]
)
def test_groups_are_pruned_independently(db, options):
    rows = make_frame("regression")
    is_noise = rows.region == "east"
    rows.loc[is_noise, "y"] = np.random.default_rng(0).normal(0, 1000, is_noise.sum())
    rows.loc[0, "region"] = "lonely"
    tree = db.train(rows, "y", by="region", max_depth=3, **options).tree
    leaf_counts = dict.fromkeys(rows.region, 0)
    for leaf in tree.leaves:
        split, branch = tree.get_path(leaf)[0]
        leaf_counts[split.branches[branch].values[0]] += 1
    assert leaf_counts["east"] <= 2 < 4 <= leaf_counts["west"]


def test_group_without_validation_rows_is_reported(db):
    rows = make_frame("binary")
    model = db.train(rows, "y", by="region", max_depth=1, validation=rows[rows.region != "east"])
    assert [bool(child.children) for child in model.tree.get_children(model.root)] == [False, True, True]
    assert "lack 1 of the 3 groups of 'region'" in model.notes[0]


def test_statement_count_is_independent_of_group_count(db):
    def count_statements(group_count):
        rows = make_frame("binary").assign(region=np.arange(300) % group_count)
        with db.engine.trace_statements() as trace:
            model = db.train(rows, "y", by="region", prune="none", max_depth=2)
        assert len(model.root.children) == group_count
        return len(trace)

    assert count_statements(20) <= count_statements(2) + 2
