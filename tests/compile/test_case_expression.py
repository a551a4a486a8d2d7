import pytest


def test_fractional_tree_with_long_lists_and_newlines_renders_alike_when_pretty_printed(db):
    db.engine.fetch_all(
        "CREATE TABLE t AS SELECT CASE WHEN i % 11 > 0 THEN 'a' || chr(10) || i % 40 END AS c, "
        "'b' || chr(10) || i % 40 % 3 AS y FROM range(2000) r(i)"
    )
    model = db.train("t", "y", algorithm="assistant")
    db.engine.fetch_all("INSERT INTO t VALUES ('unseen', NULL)")
    compact_rows, pretty_rows = (
        db.engine.fetch_all(f"SELECT {model.to_sql(pretty=pretty)}, c, y FROM t") for pretty in (False, True)
    )
    assert compact_rows == pretty_rows
    assert all(predicted == y for predicted, c, y in compact_rows if c and y)
    total = " + ".join(model.to_sql("probability", label) for label in model.target.classes)
    [(minimum, maximum)] = db.engine.fetch_all(f"SELECT min({total}), max({total}) FROM t")
    assert (minimum, maximum) == pytest.approx((1, 1))
