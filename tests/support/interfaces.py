"""Tables with a known best tree, and a fixture that trains a data frame through each public interface."""

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree.model.schema import format_value

FEATURE_NAMES = list("abcde")


def make_base_table(seed, row_count=1500):
    """Return five normal features and `y`. P(y = 1) is 0.45 where `a > 0`, else 0.15: the best log loss is 0.56."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, len(FEATURE_NAMES))), columns=FEATURE_NAMES)
    return frame.assign(y=(rng.random(row_count) < np.where(frame.a > 0, 0.45, 0.15)).astype(int))


def make_customer_panel(seed, customer_count=400, month_count=10):
    """Return a base table of customers, each repeated for every `month` under its `customer_id`."""
    customers = make_base_table(seed, customer_count).assign(customer_id=np.arange(customer_count))
    return customers.merge(pd.DataFrame({"month": np.arange(month_count)}), how="cross")


def compute_log_loss(model, frame):
    """Return the log loss of `model` on the unweighted rows of `frame`."""
    with sqltree.connect() as db:
        return db.evaluate(model, frame, weight=False).log_loss


def train_with_session(frame, target, **options):
    with sqltree.connect() as db:
        return db.train(frame, target, **options)


def train_with_estimator(frame, target, **options):
    """Fit an estimator, passing the column of the option `weight` as `sample_weight`."""
    from sqltree.estimators import TreeClassifier, TreeRegressor

    task = options.pop("task", "regression" if frame[target].dtype.kind == "f" else "classification")
    weight = options.pop("weight", None)
    estimator = (TreeRegressor if task == "regression" else TreeClassifier)(**options)
    features = frame.drop(columns=[target, weight] if weight else [target])
    return estimator.fit(features, frame[target], sample_weight=frame[weight] if weight else None).model_


def train_with_mining_statement(frame, target, **options):
    algorithm = options.pop("algorithm", "auto")
    parameters = ", ".join(f"{name} = {format_parameter(value)}" for name, value in options.items())
    using_clause = f"USING {algorithm} ({parameters})" if parameters else f"USING {algorithm}"
    with sqltree.connect() as db:
        db.engine.register("training_rows", frame)
        db.sql(f'CREATE MINING MODEL m PREDICT "{target}" {using_clause} AS SELECT * FROM training_rows')
        return db.load("m")


def format_parameter(value):
    """Return an option's `value` in the syntax of a USING clause."""
    if isinstance(value, dict):
        pairs = (f"{format_parameter(key)}: {format_parameter(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(format_parameter, value))})"
    return "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else format_value(value)


@pytest.fixture(
    params=[train_with_session, train_with_estimator, train_with_mining_statement],
    ids=["session", "estimator", "dmx"],
)
def train_frame(request):
    """A function of `(frame, target, **options)` that returns the `Model` which one interface trains."""
    return request.param
