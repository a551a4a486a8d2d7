"""The objectives and boosting losses: their SQL and NumPy formulas against direct computations on rows."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from pytest import approx

from sqltree.learn.objectives import (
    Classification,
    ScoreColumns,
    SecondOrderLoss,
    SquaredError,
    compute_quantization_step,
    quantize_sql,
)
from sqltree.model.ensemble import Link
from sqltree.model.schema import DataType, Target
from sqltree.sql.dialects import EMBEDDED_DIALECT

STEP = compute_quantization_step(1000)
SQUARED_ERROR = SquaredError(center=3.0, weight_step=STEP, sum_steps=(STEP,), square_steps=(STEP,))


def run_query(query, **columns):
    """Run `query` on a table `input_rows` of `columns`, and return the result's columns as a 2-D array."""
    with duckdb.connect() as connection:
        connection.register("input_rows", pd.DataFrame(columns))
        return np.array(connection.sql(query).fetchall(), dtype=float).T


def test_quantized_sums_are_independent_of_order():
    values = np.random.default_rng(0).random(1000)
    [quantized] = run_query(f"SELECT {quantize_sql('x', STEP, EMBEDDED_DIALECT)} FROM input_rows", x=values)
    assert quantized == approx(values, abs=STEP / 2)
    assert np.cumsum(quantized)[-1] == np.cumsum(np.sort(quantized))[-1]


def test_squared_error_statistics_give_weighted_mean_and_deviance():
    y, w = np.array([1.5, 2.0, 7.25]), np.array([1.0, 0.5, 2.0])
    expressions = SQUARED_ERROR.compile_row_statistics("y", "w", EMBEDDED_DIALECT)
    stats = run_query(f"SELECT {', '.join(expressions)} FROM input_rows", y=y, w=w).sum(axis=1)
    mean = np.average(y, weights=w)
    assert len(stats) == SQUARED_ERROR.stat_count
    assert SQUARED_ERROR.compute_response(stats) + SQUARED_ERROR.center == approx(mean)
    assert SQUARED_ERROR.compute_impurity(stats) == approx(w @ (y - mean) ** 2)
    assert SQUARED_ERROR.compute_validation_loss(np.array([1.0]), stats) == approx(w @ (y - 4) ** 2)


@pytest.mark.parametrize(("criterion", "expected"), [("gini", 3.0), ("entropy", 8 * 0.811278)])
def test_classification_impurity_is_summed_over_rows(criterion, expected):
    counts = np.array([6.0, 2.0])
    target = Target("y", DataType.INTEGER, "INTEGER", (0, 1))
    objective = Classification(2, STEP).configure_for_training(target, counts, criterion)
    assert objective.compute_impurity(counts) == approx(expected)
    assert objective.compute_leaf_value(counts) == approx([0.75, 0.25])
    assert objective.compute_risk(counts) == 2


def test_second_order_loss_gives_regularized_newton_step():
    objective = SecondOrderLoss(STEP, STEP, STEP, l2=1.0, dispersion=1.0)
    stats = np.array([10.0, 6.0, 2.0])
    assert objective.compute_response(stats) == 2
    assert objective.compute_split_cost(stats, np.zeros(())) == -12


@pytest.mark.parametrize(
    ("objective", "link", "factor"),
    [
        (SQUARED_ERROR, Link.IDENTITY, 2),
        (Classification(2, STEP), Link.LOGISTIC, 1),
        (Classification(3, STEP), Link.SOFTMAX, 1),
    ],
)
def test_boosting_gradient_matches_finite_difference(objective, link, factor):
    """`factor` is 2 for squared error, whose derivatives are those of half the loss."""
    loss = objective.create_boosting_loss()
    columns = ScoreColumns("y", "k", "score", "prediction")
    scored = loss.compile_predictions(
        "SELECT * FROM input_rows", columns, "y, k, score", "y", EMBEDDED_DIALECT
    )
    derivatives = loss.compile_derivatives(columns, EMBEDDED_DIALECT)
    query = f"SELECT {derivatives.loss}, {derivatives.negative_gradient} FROM ({scored}) ORDER BY k"
    scores, offset = np.array([0.3, -0.2, 0.9])[: loss.score_count], 1e-6
    losses, negative_gradients = run_query(query, y=1, k=range(len(scores)), score=scores)
    assert loss.link is link
    for index, shift in enumerate(np.eye(len(scores)) * offset):
        shifted_losses, _ = run_query(query, y=1, k=range(len(scores)), score=scores + shift)
        slope = (shifted_losses.sum() - losses.sum()) / offset
        assert factor * negative_gradients[index] == approx(-slope, abs=1e-5)
