"""The check that a source's target and exposure lie in the domain of a model's objective."""

import math
from collections.abc import Mapping
from typing import Any

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.learn.regression_losses import TweedieDeviance, resolve_regression_loss
from sqltree.model.schema import DataType
from sqltree.sources.exposure import get_exposure_column
from sqltree.sources.source import Column, Source

_MIN_EXPOSURE, _MAX_EXPOSURE = 1e-30, 1e30  # keep a rate and its square within the range of a double


def check_target_domain(engine: Engine, source: Source, target_name: str, options: Mapping[str, Any]) -> None:
    """Raise `SqltreeError` if the training `options` select a deviance, and a row of `source` has a negative or
    infinite target or exposure, a target of 0 that the deviance does not allow, or a positive target with no exposure.
    """
    loss, dialect = resolve_regression_loss(options), engine.dialect
    if not isinstance(loss, TweedieDeviance):
        return

    def compile_number(column: Column) -> str:
        return dialect.normalize_value(
            dialect.cast(dialect.quote_identifier(column.name), "DOUBLE"), DataType.FLOAT
        )

    target_sql, exposure_name = compile_number(source.get_column(target_name)), options.get("exposure")
    exposure_sql = compile_number(get_exposure_column(source, exposure_name)) if exposure_name else "1"
    [(min_target, max_target, min_exposure, max_exposure)] = engine.fetch_all(
        f"SELECT min({target_sql}), max({target_sql}), min({exposure_sql}), max({exposure_sql}) "
        f"FROM {source.sql} AS source_rows WHERE {target_sql} IS NOT NULL AND {exposure_sql} IS NOT NULL "
        f"AND ({exposure_sql} <> 0 OR {target_sql} <> 0)"
    )
    if min_target is None:
        return
    for target in (min_target, max_target):
        if target < 0 or math.isinf(target) or (target == 0 and not loss.allows_zero):
            remedy = "use objective='tweedie' with tweedie_power below 2" if target == 0 else "correct them"
            raise SqltreeError(
                f"The target {target_name!r} in {source.description} holds {target:g}, and objective={loss.objective!r} "
                f"needs finite values {'of 0 or more' if loss.allows_zero else 'above 0'}. "
                f"Filter such rows out in a query, or {remedy}."
            )
    for exposure in (min_exposure, max_exposure):
        if not _MIN_EXPOSURE <= exposure <= _MAX_EXPOSURE:
            location = f" in a row where {target_name!r} is positive" if exposure == 0 else ""
            raise SqltreeError(
                f"The exposure {exposure_name!r} in {source.description} holds {exposure:g}{location}. "
                "An exposure must be finite and above 0. Filter such rows out in a query, or correct them."
            )
