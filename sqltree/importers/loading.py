"""Importing a LightGBM or XGBoost model from a booster, a scikit-learn estimator or a saved file."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sqltree.errors import SqltreeError
from sqltree.gc_tuning import raise_gc_threshold
from sqltree.importers.booster import build_model
from sqltree.importers.columns import FeatureColumns
from sqltree.importers.lightgbm import is_lightgbm_file, read_lightgbm
from sqltree.importers.xgboost import is_xgboost_file, read_xgboost
from sqltree.model.model_data import ModelData
from sqltree.model.schema import Value


@raise_gc_threshold()
def import_lightgbm(
    model: Any, target_name: str, classes: Iterable[Value] | None, features: FeatureColumns
) -> ModelData:
    """Return the LightGBM `model`: a Booster, an estimator, or the path or bytes of a file."""
    _check_fitted(model)
    booster = getattr(model, "booster_", model)
    content = booster.model_to_string().encode() if hasattr(booster, "model_to_string") else _read_file(model)
    if not is_lightgbm_file(content):
        raise _make_format_error(model, "LightGBM")
    with _report_damage("LightGBM"):
        return build_model(read_lightgbm(content, features), target_name, _list_classes(model, classes))


@raise_gc_threshold()
def import_xgboost(
    model: Any, target_name: str, classes: Iterable[Value] | None, features: FeatureColumns
) -> ModelData:
    """Return the XGBoost `model`: a Booster, an estimator, or the path or bytes of a file."""
    _check_fitted(model)
    is_estimator = hasattr(model, "get_booster")
    booster = model.get_booster() if is_estimator else model
    content = bytes(booster.save_raw("json")) if hasattr(booster, "save_raw") else _read_file(model)
    if not is_xgboost_file(content):
        raise _make_format_error(model, "XGBoost")
    missing_value = float(model.missing) if is_estimator and model.missing is not None else math.nan
    with _report_damage("XGBoost"):
        booster = read_xgboost(content, features, is_estimator, missing_value)
        return build_model(booster, target_name, _list_classes(model, classes))


def _check_fitted(model: Any) -> None:
    if hasattr(model, "__sklearn_is_fitted__") and not model.__sklearn_is_fitted__():
        raise SqltreeError(f"The {type(model).__name__} is not fitted. Call its fit method first.")


def _read_file(model: object) -> bytes:
    """Return the content of `model` if it is a file's path or bytes, and otherwise no bytes."""
    if not isinstance(model, str | os.PathLike):
        return bytes(model) if isinstance(model, bytes | bytearray) else b""
    try:
        return Path(model).expanduser().read_bytes()
    except OSError as error:
        raise SqltreeError(
            f"Cannot read the model file {os.fspath(model)!r:.200}: {error.strerror}."
        ) from None


def _list_classes(model: object, classes: Iterable[Value] | None) -> list[Value]:
    """Return `classes` or else a classifier's own, as Python values. The list is empty if there are neither."""
    labels = getattr(model, "classes_", ()) if classes is None else classes
    return [label.item() if isinstance(label, np.generic) else label for label in labels]


def _make_format_error(model: object, library_name: str) -> SqltreeError:
    is_path = isinstance(model, str | os.PathLike)
    description = f"The file {str(model)!r}" if is_path else f"This {type(model).__name__}"
    return SqltreeError(
        f"{description} is not a model of {library_name}. Give its Booster, its scikit-learn estimator, or a file "
        "from its save_model method; not a pickle, a dump or a pipeline."
    )


@contextmanager
def _report_damage(library_name: str) -> Iterator[None]:
    """Convert the exceptions that a malformed model causes in the block to a `SqltreeError`."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = f"{error} is absent" if isinstance(error, KeyError) else str(error)[:200]
        raise SqltreeError(f"The {library_name} model is damaged: {reason}. Save it again.") from error
