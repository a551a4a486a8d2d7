"""The weight validation that training, evaluation, drift and refitting share."""

import math

import pytest

from sqltree import SqltreeError
from sqltree.sources.weights import validate_weights

ROWS_WITH_NULL_WEIGHT = "FROM (VALUES (1, 'a', 2), (2, 'b', 1), (2, 'b', NULL)) v(x, y, w)"


@pytest.mark.parametrize(("minimum", "maximum", "message"), [(-1.5, 2, "-1.5"), (0, math.inf, "inf")])
def test_invalid_weight_error_names_column_value_and_remedy(minimum, maximum, message):
    with pytest.raises(SqltreeError, match=f"'w' in the query holds {message}.* Remedy.$"):
        validate_weights("w", "the query", minimum, maximum, remedy="Remedy.")


def test_row_with_null_weight_is_left_out_by_every_verb(db):
    source = ROWS_WITH_NULL_WEIGHT
    model = db.train(source, "y", weight="w", weight_type="frequency", algorithm="id3")
    assert (model.root.class_counts, model.rows_left_out) == ((2, 1), {"the weight is NULL": 1})
    assert db.evaluate(model, source).rows_left_out == {"no weight": 1}
    assert db.refresh(model, source).root.class_counts == (2, 1)
    assert db.drift(model, source).df().psi.tolist() == [0]
