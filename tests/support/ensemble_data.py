"""A synthetic table and small option sets for the tests of ensembles and of the option `by`."""

import numpy as np
import pandas as pd

FOREST = {"algorithm": "forest", "n_trees": 4, "max_depth": 4}
BOOSTING = {"algorithm": "boosting", "n_trees": 2, "max_depth": 2, "learning_rate": 0.5}


def make_frame(task, row_count=300, seed=0):
    """Return a frame whose target `y` is for the `task` "regression", "binary" or "multiclass".

    The target depends on `x`, `word` and `region`. `z` is noise, with missing values.
    """
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count)).round(2)
    word, region = rng.integers(7, size=row_count), rng.integers(3, size=row_count)
    signal = x * np.where(region == 1, -2, 2) + x + word % 2 + rng.normal(size=row_count) / 2
    targets = {
        "regression": signal + 50 * region,
        "binary": signal > 0,
        "multiclass": np.digitize(signal, [-1, 1]).astype(str),
    }
    return pd.DataFrame(
        {
            "x": x,
            "z": np.where(z > 1, np.nan, z),
            "word": [f"w{index}" for index in word],
            "region": np.array(["east", "north", "west"])[region],
            "y": targets[task],
        }
    )


def compute_loss(db, model, source):
    """Return the mean squared error or the log loss of `model` on `source`."""
    scored = db.predict(model, source, probabilities=not model.target.is_regression).df()
    if model.target.is_regression:
        return np.mean((scored.y - scored.prediction) ** 2)
    probabilities = scored.filter(like="probability_").to_numpy()
    return -np.mean(np.log(probabilities[np.arange(len(scored)), scored.y.map(model.target.classes.index)]))


def predict_frame(db, model, frame):
    """Return the predictions for `frame` as an array, in the order of its index."""
    return db.predict(model, frame.reset_index()).df().sort_values("index").prediction.to_numpy()
