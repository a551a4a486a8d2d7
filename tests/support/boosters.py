"""Training rows for LightGBM and XGBoost, and comparison of an imported model with its library."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from sqltree.model.split import Interval

ROW_COUNT = 400


def make_training_rows():
    """Return a frame with each kind of column that the libraries accept, and a positive target that depends on all."""
    generator = np.random.default_rng(0)

    def draw_values(values):
        return generator.choice(values, ROW_COUNT)

    frame = pd.DataFrame(
        {
            "x": generator.normal(size=ROW_COUNT),
            "sparse": generator.normal(size=ROW_COUNT) * draw_values([0, 1, 1, 1, np.nan]),
            "count": draw_values(range(-3, 9)),
            "city": pd.Categorical(draw_values(["Zürich", "it's", "a", "b", None])),
            "store": pd.Categorical(draw_values([10, 20, 30, 40])),
            "size": pd.Categorical(draw_values(["S", "M", "L"]), ["S", "M", "L"], ordered=True),
            "flag": draw_values([False, True]),
        }
    )
    effects = [
        frame["x"].abs(),
        frame["sparse"].fillna(3).replace(0, -2).abs(),
        frame["count"] > 2,
        frame["city"].isin(["Zürich", "b"]) | frame["city"].isna(),
        frame["store"] == 20,
        frame["size"] > "S",
        frame["flag"],
    ]
    return frame, 0.1 + sum(effect.astype(float) for effect in effects)


def add_boundary_rows(frame, model):
    """Return `frame` followed by copies of its rows with each threshold of `model`, the doubles and float32 values
    next to it, and missing values.
    """
    values_by_name = {}
    for condition in model.body.conditions:
        if isinstance(condition, Interval):
            values = values_by_name.setdefault(condition.feature.name, {0.0, np.nan})
            for bound in (condition.low, condition.high):
                if bound and abs(bound.value) < 1e30:
                    for value in (np.float64(bound.value), np.float32(bound.value)):
                        values.update(
                            map(float, [value, np.nextafter(value, np.inf), np.nextafter(value, -np.inf)])
                        )
    frame = frame.astype(dict.fromkeys(values_by_name, float))
    copies = [
        frame.sample(5 * len(values), replace=True, random_state=0).assign(**{name: 5 * list(values)})
        for name, values in values_by_name.items()
    ]
    return pd.concat([frame, *copies], ignore_index=True)


def predict_values(db, model, source):
    """Return a regression model's predictions, or a classifier's probabilities with one column for each class."""
    if model.target.is_regression:
        return db.predict(model, source).df()["prediction"].to_numpy()
    return db.predict(model, source, probabilities=True).df().filter(like="probability_").to_numpy()


def assert_same_predictions(db, model, frame, predict):
    """Assert that `model` agrees with the library's function `predict` on `frame` and at every threshold."""
    rows = add_boundary_rows(frame, model)
    actual, expected = predict_values(db, model, rows), predict(rows)
    assert_allclose(actual[:, 1] if actual.ndim > expected.ndim else actual, expected, rtol=1e-6, atol=1e-6)
