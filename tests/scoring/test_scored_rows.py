import pytest

from sqltree.scoring.scored_rows import ScoredRows
from sqltree.sources.resolution import open_source
from tests.support.scoring_data import C45, NEW_ROWS, get_customer_model


@pytest.mark.parametrize("expand", [False, True])
def test_expanding_fractional_rows_preserves_counts_and_weighted_sums(db, expand):
    model, frame = get_customer_model("bad", **C45), NEW_ROWS.assign(w=NEW_ROWS.index % 3)
    with open_source(db.engine, frame) as source:
        with db.trace() as statements:
            rows = ScoredRows(db.engine, model, source, "W", expand_fractional_rows=expand)
        assert (statements, rows.weight_name, rows.has_outputs_by_leaf) == ([], "w", False)
        aggregates = [
            rows.build_row_count(),
            rows.build_weighted_count(),
            rows.build_weighted_count("channel"),
            rows.build_weighted_sum(rows.target_sql),
        ]
        [(joined_count, *totals)] = db.engine.fetch_all(
            f"SELECT count(*), {', '.join(aggregates)} FROM {rows.from_clause}"
        )
    assert (joined_count > len(frame)) == expand
    assert totals == pytest.approx(
        [len(frame), frame.w.sum(), frame.w[frame.channel.notna()].sum(), frame.w @ frame.bad]
    )
