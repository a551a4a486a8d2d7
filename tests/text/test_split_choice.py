"""A node's description says why its split was chosen, and why C4.5 ruled other features out."""

import pytest

import sqltree
from sqltree.text.node import format_candidate_frame

ROWS = """SELECT i % 8 AS k, 'v' || i % 8 AS many, i = 0 OR i = 8 OR i = 16 OR i = 24 AS rare, i = 1 AS single,
(i * 7) % 5 AS noise, (i % 8 < 4) <> (i % 5 = 1) AS y FROM range(80) t(i)"""


def test_c45_lists_each_excluded_feature_with_its_reason(db):
    model = db.train(ROWS, "y", algorithm="c45", features=["many", "rare", "single", "k"], prune="none")
    reloaded = sqltree.Model.from_json(model.to_json())
    assert reloaded.root.ruled_out == model.root.ruled_out
    description = reloaded.describe_node(0)
    assert "among the splits with at least the average gain" in description
    assert "rare: its gain is below the average" in description
    assert "single: no split gives two branches enough rows" in description
    candidates = db.candidates(model, ROWS)
    reasons = candidates.set_index("column")["ruled_out"].dropna()
    assert {f"  {name}: {reason}" for name, reason in reasons.items()} == set(
        description.partition("Ruled out:\n")[2].splitlines()
    )
    assert "(ruled out: no split gives two branches enough rows)" in format_candidate_frame(candidates)
    assert "many: it does not vary here" in db.train(
        ROWS, "y", algorithm="c45", features=["many", "noise"], prune="none"
    ).describe_node(1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"algorithm": "cart"}, "it has the highest gain."),
        ({"algorithm": "chaid", "min_split": 4, "min_leaf": 2}, "lowest p-value"),
        ({"algorithm": "cls"}, "first column"),
        ({"guide": {"column": "rare"}, "min_leaf": 1}, "forced by hand"),
    ],
)
def test_description_gives_the_reason_for_the_choice(db, options, reason):
    model = db.train(ROWS, "y", features=["rare", "many"], max_depth=1, **options)
    assert reason in model.describe_node(0)
